"""A trajectory is a completion with the step that revealed each token. It fixes every state of the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rainbow_padding.method.sampler.batch import NOT_YET


@dataclass(frozen=True)
class Trajectories:
    prompt: Tensor
    """`prompt` [B, P] is padded on the right."""
    prompt_length: Tensor
    x: Tensor
    """`x` [B, L] holds the completions."""
    step: Tensor
    """`step` [B, L] holds the step that revealed each slot, or -1."""

    @classmethod
    def of(
        cls, prompts: Sequence[Sequence[int]], x: Sequence[Sequence[int]], step: Sequence[Sequence[int]]
    ) -> "Trajectories":
        """Stack rows of any lengths."""
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        return cls(_stack(prompts, 0), lengths, _stack(x, 0), _stack(step, NOT_YET))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor) -> "Trajectories":
        return Trajectories(*(tensor[rows] for tensor in vars(self).values()))

    def to(self, device: torch.device) -> "Trajectories":
        return Trajectories(*(tensor.to(device) for tensor in vars(self).values()))

    @property
    def in_prompt(self) -> Tensor:
        """Return a mask [B, P] that is false for the prompts' padding."""
        return torch.arange(self.prompt.shape[1], device=self.prompt.device) < self.prompt_length[:, None]


def pack(kept: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Move each row's `kept` [B, T] columns to the left, in order, and crop. Return `kept` and `tensors`."""
    order = kept.byte().argsort(dim=1, descending=True, stable=True)[:, : max(1, int(kept.sum(dim=1).max()))]
    return [tensor.gather(1, order) for tensor in (kept, *tensors)]


def _stack(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], dtype=torch.long)
