"""Every model has this interface: it takes tokens, and predicts the slots that are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.cache import KVCache
from rainbow_padding.models.cpu import SlotColumns
from rainbow_padding.models.spec import ModelSpec

LOGITS_PER_CHUNK = 2**25

Places = tuple[Tensor, Tensor]
"""These are the rows, in rising order, and the columns of N slots."""


class Denoiser(nn.Module, ABC):
    """A denoiser predicts masked tokens.

    `hidden` and `head` are the two halves of `forward`. Callers that score many slots run the head in
    `chunks`, since logits for a whole batch would take gigabytes.
    """

    embedding_path: str
    head_path: str
    lora_targets: tuple[str, ...]
    """LoRA adapts these modules by default."""
    shifted = False
    allows_inference_mode = True
    """Shards and 4-bit weights keep tensors from a pass, which training must be able to use."""

    def __init__(self, spec: ModelSpec, network: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.network = network
        self.dtype = next(network.parameters()).dtype

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.spec.tokenizer

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def embedding(self) -> Tensor:
        """Return the base's embedding. Ask before an adapter is added."""
        return self.network.get_parameter(f"{self.embedding_path}.weight")

    @property
    def is_tied(self) -> bool:
        """Say whether the head's weight is the embedding. Ask before an adapter is added."""
        return self.embedding is self.network.get_parameter(f"{self.head_path}.weight")

    def forward(
        self,
        tokens: Tensor,
        slots: Tensor,
        *,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Return float32 logits [N, V] for the N true entries of `slots` [B, T], row by row.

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
        """Return the states [N, D] that `head` turns into logits. Dream's shift happens here and nowhere else.

        Dream predicts a slot from the column before it. Under `any_order` attention that column may not see
        what the slot's mask does, so the mask itself moves back by one position.
        """
        rows, columns = slots.nonzero(as_tuple=True)
        if self.shifted and any_order:
            assert positions is not None
            positions = positions - (tokens == self.spec.tokens.mask).long()
        elif self.shifted:
            columns = (columns - 1).clamp(min=0)
        visible = None if visible is None else visible.bool()
        with self._autocast(tokens.device):
            return self.encode(tokens, positions, visible, cache, (rows, columns))

    def head(self, hidden: Tensor) -> Tensor:
        with self._autocast(hidden.device):
            logits: Tensor = self.network.get_submodule(self.head_path)(hidden)
        return logits.float()

    def blocks(self) -> list[nn.Module]:
        """Return the repeated layers that can be sharded, quantised and counted. A masked LM shows none."""
        return []

    def chunks(self, count: int) -> Iterator[slice]:
        """Split `count` slots into runs whose logits stay small. There is always at least one."""
        size = max(1, LOGITS_PER_CHUNK // self.spec.rows)
        return (slice(start, start + size) for start in range(0, max(count, 1), size))

    @abstractmethod
    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        places: Places,
    ) -> Tensor:
        """Return the head's input [N, D]."""

    @abstractmethod
    def enable_gradient_checkpointing(self) -> None: ...

    def _autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.dtype != torch.bfloat16 and not torch.is_autocast_enabled(device.type):
            return nullcontext()
        # Trained weights stay in float32 beside a bfloat16 base.
        return torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


class DiffusionLM(Denoiser):
    """This denoiser runs the backbone, for every family but masked LMs."""

    network: Backbone

    def __init__(self, spec: ModelSpec, network: Backbone) -> None:
        super().__init__(spec, network)
        family = spec.family
        self.embedding_path = family.modules["embedding"]
        self.head_path = family.modules["head"]
        roles = ("q", "k", "v", "gate", "up", "down")
        self.lora_targets = tuple(family.block_modules[role].rpartition(".")[2] for role in roles)
        self.shifted = family.shifted

    def blocks(self) -> list[nn.Module]:
        return list(self.network.part("blocks").children())

    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        places: Places,
    ) -> Tensor:
        only = SlotColumns(*places, len(tokens)) if tokens.is_cpu and not self.network.is_compiled else None
        states: Tensor = self.network(tokens, positions, visible, cache, only)
        return states[only.places if only else places]

    def enable_gradient_checkpointing(self) -> None:
        self.network.gradient_checkpointing = True
