"""The Llama-style network behind LLaDA and Dream, with bidirectional attention.

Modules sit at their published paths, so checkpoints and PEFT adapters load and save with no renaming.

Axes, for the whole project: B rows, T tokens, S keys, G canvas slots, N chosen slots, D width, H heads,
V vocabulary.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rainbow_padding.models.cache import KVCache, LayerCache
from rainbow_padding.models.families import Architecture
from rainbow_padding.models.linear import Linear, Packed

Rotation = tuple[Tensor, Tensor]
PROJECTIONS = (("q", "k", "v"), ("out",), ("gate", "up"), ("down",))
MOST_WEIGHTS_TO_PACK = 2**28


class Published(nn.Module):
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


class Block(Published):
    def __init__(self, sizes: Architecture) -> None:
        width, kv_width, bias = sizes.width, sizes.kv_heads * sizes.head_size, sizes.family.qkv_bias
        super().__init__(
            sizes.family.block_modules,
            attention_norm=RMSNorm(width, sizes.norm_eps),
            q=Linear(width, width, bias=bias),
            k=Linear(width, kv_width, bias=bias),
            v=Linear(width, kv_width, bias=bias),
            out=Linear(width, width, bias=False),
            mlp_norm=RMSNorm(width, sizes.norm_eps),
            gate=Linear(width, sizes.mlp_width, bias=False),
            up=Linear(width, sizes.mlp_width, bias=False),
            down=Linear(sizes.mlp_width, width, bias=False),
        )
        self.head_size, self.is_grouped = sizes.head_size, sizes.kv_heads != sizes.heads
        self.packed: dict[tuple[str, ...], Packed | None] = {}

    def forward(
        self, h: Tensor, rope: Rotation, visible: Tensor | None, cache: LayerCache | None, read: Tensor | None
    ) -> Tensor:
        """With `read` [B, R], the output has those columns alone. The others only supply keys and values."""
        h = take(h, read) + self.attend(self.part("attention_norm")(h), rope, visible, cache, read)
        gate, up = self.project(self.part("mlp_norm")(h), "gate", "up")
        return h + self.project(F.silu(gate) * up, "down")[0]

    def project(self, x: Tensor, *roles: str) -> Sequence[Tensor]:
        packed = None if torch.is_grad_enabled() else self.packed.get(roles)
        return packed(x) if packed else [self.part(role)(x) for role in roles]

    def attend(
        self, x: Tensor, rope: Rotation, visible: Tensor | None, cache: LayerCache | None, read: Tensor | None
    ) -> Tensor:
        shape = (*x.shape[:2], -1, self.head_size)
        q, k, v = [y.view(shape) for y in self.project(x, "q", "k", "v")]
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
        return self.project(mixed.transpose(1, 2).flatten(2), "out")[0]


class Backbone(Published):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__(
            sizes.family.modules,
            embedding=nn.Embedding(sizes.rows, sizes.width),
            blocks=nn.ModuleList(Block(sizes) for _ in range(sizes.layers)),
            norm=RMSNorm(sizes.width, sizes.norm_eps),
            head=Linear(sizes.width, sizes.rows, bias=False),
        )
        self.sizes = sizes
        self.gradient_checkpointing = False

    @contextmanager
    def packed(self) -> Iterator[bool]:
        """Decode from packed copies of the weights, where they are small. Yields whether all were packed."""
        is_small = sum(weight.numel() for weight in self.parameters()) <= MOST_WEIGHTS_TO_PACK
        blocks = [block for block in self.modules() if is_small and isinstance(block, Block)]
        blocks = [block for block in blocks if block._compiled_call_impl is None]
        try:
            with torch.no_grad():
                for block in blocks:
                    block.packed = {roles: Packed.of([*map(block.part, roles)]) for roles in PROJECTIONS}
            yield bool(blocks) and all(all(block.packed.values()) for block in blocks)
        finally:
            for block in blocks:
                block.packed = {}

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
            trims = index == self.sizes.layers - 1 and block._compiled_call_impl is None
            now, read = (read, None) if trims else (None, read)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                h = checkpoint(block, h, rope, visible, stored, now, use_reentrant=False)
            else:
                h = block(h, rope, visible, stored, now)
        normed: Tensor = self.part("norm")(take(h, read))
        return normed
