"""Choose a device, and handle what differs between devices: free memory, generators and kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from rainbow_padding.errors import UserError, require


def choose_device(name: str) -> torch.device:
    """Resolve --device. A bare `cuda` is the current GPU, which each process sets when it joins its group."""
    if name not in ("cpu", "mps") and torch.cuda.device_count() and not torch.cuda.is_available():
        raise UserError(
            f"There is a GPU, but this torch, built for CUDA {torch.version.cuda}, cannot use it. Most likely the "
            "NVIDIA driver is too old: `nvidia-smi` shows its version, and CUDA 13 needs 580. Update it, or for "
            f"drivers from 525 on run `pip install --force-reinstall torch=={torch.__version__.partition('+')[0]} "
            "--index-url https://download.pytorch.org/whl/cu126`. To do without the GPU, pass --device cpu."
        )
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps":
        require(
            torch.backends.mps.is_available(), "--device mps needs a Mac with Apple's GPU. Try --device cpu."
        )
        return torch.device(name)
    kind, _, index = name.partition(":")
    require(
        name == "cpu" or (kind == "cuda" and (index or "0").isdecimal()),
        f"--device {name} is not cpu, cuda or mps.",
    )
    require(
        kind == "cpu" or int(index or 0) < torch.cuda.device_count(),
        f"--device {name} was asked for, but torch finds {torch.cuda.device_count()} GPUs. Try --device cpu.",
    )
    return torch.device(name)


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process could still fill, or None if the device does not tell."""
    if device.type == "cuda":
        held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_for_reuse
    return psutil.virtual_memory().available if device.type == "cpu" else None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        torch.manual_seed(seed)
        yield


@contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    """Allow or forbid cuDNN's attention, which torch prefers on an H100. It is the fastest, but needs a good part of
    a second to plan for each new shape. The other kernels take any shape at once."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
