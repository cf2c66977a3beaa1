"""The rows being decoded. Each is at its own step and block, so rows can come and go."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

NOT_YET = -1


@dataclass
class Batch:
    """A row's sequence is its prompt and then its canvas, from column 0, exactly as if it were alone."""

    index: Tensor
    """[B] place in the input."""
    key: Tensor
    """[B] key of the row's random draws."""
    prompt: Tensor
    """[B, P], filled up on the right."""
    prompt_length: Tensor
    canvas: Tensor
    """[B, L]"""
    size: Tensor
    """[B] slots of the canvas that the row has grown to."""
    end: Tensor
    """[B] slots that the model sees: `size`, less a cropped tail."""
    reveal_schedule: Tensor
    """[B, L] the step of the row's k-th reveal."""
    step: Tensor
    """[B] the last step taken."""
    reveal_step: Tensor
    """[B, L]"""
    log_prob: Tensor
    """[B, L] of each revealed token, under the distribution it was drawn from."""
    cached_block: Tensor
    """[B] first slot of the block for which the cache was filled."""
    cached_prompt: Tensor
    """[B] the same, for the last pass that ran the whole prompt."""
    passes: Tensor
    tokens_processed: Tensor

    @classmethod
    def start(
        cls,
        index: Tensor,
        key: Tensor,
        prompts: Sequence[Sequence[int]],
        *,
        width: int,
        reveal_schedule: Tensor,
        size: int,
        mask: int,
    ) -> "Batch":
        """All-mask canvases after `prompts`, which are stored `width` wide."""
        rows, slots = reveal_schedule.shape[:1], reveal_schedule.shape
        return cls(
            index=index,
            key=key,
            prompt=torch.tensor([[*prompt, *[mask] * (width - len(prompt))] for prompt in prompts]),
            prompt_length=torch.tensor([len(prompt) for prompt in prompts]),
            canvas=torch.full(slots, mask),
            size=torch.full(rows, size),
            end=torch.full(rows, size),
            reveal_schedule=reveal_schedule,
            step=torch.full(rows, NOT_YET),
            reveal_step=torch.full(slots, NOT_YET),
            log_prob=torch.zeros(slots),
            cached_block=torch.full(rows, NOT_YET),
            cached_prompt=torch.full(rows, NOT_YET),
            passes=torch.zeros(rows, dtype=torch.long),
            tokens_processed=torch.zeros(rows, dtype=torch.long),
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(*(tensor[rows] for tensor in self._tensors()))

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*map(torch.cat, zip(self._tensors(), other._tensors(), strict=True)))

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self._tensors()))

    @property
    def slot(self) -> Tensor:
        """[L] 0, 1, 2, ..."""
        return torch.arange(self.canvas.shape[1], device=self.canvas.device)

    def tokens_at(self, slot: Tensor, hidden_prompt: int | None = None) -> Tensor:
        """The tokens at `slot` [B, T], where -1 is the prompt's last. `hidden_prompt` stands in for its tokens."""
        on_canvas = self.canvas.gather(1, slot.clamp(0, self.canvas.shape[1] - 1))
        if hidden_prompt is not None:
            return on_canvas.masked_fill(slot < 0, hidden_prompt)
        column = (slot + self.prompt_length[:, None]).clamp(max=self.prompt.shape[1] - 1)
        return torch.where(slot < 0, self.prompt.gather(1, column), on_canvas)

    def first(self, where: Tensor) -> Tensor:
        """[B] the first slot at which `where` [B, L] holds, or L."""
        return torch.where(where, self.slot, where.shape[1]).amin(dim=1)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]
