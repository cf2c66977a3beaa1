"""This GRPO has a ratio for each whole completion, as mask-aware and ESPO have.

A completion's passes need not fit in one micro-batch. Its loss depends on them through their sum alone, so the sum is
found without a gradient, and each pass is then run again, weighted by the loss's slope. One with no slope is left out.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.rl import grpo
from rainbow_padding.method.rl.estimators import SequenceEstimator
from rainbow_padding.method.rl.objective import GRPO
from rainbow_padding.method.train.metrics import Tally


class SequenceGRPO(GRPO):
    estimator: SequenceEstimator

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        self.model.eval()
        number, iteration = divmod(step, self.mu)
        if iteration == 0:
            self.round = self._draw(number)
            self._sum_in_advance(number)
        scored = self._scored(number, iteration)
        is_run = scored.any(dim=2, keepdim=True)
        current = self._sums(scored) if iteration else self.round.old  # the weights are still the old ones
        new, old, ref = ((sums * is_run).sum(dim=1) for sums in (current, self.round.old, self.round.ref))
        loss, tally = self._loss(new.requires_grad_(), old, ref, scored)
        (slope,) = torch.autograd.grad(loss, new)
        for row, _, sums in self._passes(scored & slope.any(dim=1)[:, None, None]):
            yield (slope[row] * (sums - sums.detach())).sum(), {}
        if self.processes.rank == 0:
            yield loss.detach().requires_grad_(), tally

    def _scored(self, number: int, iteration: int) -> Tensor:
        """Mark the scored slots [B, passes, L]. The current, old and reference policies all see the same passes."""
        draws = partial(uniform, self.settings.training.seed, Stream.ESTIMATE, number, iteration)
        scored = self.estimator.scored(self.round.rows, self._completion_mask(), iteration, self.mu, draws)
        return scored if self.settings.grpo.kl_weight else scored & (self._advantages() != 0)[:, None, None]

    def _sum_in_advance(self, number: int) -> None:
        """Fill in `old` and `ref`, for every pass that any of the round's updates will need."""
        scored = reduce(torch.logical_or, (self._scored(number, update) for update in range(self.mu)))
        old = self._sums(scored)
        ref = old
        if self.settings.grpo.kl_weight:
            with self.adapter.disable_adapter():
                ref = self._sums(scored)
        self.round = replace(self.round, old=old, ref=ref.clone())

    @torch.no_grad()
    def _sums(self, scored: Tensor) -> Tensor:
        """Return the sums [B, passes, K], in every process."""
        totals = torch.zeros(*scored.shape[:2], len(self.estimator.ratios), device=scored.device)
        for row, n, sums in self._passes(scored):
            totals[row, n] = sums
        self.processes.all_reduce_sum([totals])
        return totals

    def _passes(self, scored: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the rows, the pass numbers and the sums of each of this process's micro-batches."""
        passes = scored.any(dim=2).T.nonzero()
        c = self._completion_mask()
        self.forward_passes += len(passes)
        for micro_batch in self.processes.micro_batches(passes, self.settings.training.batch_size):
            n, row = micro_batch.unbind(dim=1)
            yield row, n, self.estimator.sums(self.model, self.round.rows[row], c[row], n, scored[row, n])

    def _loss(self, new: Tensor, old: Tensor, ref: Tensor, scored: Tensor) -> tuple[Tensor, Tally]:
        """Average the K terms' losses over the completions, from sums [B, K]. The first alone has a KL term."""
        epsilon = self.settings.grpo.clip_range
        beta = self.settings.grpo.kl_weight
        high = epsilon * self.method.upper_clip
        L = self.estimator.tokens(self._completion_mask(), scored)[:, None]
        A = grpo.leave_one_out(self._advantages(), self.G)[:, None] * (L > 0)
        ref = torch.cat([ref[:, :1], new.detach()[:, 1:]], dim=1)
        terms = grpo.sequence_loss(new, old, ref, L.clamp(min=1), A, epsilon, high, beta)
        matters = A != 0
        ratios = zip(self.estimator.ratios, (terms.ratio.detach() * matters).sum(dim=0), strict=True)
        return terms.loss.sum() / len(new), {
            "kl": (terms.kl.detach().sum(), len(new) if beta else 0),
            "clip_share": (terms.clipped.sum() / new.shape[1], matters.sum()),
            **{name: (total, matters.sum()) for name, total in ratios},
        }
