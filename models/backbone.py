"""The Llama-style network behind LLaDA and Dream, with bidirectional attention.

Modules sit at their published paths, so checkpoints and PEFT adapters load and save with no renaming.

Axes, for the whole project: B rows, T tokens, S keys, L canvas slots, N chosen slots, D width, H heads,
V vocabulary, G completions of one prompt.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rainbow_padding.models.cache import KVCache, LayerCache
from rainbow_padding.models.families import Architecture

Rotation = tuple[Tensor, Tensor]


class RoleMappedModule(nn.Module):
    """A module whose parts are stored under a family's names and reached by role."""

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
        # Looked up on each call, because PEFT swaps modules in place.
        module: nn.Module = self
        for name in self._paths[role]:
            module = getattr(module, name)
        return module


class RMSNorm(nn.Module):
    """Normalises in float32 and applies the weight after casting back, as both families do."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype == torch.float32:
            return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


def rotation(positions: Tensor, head_size: int, theta: float) -> Rotation:
    """Cosines and signed sines [B, T, 1, head_size] of the rotary embedding at `positions` [B, T]."""
    exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
    angles = positions[..., None, None] * (1.0 / theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Rotate channel i with channel i + head_size / 2, in float32."""
    cos, signed_sin = by
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin).to(x.dtype)


def take(x: Tensor, columns: Tensor | None) -> Tensor:
    """Each row's `columns` [B, R] of x [B, T, ...]; all of them for None."""
    return x if columns is None else x[torch.arange(len(x), device=x.device)[:, None], columns]


class Block(RoleMappedModule):
    def __init__(self, sizes: Architecture) -> None:
        width, kv_width, bias = sizes.width, sizes.kv_heads * sizes.head_size, sizes.family.qkv_bias
        super().__init__(
            sizes.family.block_modules,
            attention_norm=RMSNorm(width, sizes.norm_eps),
            q=nn.Linear(width, width, bias=bias),
            k=nn.Linear(width, kv_width, bias=bias),
            v=nn.Linear(width, kv_width, bias=bias),
            out=nn.Linear(width, width, bias=False),
            mlp_norm=RMSNorm(width, sizes.norm_eps),
            gate=nn.Linear(width, sizes.mlp_width, bias=False),
            up=nn.Linear(width, sizes.mlp_width, bias=False),
            down=nn.Linear(sizes.mlp_width, width, bias=False),
        )
        self.head_size, self.is_grouped = sizes.head_size, sizes.kv_heads != sizes.heads

    def forward(
        self, h: Tensor, rope: Rotation, visible: Tensor | None, cache: LayerCache | None, read: Tensor | None
    ) -> Tensor:
        """With `read` [B, R], the output has those columns alone. The others only supply keys and values."""
        h = take(h, read) + self.attend(self.part("attention_norm")(h), rope, visible, cache, read)
        x = self.part("mlp_norm")(h)
        update: Tensor = self.part("down")(F.silu(self.part("gate")(x)) * self.part("up")(x))
        return h + update

    def attend(
        self, x: Tensor, rope: Rotation, visible: Tensor | None, cache: LayerCache | None, read: Tensor | None
    ) -> Tensor:
        shape = (*x.shape[:2], -1, self.head_size)
        q, k, v = (self.part(role)(x).view(shape) for role in "qkv")
        q, k, v = (y.transpose(1, 2) for y in (take(rotate(q, rope), read), rotate(k, rope), v))
        if visible is not None and visible.shape[2] > 1 and read is not None:
            visible = take(visible[:, 0].expand(len(read), -1, -1), read)[:, None]
        if cache is not None:
            k, v = cache.update(k, v)
        grouped = self.is_grouped
        if grouped and visible is not None and q.is_cuda:  # CUDA's masked kernel takes no grouped heads
            k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], dim=1) for heads in (k, v))
            grouped = False
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=grouped)
        out: Tensor = self.part("out")(mixed.transpose(1, 2).flatten(2))
        return out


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
        self.gradient_checkpointing = self.is_compiled = False

    def compile_blocks(self) -> None:
        """Each is traced at its first call, so with any adapter in place."""
        self.is_compiled = True
        for block in self.part("blocks").children():
            block.compile(dynamic=True)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
        read: Tensor | None = None,
    ) -> Tensor:
        """Final hidden states [B, T, D], unshifted. `visible` is [B, S] per key or [B, T, S] per pair.

        With `read` [B, R], they are [B, R, D], and the last block works on those columns alone.
        """
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if visible is not None:
            visible = visible[:, None, None] if visible.ndim == 2 else visible[:, None]
        rope = rotation(positions, self.sizes.head_size, self.sizes.rope_theta)
        h = self.part("embedding")(tokens)
        for index, block in enumerate(self.part("blocks").children()):
            stored = cache and cache.layers[index]
            # A compiled block would be compiled again for each number of columns.
            trims = index == self.sizes.layers - 1 and not self.is_compiled
            now, read = (read, None) if trims else (None, read)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                h = checkpoint(block, h, rope, visible, stored, now, use_reentrant=False)
            else:
                h = block(h, rope, visible, stored, now)
        normed: Tensor = self.part("norm")(take(h, read))
        return normed
