"""What differs between a CPU, CUDA and other accelerators: free memory, generators and the choice of kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


def free_memory(device: torch.device) -> int | None:
    """Bytes that this process could still fill, or None if the device does not tell."""
    if device.type == "cuda":
        held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_for_reuse
    return psutil.virtual_memory().available if device.type == "cpu" else None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    is_accelerator = device.type not in ("cpu", "meta")
    devices, kind = ([device], device.type) if is_accelerator else ([], "cpu")
    with torch.random.fork_rng(devices, device_type=kind):
        torch.manual_seed(seed)
        yield


@contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    """torch prefers cuDNN's attention on an H100. It is the fastest, once it has built a plan for the very shape,
    and that takes a good part of a second. The other kernels take any shape at once."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
