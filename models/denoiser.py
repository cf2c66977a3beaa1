"""The one model interface: tokens in, predictions for the slots asked for out."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rainbow_padding.errors import require
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.cache import KVCache
from rainbow_padding.models.spec import ModelSpec

LOGITS_PER_CHUNK = 2**25

Places = tuple[Tensor, Tensor]
"""The rows, in rising order, and the columns of N slots."""


class Denoiser(nn.Module, ABC):
    """A network that predicts masked tokens.

    `hidden` and `head` are the two halves of `forward`. Callers that score many slots run the head in
    `chunks`, since logits for a whole batch would take gigabytes.
    """

    embedding_path: str
    head_path: str
    lora_targets: tuple[str, ...]
    """The modules that LoRA adapts by default."""
    shifted = False

    def __init__(self, spec: ModelSpec, network: nn.Module) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.dtype = next(network.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def forward(
        self,
        tokens: Tensor,
        slots: Tensor,
        *,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Float32 logits [N, V] for the N true entries of `slots` [B, T], row by row.

        `positions` [B, T] default to 0..T-1. `visible` says which keys may be seen: [B, S], or [B, T, S]
        for each query. Leave it out when all may, so that the fastest attention kernel runs.
        """
        return self.head(self.hidden(tokens, slots, positions=positions, visible=visible, cache=cache))

    def hidden(
        self,
        tokens: Tensor,
        slots: Tensor,
        *,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
        any_order: bool = False,
    ) -> Tensor:
        """The states [N, D] that `head` turns into logits. Dream's shift happens here and nowhere else.

        Dream predicts a slot from the column before it. Under `any_order` attention that column may not see
        what the slot's mask does, so the mask itself moves back by one position.
        """
        rows, columns = slots.nonzero(as_tuple=True)
        if self.shifted and any_order:
            assert positions is not None
            positions = positions - (tokens == self.spec.tokens.mask).long()
        elif self.shifted:
            columns = (columns - 1).clamp(min=0)
        with self._autocast():
            return self.encode(
                tokens, positions, None if visible is None else visible.bool(), cache, (rows, columns)
            )

    def head(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            logits: Tensor = self.network.get_submodule(self.head_path)(hidden)
        return logits.float()

    def decoding(self) -> AbstractContextManager[bool]:
        """A stretch of passes during which the weights do not change.

        Yields whether inference mode is safe. Shards and 4-bit weights keep tensors that training reuses.
        """
        return self.network.packed() if isinstance(self.network, Backbone) else nullcontext(False)

    def chunks(self, count: int) -> Iterator[slice]:
        """Split `count` slots into runs whose logits stay small. There is always at least one."""
        size = max(1, LOGITS_PER_CHUNK // self.spec.rows)
        return (slice(start, start + size) for start in range(0, max(count, 1), size))

    def fingerprint(self) -> str:
        """Tells base models of one shape apart, in either precision. Call it before adding an adapter."""
        return fingerprint_of(self.network.get_parameter(f"{self.embedding_path}.weight"))

    @abstractmethod
    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        at: Places,
    ) -> Tensor:
        """The head's input [N, D]."""

    @abstractmethod
    def enable_gradient_checkpointing(self) -> None: ...

    def _autocast(self) -> torch.autocast:
        # Trained weights stay in float32 beside a bfloat16 base.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


class DiffusionLM(Denoiser):
    """LLaDA or Dream."""

    network: Backbone

    def __init__(self, spec: ModelSpec, network: Backbone) -> None:
        super().__init__(spec, network)
        family = network.sizes.family
        self.embedding_path, self.head_path = family.modules["embedding"], family.modules["head"]
        roles = ("q", "k", "v", "gate", "up", "down")
        self.lora_targets = tuple(family.block_modules[role].rpartition(".")[2] for role in roles)
        self.shifted = family.shifted

    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        at: Places,
    ) -> Tensor:
        rows, columns = at[0].contiguous(), at[1]
        place = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)  # within its row
        read = rows.new_zeros(len(tokens), int(place.max()) + 1 if len(rows) else 1).index_put_(
            (rows, place), columns
        )
        states: Tensor = self.network(tokens, positions, visible, cache, read)
        return states[rows, place]

    def enable_gradient_checkpointing(self) -> None:
        self.network.gradient_checkpointing = True


class MaskedLM(Denoiser):
    """A Hugging Face masked LM, such as DistilBERT or ModernBERT."""

    network: Any

    def __init__(self, spec: ModelSpec, network: Any) -> None:
        super().__init__(spec, network)
        paths = {module: path for path, module in network.named_modules()}
        require(
            network.get_output_embeddings() in paths,
            f"{spec.name} has no separate output layer, so it cannot be used as a diffusion model.",
        )
        self.embedding_path = paths[network.get_input_embeddings()]
        self.head_path = paths[network.get_output_embeddings()]
        in_blocks = [
            path for module, path in paths.items() if isinstance(module, nn.Linear) and _in_list(path)
        ]
        self.lora_targets = tuple(sorted({_name_in_block(path) for path in in_blocks}))

    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        at: Places,
    ) -> Tensor:
        require(
            cache is None and (visible is None or visible.ndim == 2),
            f"{self.spec.name} is a masked LM: key-value caches and any-order attention need LLaDA or Dream.",
        )
        captured = []

        def capture(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            # Each architecture reaches its output layer in its own way. Take that layer's input, and leave it
            # nothing to compute.
            captured.append(inputs[0])
            return inputs[0][:, :0]

        with self.network.get_submodule(self.head_path).register_forward_pre_hook(capture):
            self.network(input_ids=tokens, attention_mask=visible, position_ids=positions)
        return captured[0][at]

    def enable_gradient_checkpointing(self) -> None:
        require(
            self.network.supports_gradient_checkpointing,
            f"{self.spec.name} does not support --gradient_checkpointing.",
        )
        self.network.activation_checkpointing_enable()


def fingerprint_of(embedding: Tensor) -> str:
    rows = embedding[:256].detach().bfloat16()
    return hashlib.sha256(rows.float().cpu().numpy().tobytes()).hexdigest()[:16]


def _in_list(path: str) -> bool:
    return any(name.isdigit() for name in path.split("."))


def _name_in_block(path: str) -> str:
    """`encoder.layer.3.attention.query` -> `attention.query`."""
    names = path.split(".")
    return ".".join(names[max(i for i, name in enumerate(names) if name.isdigit()) + 1 :])
