"""LLaDA, Dream and the Llama- and Qwen-style models are this one network, with bidirectional attention.

Modules sit at their published paths, so checkpoints and PEFT adapters load and save with no renaming.

Axes, for the whole project: B rows, T tokens, S keys, L canvas slots, N chosen slots, D width, H heads,
V vocabulary, G completions of one prompt.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from rainbow_padding.models.architecture import Architecture, RopeScaling
from rainbow_padding.models.cache import KVCache, LayerCache
from rainbow_padding.models.cpu import SlotColumns
from rainbow_padding.models.devices import cudnn_attention

Rotation = tuple[Tensor, Tensor]
COMPILED_VARIANTS = 64
"""A block is compiled with and without a mask, a cache, gradients and so on. Beyond this many, torch warns."""


class RoleMappedModule(nn.Module):
    """The parts of this module are stored under a family's names and reached by role."""

    def __init__(self, paths: Mapping[str, str], **parts: nn.Module) -> None:
        super().__init__()
        self._paths = {role: path.split(".") for role, path in paths.items()}
        for role, part in parts.items():
            *parents, leaf = self._paths[role]
            owner: nn.Module = self
            for name in parents:
                if not hasattr(owner, name):
                    owner.add_module(name, nn.Module())
                owner = owner.get_submodule(name)
            owner.add_module(leaf, part)

    def part(self, role: str) -> nn.Module:
        # Looked up on each call, because PEFT swaps modules in place. getattr alone would take far longer.
        module: nn.Module = self
        for name in self._paths[role]:
            module = module._modules.get(name) or getattr(module, name)
        return module


class RMSNorm(nn.Module):
    """Normalise in float32 and apply the weight after casting back, as every family does."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype == torch.float32:
            return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        # The kernel computes in float32 by itself, and CUDA's autocast would make float32 copies around it.
        with torch.autocast(x.device.type, enabled=False):
            return self.weight * F.rms_norm(x, x.shape[-1:], eps=self.eps)


def rotation(positions: Tensor, head_size: int, theta: float, scaling: RopeScaling | None = None) -> Rotation:
    """Return the cosines and signed sines [B, T, 1, head_size] of the rotary embedding at `positions` [B, T]."""
    exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
    frequencies = 1.0 / theta**exponents
    if scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    angles = positions[..., None, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    """Rotate channel i with channel i + head_size / 2, in float32."""
    cos, signed_sin = rope
    straight = x * cos
    crossed = x.roll(x.shape[-1] // 2, dims=-1)
    if x.requires_grad or torch.compiler.is_compiling():
        return straight.addcmul_(crossed, signed_sin).to(x.dtype)
    return torch.addcmul(straight, crossed, signed_sin, out=crossed)  # it rounds as it writes


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """Return [B, H, T, head_size]. With fewer key-value heads, each serves a group of the query heads."""
    group = q.shape[1] // k.shape[1]
    if group == 1:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
    # On a GPU, the kernel that takes a mask or float32 takes no groups.
    if q.is_cpu or (visible is None and q.dtype != torch.float32):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=True)
    # Where all queries see the same keys, a group can pass as one long head, and no key is copied.
    if visible is None or visible.shape[2] == 1:
        in_one_head = q.reshape(*k.shape[:2], -1, q.shape[3])
        return F.scaled_dot_product_attention(in_one_head, k, v, attn_mask=visible).reshape(q.shape)
    k, v = (heads.repeat_interleave(group, dim=1) for heads in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


def as_matrix(x: Tensor) -> Tensor:
    """Flatten [B, T, D] once for several linear layers, but not in training, where it would change the rounding."""
    return x if torch.is_grad_enabled() else x.flatten(0, 1)


class Block(RoleMappedModule):
    def __init__(self, sizes: Architecture) -> None:
        width = sizes.width
        bias = sizes.family.qkv_bias
        q_width = sizes.heads * sizes.head_size
        kv_width = sizes.kv_heads * sizes.head_size
        qk_norms = ("q_norm", "k_norm") if sizes.family.qk_norm else ()
        super().__init__(
            sizes.family.block_modules,
            attention_norm=RMSNorm(width, sizes.norm_eps),
            q=nn.Linear(width, q_width, bias=bias),
            k=nn.Linear(width, kv_width, bias=bias),
            v=nn.Linear(width, kv_width, bias=bias),
            out=nn.Linear(q_width, width, bias=False),
            mlp_norm=RMSNorm(width, sizes.norm_eps),
            gate=nn.Linear(width, sizes.mlp_width, bias=False),
            up=nn.Linear(width, sizes.mlp_width, bias=False),
            down=nn.Linear(sizes.mlp_width, width, bias=False),
            **{role: RMSNorm(sizes.head_size, sizes.norm_eps) for role in qk_norms},
        )
        self.sizes = sizes

    def forward(
        self,
        h: Tensor,
        rope: Rotation,
        visible: Tensor | None,
        cache: LayerCache | None,
        only: SlotColumns | None,
    ) -> Tensor:
        h = self.add_attention(h, rope, visible, cache, only)
        x = as_matrix(self.part("mlp_norm")(h))
        gate = F.silu(self.project("gate", x))
        up = self.project("up", x)
        update = self.project("down", gate * up if torch.is_grad_enabled() else gate.mul_(up))
        return h + update.view_as(h)

    def project(self, role: str, x: Tensor) -> Tensor:
        """Apply a linear layer. Decoding makes many small passes, so it skips a plain layer's call machinery."""
        layer: Any = self.part(role)
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        if torch.is_grad_enabled() or type(layer) is not nn.Linear or has_hooks:
            return cast(Tensor, layer(x))
        return F.linear(x, cast(Tensor, layer._parameters["weight"]), layer._parameters["bias"])

    def add_attention(
        self,
        h: Tensor,
        rope: Rotation,
        visible: Tensor | None,
        cache: LayerCache | None,
        only: SlotColumns | None,
    ) -> Tensor:
        x = as_matrix(self.part("attention_norm")(h))
        in_heads = *h.shape[:2], -1, self.sizes.head_size
        q, k, v = (self.project(role, x).view(in_heads) for role in "qkv")
        if self.sizes.family.qk_norm:
            q = self.part("q_norm")(q)
            k = self.part("k_norm")(k)
        q, k = (rotate(heads, rope) for heads in (q, k))
        if only is not None:
            h, q, visible = only.select(h, q, visible)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        if cache is not None:
            k, v = cache.update(k, v)
        update = self.project("out", as_matrix(attention(q, k, v, visible).transpose(1, 2).flatten(2)))
        return h + update.view_as(h)


class Backbone(RoleMappedModule):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__(
            sizes.family.modules,
            embedding=nn.Embedding(sizes.rows, sizes.width),
            blocks=nn.ModuleList(Block(sizes) for _ in range(sizes.layers)),
            norm=RMSNorm(sizes.width, sizes.norm_eps),
            head=nn.Linear(sizes.width, sizes.rows, bias=False),
        )
        self.sizes = sizes
        self.gradient_checkpointing = False
        self.is_compiled = False
        if sizes.is_tied:
            self.tie_head()
            # By these two and `get_input_embeddings`, PEFT makes the head follow the embedding's trained rows.
            self.config = PreTrainedConfig.from_dict({"tie_word_embeddings": True})
            self._tied_weights_keys = [f"{sizes.family.modules['head']}.weight"]

    def tie_head(self) -> None:
        self.part("head").weight = self.part("embedding").weight

    def get_input_embeddings(self) -> nn.Module:
        return self.part("embedding")

    def compile_blocks(self) -> None:
        """Compile each block. It is traced at its first call, and so with any adapter in place."""
        self.is_compiled = True
        for block in self.part("blocks").children():
            block.compile(dynamic=True)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
        only: SlotColumns | None = None,
    ) -> Tensor:
        """Return the final hidden states [B, T, D], unshifted. `visible` is [B, S] per key or [B, T, S] per pair.

        With `only`, they are those of its columns, [B, R, D].
        """
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if visible is not None:
            visible = visible[:, None, None] if visible.ndim == 2 else visible[:, None]
        rope = rotation(positions, self.sizes.head_size, self.sizes.rope_theta, self.sizes.rope_scaling)
        # Only the sampler runs in inference mode, and only without a cache does it keep a shape for many passes.
        repeats_its_shape = torch.is_inference_mode_enabled() and cache is None
        h = self.part("embedding")(tokens)
        for index, block in enumerate(self.part("blocks").children()):
            is_last = index == self.sizes.layers - 1
            inputs = h, rope, visible, cache and cache.layers[index], only if is_last else None
            if self.gradient_checkpointing and torch.is_grad_enabled():
                h = checkpoint(self._run, block, *inputs, allows_cudnn=False, use_reentrant=False)
            else:
                h = self._run(block, *inputs, allows_cudnn=repeats_its_shape)
        normed: Tensor = self.part("norm")(h)
        return normed

    def _run(self, block: nn.Module, *inputs: Any, allows_cudnn: bool) -> Any:
        """The backward pass recomputes through here too, and so with the same kernels."""
        if inputs[0].is_cpu and not self.is_compiled:
            return block(*inputs)
        limit = (
            torch._dynamo.config.patch(recompile_limit=COMPILED_VARIANTS)
            if self.is_compiled
            else nullcontext()
        )
        with cudnn_attention(allowed=allows_cudnn), limit:
            return block(*inputs)
