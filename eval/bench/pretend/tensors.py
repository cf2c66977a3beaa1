"""A tensor of the pretend device is an ordinary tensor whose storage stands for a storage on the host.

A host storage on the CPU holds real values. One on the meta device holds none: such a tensor is `hollow`, and
lets an 8B model run for its shapes alone.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

NAME = "pretend"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ANY_ADDRESS = 4096


@dataclass
class Memory:
    """This counts the bytes of the device's tensors."""

    in_use: int = 0
    peak: int = 0

    def add(self, size: int) -> None:
        self.in_use += size
        self.peak = max(self.peak, self.in_use)


memory = Memory()


def is_on_device(x: Tensor) -> bool:
    return x.device.type == NAME


def is_hollow(x: Tensor) -> bool:
    host = getattr(x.untyped_storage(), "host", None)
    return host is not None and host.device.type == "meta"


def blank(like: Tensor, device: str) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def on_host(x: Tensor) -> Tensor:
    """Return the CPU or meta tensor that shares the bytes of `x`."""
    if not is_on_device(x):
        return x
    host = getattr(x.untyped_storage(), "host", None)
    if host is None:  # torch made it without a kernel, so it is empty
        return blank(x, "cpu")
    empty = torch.empty(0, dtype=x.dtype, device=host.device)
    return empty.set_(host, x.storage_offset(), x.shape, x.stride())


def on_device(host: Tensor, view_of: Tensor | None = None) -> Tensor:
    """Return the device tensor that shares the bytes of `host`."""
    is_inference = torch.is_inference_mode_enabled() if view_of is None else view_of.is_inference()
    with torch.inference_mode(is_inference):  # a view is of its base's kind
        x: Tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return share_storage(x, host, view_of)


def share_storage(x: Tensor, host: Tensor, view_of: Tensor | None = None) -> Tensor:
    """Give `x` the layout and the bytes of `host`."""
    storage = _allocate(host.untyped_storage()) if view_of is None else view_of.untyped_storage()
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    with torch._C._AutoDispatchBelowADInplaceOrView():
        set_storage.redispatch(_CPU_KEYS, x, storage, host.storage_offset(), host.shape, host.stride())
    return x


def _allocate(host: UntypedStorage) -> Any:
    address = host.data_ptr() or _ANY_ADDRESS
    size = host.nbytes()
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    storage.host = host  # torch keeps this Python object for as long as any tensor uses the storage
    memory.add(size)
    weakref.finalize(host, memory.add, -size)
    return storage
