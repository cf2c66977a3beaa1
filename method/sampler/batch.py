"""A batch holds the rows being decoded. Rows may be at different steps and blocks, so rows can come and go."""

from dataclasses import dataclass

import torch
from torch import Tensor

NOT_YET = -1


@dataclass
class Batch:
    """A row's sequence is its prompt and then its canvas, from column 0, exactly as if it were alone."""

    index: Tensor
    """`index` [B] is the row's place in the input."""
    key: Tensor
    """`key` [B] fixes the row's random draws."""
    prompt: Tensor
    """`prompt` [B, P] is padded on the right."""
    prompt_length: Tensor
    live_length: Tensor
    """`live_length` [B] counts the tokens at the prompt's end that the live cache runs in every pass."""
    canvas: Tensor
    """`canvas` [B, L] holds the answer's tokens and masks."""
    size: Tensor
    """`size` [B] counts the slots of the canvas that the row has grown to."""
    end: Tensor
    """`end` [B] counts the slots that the model sees: `size`, less a cropped tail."""
    reveal_schedule: Tensor
    """`reveal_schedule` [B, L] holds the step of the row's k-th reveal."""
    step: Tensor
    """`step` [B] is the last step taken."""
    reveal_step: Tensor
    """`reveal_step` [B, L] holds the step that revealed each slot."""
    log_prob: Tensor
    """`log_prob` [B, L] is each revealed token's, under the distribution that it was drawn from."""
    cached_block: Tensor
    """`cached_block` [B] is the first slot of the block for which the cache was filled."""
    cached_prompt: Tensor
    """`cached_prompt` [B] is the first slot of the block in which the whole prompt last ran."""
    passes: Tensor
    tokens_processed: Tensor

    def __len__(self) -> int:
        return self.index.shape[0]

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(*(tensor[rows] for tensor in vars(self).values()))

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in vars(self).values()))

    @property
    def slot(self) -> Tensor:
        """Return the slots' numbers [L]: 0, 1, 2 and so on."""
        return torch.arange(self.canvas.shape[1], device=self.canvas.device)

    def tokens_at(self, slot: Tensor, hidden_prompt: int | None = None) -> Tensor:
        """Return the tokens at `slot` [B, T], where -1 is the prompt's last. `hidden_prompt` replaces the prompt's."""
        on_canvas = self.canvas.gather(1, slot.clamp(0, self.canvas.shape[1] - 1))
        if hidden_prompt is not None:
            return on_canvas.masked_fill(slot < 0, hidden_prompt)
        column = (slot + self.prompt_length[:, None]).clamp(max=self.prompt.shape[1] - 1)
        return torch.where(slot < 0, self.prompt.gather(1, column), on_canvas)

    def first(self, where: Tensor) -> Tensor:
        """Return the first slot [B] at which `where` [B, L] holds, or L."""
        return torch.where(where, self.slot, where.shape[1]).amin(dim=1)
