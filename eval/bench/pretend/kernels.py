"""Supply what CUDA has and an unknown device lacks: fused attention, a fused RMS norm, and autocast lists."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rainbow_padding.eval.bench.pretend.tensors import NAME, is_on_device

aten = torch.ops.aten
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Launch one kernel, after those that turn a mask into a bias."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = torch.scalar_tensor(0, dtype=q.dtype, device=q.device)
        unseen = torch.scalar_tensor(-torch.inf, dtype=q.dtype, device=q.device)
        attn_mask = torch.where(attn_mask, seen, unseen)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _rms_norm(x: Tensor, _: Sequence[int], weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    scale = (x.float().square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return (x * scale if weight is None else x * scale * weight).to(x.dtype), scale


def _rms_norm_backward(
    grad: Tensor, x: Tensor, _: Sequence[int], scale: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    unit = x * scale
    inner = grad if weight is None else grad * weight
    x_grad = scale * (inner - unit * (inner * unit).mean(dim=-1, keepdim=True))
    weight_grad = (grad * unit).reshape(-1, x.shape[-1]).sum(dim=0).to(x.dtype) if wanted[1] else None
    return x_grad.to(x.dtype) if wanted[0] else None, weight_grad


FUSED: dict[Any, Callable[..., Any]] = {
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
}
"""These operators are one kernel on CUDA. Each maps to the function that computes it on the host."""


def autocast_kernels() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """CUDA's lists differ from the CPU's. They are read from the header that is installed with torch."""
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text()
    lists = r"#define AT_FORALL_(LOWER_PRECISION_FP|FP32|FP32_SET_OPT_DTYPE|PROMOTE)\(_\)(.*?)\n\n"
    for policy, body in re.findall(lists, header, re.DOTALL):
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            op = getattr(getattr(aten, name), overload or "default")
            yield op, partial(_cast_and_call, op, policy)


def _cast_and_call(op: Any, policy: str, *args: Any, **kwargs: Any) -> Any:
    def is_eligible(x: Any) -> bool:
        return isinstance(x, Tensor) and is_on_device(x) and x.is_floating_point() and x.element_size() <= 4

    is_low = policy == "LOWER_PRECISION_FP"
    if policy == "PROMOTE":
        is_low = all(x.dtype != torch.float32 for x in tree_leaves((args, kwargs)) if is_eligible(x))
    dtype = torch.get_autocast_dtype(NAME) if is_low else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        args, kwargs = tree_map(lambda x: x.to(dtype) if is_eligible(x) else x, (args, kwargs))
        return op(*args, **kwargs)
