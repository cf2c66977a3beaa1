"""These pure functions make up the masked diffusion objective.

x0 is a clean batch [B, T], p each row's mask rate, and xt is x0 with each answer token masked with probability
p. Both families' losses are sum(w * CE) over the masked slots; they differ in the weights w.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rainbow_padding.method.randomness import Stream, uniform

MIN_MASK_RATE = 1e-3


def add_noise(
    answer: Tensor, seed: int, step: int, rows: Tensor, fully_masked: float = 0
) -> tuple[Tensor, Tensor]:
    """Return which of the `answer` slots [B, T] are masked, and p [B, 1]. The answer includes its tail.

    `rows` [B] are indices in the corpus, which seed each row's noise.
    p is 1 for a share `fully_masked` of the rows, and uniform for the others.
    """
    t = (uniform(seed, Stream.MASK_RATE, step, rows[:, None]) / (1 - fully_masked)).clamp(max=1)
    p = MIN_MASK_RATE + (1 - MIN_MASK_RATE) * t
    u = uniform(seed, Stream.MASK, step, rows[:, None], torch.arange(answer.shape[1]))
    return answer & (u < p), p.float()


def always_mask(slots: Tensor, masked: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """Apply VoidPadding's rule for <eos>: the `slots` [B, T] get p = 1, so they are masked and weigh 1 / p = 1."""
    return masked | slots, torch.where(slots, 1, p)


def llada_weights(masked: Tensor, p: Tensor, answer: Tensor, group: Tensor) -> Tensor:
    """Return w = 1 / (p L B), where L is the row's answer length, padding included."""
    return masked / (p * answer.sum(dim=1, keepdim=True) * len(masked))


def dream_weights(masked: Tensor, p: Tensor, answer: Tensor, group: Tensor) -> Tensor:
    """Return w = 1 / (p M), where M counts the masks in the row's `group` [B]. Groups count by their share of rows."""
    together = group[:, None] == group
    M = (together * masked.sum(dim=1)).sum(dim=1, keepdim=True).clamp(min=1)
    return masked * together.sum(dim=1, keepdim=True) / (p * M * len(masked))


LOSS_WEIGHTS = {"answer_length": llada_weights, "mask_count": dream_weights}
"""The keys are the values of `Family.loss_weights`."""


def cross_entropy(
    head: Callable[[Tensor], Tensor], hidden: Tensor, x0: Tensor, chunks: Iterable[slice]
) -> Tensor:
    """Return -log p(x0) [N] from states [N, D]."""

    def chunk_loss(states: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(states), targets, reduction="none")

    return in_chunks(chunk_loss, chunks, hidden, x0)


def any_pad_cross_entropy(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    x0: Tensor,
    any_pad: Tensor,
    pads: Sequence[int],
    chunks: Iterable[slice],
) -> Tensor:
    """Return -log p(x0) [N], but where `any_pad` [N] holds, -log of the summed probability of the `pads`."""

    def chunk_loss(states: Tensor, targets: Tensor, lenient: Tensor) -> Tensor:
        log_p = head(states).log_softmax(dim=1)
        log_p_pads = log_p[:, [*pads]].logsumexp(dim=1)
        return -torch.where(lenient, log_p_pads, log_p.gather(1, targets[:, None])[:, 0])

    return in_chunks(chunk_loss, chunks, hidden, x0, any_pad)


def in_chunks(function: Callable[..., Tensor], chunks: Iterable[slice], *tensors: Tensor) -> Tensor:
    """Apply `function` to N slots, a chunk at a time.

    Each chunk's logits are dropped at once and computed again in the backward pass, so memory does not grow
    with N x V.
    """
    parts = [[tensor[chunk] for tensor in tensors] for chunk in chunks]
    if len(parts) == 1:
        return function(*tensors)
    return torch.cat([checkpoint(function, *part, use_reentrant=False) for part in parts])
