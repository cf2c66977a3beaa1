"""These rules say what a real accelerator refuses, and where its host has to wait for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.eval.bench.pretend.tensors import is_on_device

_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
_TAKE_CPU_SCALARS = ("masked_fill", "fill_", "index_fill", "where", "_foreach")
_READ_VALUES = {
    "_local_scalar_dense", "allclose", "bincount", "equal", "masked_select", "nonzero", "_unique2",
    "unique_consecutive", "unique_dim",
}  # fmt: skip
_NOT_ON_APPLE = {"_pdist_forward"}


def check_devices(op: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    """Raise where CUDA would. A CPU tensor may be copied, be an index, or be a scalar that is only read."""
    name = op.overloadpacket.__name__
    on_cpu = [x for x in tensors if x.is_cpu]
    if name in _COPIES or len(on_cpu) in (0, len(tensors)):
        return
    if name in _INDEXING:
        is_legal = is_on_device(args[0]) and all(is_on_device(x) or not x.ndim for x in args[2:3])
    else:
        takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(_TAKE_CPU_SCALARS)
        writes_to_cpu = op._schema.is_mutable and tensors[0].is_cpu
        is_legal = takes_scalars and not writes_to_cpu and not any(x.ndim for x in on_cpu)
    if not is_legal:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got some on the CPU.")


def check_apple(name: str, tensors: Sequence[Tensor]) -> None:
    """Raise where Apple's GPU would, as far as is known without one."""
    if name in _NOT_ON_APPLE:
        raise NotImplementedError(f"Apple's GPU has no kernel for {name}.")
    if any(x.dtype == torch.float64 and is_on_device(x) for x in tensors):
        raise TypeError(f"Apple's GPU has no float64, which {name} uses.")


def count_syncs(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], ends_on_device: bool) -> int:
    """Count how often the host waits for the device before it can go on from `op`."""
    name = op.overloadpacket.__name__
    if name in _COPIES:
        source = args[name == "copy_"]
        is_queued = ends_on_device and (kwargs.get("non_blocking") or True in args[2:3])
        crosses = source.numel() and not source.is_meta and is_on_device(source) != ends_on_device
        return int(bool(crosses and not is_queued))
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        is_fill = len(args) > 2 and args[2].numel() == 1 and len(indices) == 1  # it runs as masked_fill_
        return sum(index.is_cpu or (index.dtype == torch.bool and not is_fill) for index in indices)
    is_unsized = op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    return int(name in _READ_VALUES or is_unsized)
