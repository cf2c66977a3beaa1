"""Spend passes on the answer and not on the canvas: put the tail last, fill it, or grow on demand."""

import torch
from torch import Tensor

from rainbow_padding.data.padding import Padding
from rainbow_padding.method.sampler.batch import NOT_YET, Batch
from rainbow_padding.method.sampler.score import Proposal


def deprioritize(proposal: Proposal, slots: Tensor) -> Proposal:
    """`slots` [B, L] rank below all others, and pass no threshold."""
    return rank_last(proposal, slots)._replace(
        confidence=proposal.confidence.masked_fill(slots, 0), entropy=proposal.entropy.masked_fill(slots, 1e9)
    )


def rank_last(proposal: Proposal, slots: Tensor) -> Proposal:
    """`slots` [B, L] rank below all others. Those that are sure still go along with them."""
    return proposal._replace(score=proposal.score.masked_fill(slots, torch.finfo(proposal.score.dtype).min))


def fill_tail(batch: Batch, stop: Tensor, padding: Padding) -> None:
    """After each row's first end token, at slot `stop` [B], write the padding and crop all but one cycle.

    That is the shortest tail that training shows the model. For random pads, the cycle is as likely as any draw.
    """
    past = batch.slot - stop[:, None] - 1
    cycle = past.new_tensor(padding.repeated_ids)
    tail = cycle[past % len(cycle)]
    changed = (past >= 0) & (batch.canvas != tail)
    batch.canvas = torch.where(changed, tail, batch.canvas)
    batch.reveal_step = torch.where(changed, batch.step[:, None], batch.reveal_step)
    batch.log_prob = batch.log_prob.masked_fill(changed, 0)
    batch.end = batch.end.minimum(stop + padding.min_tail_length)


def needs_longer_canvas(
    batch: Batch, proposed: Tensor, slots: Tensor, stop: Tensor, padding: Padding
) -> Tensor:
    """Mark the rows [B] that can still grow, have not ended, and expect more than padding near their canvas's end.

    A model ends its answer early enough to fit, so waiting for the very last slot would never trigger.
    """
    margin = (batch.size // 4).clamp(min=padding.min_tail_length + 1)
    near_end = slots & (batch.slot >= (batch.size - margin)[:, None])
    is_content = ~torch.isin(proposed, proposed.new_tensor(padding.repeated_ids))
    ceiling = batch.canvas.shape[1]
    return (near_end & is_content).any(dim=1) & (batch.size < ceiling) & (stop == ceiling)


def is_full_without_end(batch: Batch, stop: Tensor, mask: int) -> Tensor:
    """Mark the rows [B] that can still grow, and have filled their canvas with no end token, as with pads alone."""
    ceiling = batch.canvas.shape[1]
    return (batch.first(batch.canvas == mask) >= batch.size) & (batch.size < ceiling) & (stop == ceiling)


def grow(batch: Batch, rows: Tensor, padding: Padding, mask: int) -> None:
    """Double the canvas of `rows` [B], and take back the pads that they placed for the old end."""
    batch.size = torch.where(rows, (2 * batch.size).clamp(max=batch.canvas.shape[1]), batch.size)
    batch.end = torch.where(rows, batch.size, batch.end)
    batch.cached_block = batch.cached_block.masked_fill(rows, NOT_YET)
    undone = rows[:, None] & torch.isin(batch.canvas, batch.canvas.new_tensor(padding.repeated_ids))
    batch.canvas = batch.canvas.masked_fill(undone, mask)
    batch.reveal_step = batch.reveal_step.masked_fill(undone, NOT_YET)
