"""The pretend device computes on the CPU, and records what a GPU would launch.

It is torch's spare backend, set up through private interfaces. That cannot be undone, so `install` belongs in a
process of its own. Real kernels and their rounding, the allocator, NCCL and torch.compile are beyond it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rainbow_padding.eval.bench.pretend import kernels, tensors
from rainbow_padding.eval.bench.pretend.tensors import NAME, blank, is_hollow, is_on_device, memory, on_host

aten = torch.ops.aten
MAX_REAL_ELEMENTS = 2**15
"""Beside hollow weights, tensors up to this size still have values, so that tokens and masks steer the code."""
_LAUNCH_NOTHING = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "is_same_size", "lift_fresh",
    "_local_scalar_dense", "resize_", "set_", "_unsafe_view",
}  # fmt: skip
_READ_VALUES = {
    "_local_scalar_dense", "allclose", "bincount", "equal", "masked_select", "nonzero", "_unique2",
    "unique_consecutive", "unique_dim",
}  # fmt: skip
COPIES = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}

Check = Callable[[Any, Any, list[Tensor], list[Tensor]], None]
"""A check sees each call's operator, arguments, input tensors and output tensors, and may raise as a GPU would."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(tuple(x.shape), x.stride(), x.dtype)

    @property
    def bytes(self) -> int:
        """A broadcast axis is read once."""
        stored = (size for size, stride in zip(self.shape, self.stride, strict=True) if stride)
        return math.prod(stored) * self.dtype.itemsize


class Kernel(NamedTuple):
    """A kernel is a call that is neither a view nor an allocation. A GPU splits a few, such as a sort."""

    name: str
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    allows_cudnn: bool

    @property
    def is_attention(self) -> bool:
        return "scaled_dot_product" in self.name


@dataclass
class Trace:
    events: list[Kernel | None] = field(default_factory=list)
    """The events are in order. None is a sync: the host waits for all that it has launched."""
    peak_bytes: int = 0

    @property
    def kernels(self) -> list[Kernel]:
        return [event for event in self.events if event]

    @property
    def syncs(self) -> int:
        return self.events.count(None)


class _Backend(backend_registration._DummyBackendModule):
    """This is to the device what `torch.cuda` is to CUDA. Random numbers come from the CPU's generator."""

    _initialized = True
    device = staticmethod(nullcontext)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


class _Dispatcher(TorchDispatchMode):
    """The dispatcher runs each call on the host's side of its tensors, and records it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.check: Check | None = None
        self.has_hollow_weights = False
        self.operators = torch.library.Library("aten", "IMPL")
        self.fallbacks = torch.library.Library("_", "IMPL")
        self._hollow_results: dict[object, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableAutocast():
            return self._dispatch(op, args, kwargs or {})

    def kernel(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        inputs = [*_tensors_in((args, [*kwargs.values()]))]
        reads_device = any(map(is_on_device, inputs))
        target = kwargs.get("device")
        ends_on_device = reads_device if target is None else torch.device(target).type == NAME
        if not (reads_device or ends_on_device) or name == "_has_compatible_shallow_copy_type":
            return op(*args, **kwargs)
        if _is_composite(op):  # inference mode has not taken it apart
            with self:
                is_attention = op is aten.scaled_dot_product_attention.default
                return (kernels.attention if is_attention else op.decompose)(*args, **kwargs)
        if name == "copy_":
            ends_on_device = is_on_device(args[0])

        self.trace.events += [None] * _count_syncs(op, args, kwargs, ends_on_device)
        result = self._compute(op, args, kwargs, inputs, ends_on_device)
        outputs = [*_tensors_in(result)]
        if self.check:
            self.check(op, args, inputs, outputs)
        if not (op.is_view or name in _LAUNCH_NOTHING or torch.Tag.inplace_view in op.tags):
            read = tuple(map(Layout.of, inputs))
            written = tuple(map(Layout.of, outputs))
            self.trace.events.append(Kernel(name, read, written, torch.backends.cuda.cudnn_sdp_enabled()))
        return result

    def _compute(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor], ends_on_device: bool) -> Any:
        hollow = self.has_hollow_weights and (any(map(is_hollow, inputs)) or _creates_much(op, args, inputs))
        hosts = {id(x): on_host(x) for x in inputs}
        if hollow and not op.is_view:
            hosts = {key: x if x.is_meta or not x.ndim else blank(x, "meta") for key, x in hosts.items()}
        args = _map_tensors(lambda x: hosts[id(x)], args)
        kwargs = {key: _map_tensors(lambda x: hosts[id(x)], value) for key, value in kwargs.items()}
        if ends_on_device and kwargs.get("device") is not None:
            kwargs["device"] = torch.device("meta" if hollow else "cpu")
        call = kernels.FUSED.get(op, op)
        is_pure = not (op.is_view or op._schema.is_mutable or op is aten._unsafe_view.default)
        result = self._hollow_result(call, args, kwargs) if hollow and is_pure else call(*args, **kwargs)

        def returned(y: Tensor) -> Tensor:
            for x in inputs:
                if hosts[id(x)] is y:  # written in place, and perhaps resized
                    is_resized = is_on_device(x) and Layout.of(x) != Layout.of(y)
                    return tensors.share_storage(x, y) if is_resized else x
            if not ends_on_device:
                return y
            for x in inputs:
                if is_on_device(x) and hosts[id(x)].untyped_storage() is y.untyped_storage():
                    return tensors.on_device(y, view_of=x)
            is_small = hollow and y.numel() <= MAX_REAL_ELEMENTS
            return tensors.on_device(blank(y, "cpu").zero_() if is_small else y)

        return _map_tensors(returned, result)

    def _hollow_result(self, call: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are slow, and every block repeats the calls of the first."""
        key = call, repr(_map_tensors(Layout.of, (args, [*kwargs.items()])))
        if key not in self._hollow_results:
            self._hollow_results[key] = call(*args, **kwargs)
        return _map_tensors(lambda y: blank(y, "meta"), self._hollow_results[key])


def install() -> torch.device:
    """Set the device up and return it. Its tensors can be used inside `recording`."""
    _dispatcher()
    return torch.device(NAME, 0)


@contextmanager
def recording(check: Check | None = None) -> Iterator[Trace]:
    """Switch the device on, and yield the trace of what it launches."""
    trace = Trace()
    dispatcher = _dispatcher()
    dispatcher.trace = trace
    dispatcher.check = check
    memory.peak = memory.in_use
    with torch.autograd.set_multithreading_enabled(False), dispatcher:
        yield trace
    trace.peak_bytes = memory.peak


def place_hollow(model: nn.Module) -> None:
    """Move a model from the meta device to this one. From then on, large tensors have no values."""
    _dispatcher().has_hollow_weights = True
    for module in model.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            hollow = tensors.on_device(blank(weight, "meta"))
            setattr(module, name, nn.Parameter(hollow, weight.requires_grad))


@cache
def _dispatcher() -> _Dispatcher:
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    dispatcher = _Dispatcher()
    operators = dispatcher.operators
    # `torch.tensor(device=)` goes past dispatch modes, and the norm is fused only where it has a kernel.
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default, *kernels.FUSED):
        operators.impl(op, partial(dispatcher.kernel, op), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        operators.impl("scaled_dot_product_attention", kernels.attention, key)
    dispatcher.fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op, kernel in kernels.autocast_kernels():
        operators.impl(op, kernel, "AutocastPrivateUse1")
    return dispatcher


@cache
def _is_composite(op: Any) -> bool:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return op not in kernels.FUSED and op.has_kernel_for_dispatch_key(composite)


def _count_syncs(op: Any, args: Any, kwargs: Any, ends_on_device: bool) -> int:
    """Count how often the host waits for the device before it can go on from `op`."""
    name = op.overloadpacket.__name__
    if name in COPIES:
        source = args[name == "copy_"]
        is_queued = ends_on_device and (kwargs.get("non_blocking") or True in args[2:3])
        crosses = source.numel() and not source.is_meta and is_on_device(source) != ends_on_device
        return int(bool(crosses and not is_queued))
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        is_fill = len(args) > 2 and args[2].numel() == 1 and len(indices) == 1  # it runs as masked_fill_
        return sum(index.is_cpu or (index.dtype == torch.bool and not is_fill) for index in indices)
    is_unsized = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    return int(name in _READ_VALUES or is_unsized)


def _creates_much(op: Any, args: Any, inputs: list[Tensor]) -> bool:
    is_new = op in (aten.new_zeros.default, aten.new_empty.default)
    size = args[1] if is_new else args[0] if args and not inputs else None
    return isinstance(size, list | tuple) and math.prod(size) > MAX_REAL_ELEMENTS


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Map over nested tensors. torch's `tree_map` would double the time of a call."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        parts = [_map_tensors(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value
