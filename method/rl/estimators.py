"""Estimate the log-probability that a completion's tokens had when they were drawn.

An estimator shares a completion's tokens out among passes. Departures from d2's release: likelihoods are taken
at the rollouts' temperature and without the mask token, as the sampler's are; StepMerge keeps the prompt clean
unless asked, as in the paper's formula; and a pass that owns no scored token, or that repeats another, is not run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.method.any_order import attention
from rainbow_padding.method.losses import cross_entropy, in_chunks
from rainbow_padding.method.rl.grpo import completion_mask
from rainbow_padding.method.sampler.score import temper
from rainbow_padding.method.trajectories import Trajectories, pack
from rainbow_padding.models.denoiser import Denoiser

Uniform = Callable[..., Tensor]
"""Such a function maps keys to draws that are fixed by them and by the update."""


@dataclass(frozen=True)
class Estimator(ABC):
    temperature: float
    banned: tuple[int, ...] = field(default=(), kw_only=True)
    """The sampler could not draw these pads."""

    def owner(self, step: Tensor) -> Tensor:
        """Return the number [B, L] of the pass that scores each slot."""
        return torch.zeros_like(step)

    @abstractmethod
    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        """Return the states [N, D] of `slots` [B, L], in each row's pass `n` [B]."""

    def passes(self, rows: Trajectories, scored: Tensor) -> Tensor:
        """Return the row and the number [passes, 2] of each pass that scores any of `scored` [B, L].

        They are ordered by number, so that a group's first passes, which are alike, share a micro-batch.
        """
        row = scored.nonzero()[:, 0]
        owner = self.owner(rows.step)[scored]
        codes = (owner * len(rows) + row).unique()
        return torch.stack([codes % len(rows), codes // len(rows)], dim=1)

    def log_probs(
        self, model: Denoiser, rows: Trajectories, scored: Tensor, passes: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Run `passes` as one batch. Return the (row, slot) of the tokens that they score, and their values [N]."""
        row, n = passes.unbind(dim=1)
        batch = rows[row]
        slots = scored[row] & (self.owner(batch.step) == n[:, None])
        within, slot = slots.nonzero(as_tuple=True)
        return (row[within], slot), self.read(model, self.states(model, batch, n, slots), batch.x[slots])

    def read(self, model: Denoiser, states: Tensor, x: Tensor) -> Tensor:
        """Return log p(x) [N] from states [N, D], as the sampler would have drawn."""

        def policy(hidden: Tensor) -> Tensor:
            return self.drawable(model, temper(model.head(hidden), self.temperature))

        return -cross_entropy(policy, states, x, model.chunks(len(states)))

    def drawable(self, model: Denoiser, logits: Tensor) -> Tensor:
        """Rule out, in place, the tokens of `logits` [N, V] that the sampler cannot draw."""
        logits[:, [model.spec.tokens.mask, *self.banned]] = -torch.inf
        return logits


def states_given(model: Denoiser, rows: Trajectories, is_known: Tensor, slots: Tensor) -> Tensor:
    """Return the states [N, D] of `slots` [B, L], on canvases that show the tokens that are known [B, L]."""
    real, tokens, read = pack(
        torch.cat([rows.in_prompt, torch.ones_like(slots)], dim=1),
        torch.cat([rows.prompt, rows.x.masked_fill(~is_known, model.spec.tokens.mask)], dim=1),
        torch.cat([torch.zeros_like(rows.in_prompt), slots], dim=1),
    )
    # With a clean prompt, a group's first segments all start from one state, which runs once.
    distinct, copy_of = tokens.masked_fill(~real, -1).unique(dim=0, return_inverse=True)
    row, column = read.nonzero(as_tuple=True)
    real = distinct >= 0
    wanted = torch.zeros_like(real)
    wanted[copy_of[row], column] = True
    states = model.hidden(distinct.clamp(min=0), wanted, visible=None if real.all() else real)
    return states[wanted.flatten().cumsum(dim=0).view_as(wanted)[copy_of[row], column] - 1]


@dataclass(frozen=True)
class StepMerge(Estimator):
    """StepMerge cuts the steps into segments, and scores each from the state at its start.

    One segment is diffu-GRPO on a standard model, and one for each step gives the sampler's own values.
    """

    num_steps: int
    num_segments: int

    def bounds(self, device: torch.device) -> Tensor:
        """Return the paper's b_n = floor(n T / N), for n = 0..N."""
        return torch.arange(self.num_segments + 1, device=device) * self.num_steps // self.num_segments

    def owner(self, step: Tensor) -> Tensor:
        return torch.bucketize(step, self.bounds(step.device), right=True) - 1

    def is_known(self, step: Tensor, n: Tensor) -> Tensor:
        """Mark the slots [B, L] that are revealed when each row's segment `n` [B] starts."""
        return (step >= 0) & (step < self.bounds(n.device)[n, None])

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return states_given(model, rows, self.is_known(rows.step, n), slots)


class AnyOrder(Estimator):
    """d2-AnyOrder gives exactly the sampler's values, in one pass."""

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return attention.one_pass(model, rows, slots)


class AnyOrderDiffuGRPO(Estimator):
    """On an any-order model, diffu-GRPO runs one pass in which the whole completion is masked."""

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return attention.all_masked(model, rows, slots)


class SequenceEstimator(Estimator):
    """Its ratios span a whole completion: log rho is the change in a sum over passes, over a number of tokens."""

    ratios: ClassVar[tuple[str, ...]] = ("ratio",)
    """These name the K terms, each with a separate ratio. The first is the likelihood."""

    @abstractmethod
    def scored(self, rows: Trajectories, c: Tensor, iteration: int, mu: int, uniform: Uniform) -> Tensor:
        """Mark the slots [B, passes, L] that one of a round's `mu` updates scores in each of the round's passes."""

    @abstractmethod
    def tokens(self, c: Tensor, scored: Tensor) -> Tensor:
        """Return the number of tokens [B] that the sum stands for."""

    @abstractmethod
    def sums(self, model: Denoiser, rows: Trajectories, c: Tensor, n: Tensor, slots: Tensor) -> Tensor:
        """Return each term's share [B, K] of the sum, from each row's pass `n` [B]."""


class MaskAware(SequenceEstimator, StepMerge):
    """The mask-aware policy gradient (arXiv 2607.15200), as released, also scores which slots were revealed."""

    ratios = ("ratio", "position_ratio")
    SEGMENTS_DRAWN = 12

    def scored(self, rows: Trajectories, c: Tensor, iteration: int, mu: int, uniform: Uniform) -> Tensor:
        row = torch.arange(len(c), device=c.device)
        n = torch.arange(self.num_segments, device=c.device)
        owned = c[:, None] & (self.owner(rows.step)[:, None] == n[:, None])
        return owned & _random_few(owned.any(dim=2), self.SEGMENTS_DRAWN, uniform(row[:, None], n))[..., None]

    def tokens(self, c: Tensor, scored: Tensor) -> Tensor:
        return scored.sum(dim=(1, 2))

    def sums(self, model: Denoiser, rows: Trajectories, c: Tensor, n: Tensor, slots: Tensor) -> Tensor:
        """Sum the token term a_i = log p(x_i), and the position term b_i = s_i - log(exp(s_i) + sum_R exp(m_j)).

        s_i is the raw logit of x_i, m_j is slot j's largest, and R is the slots still masked when the segment ends.
        """

        def chunk_terms(states: Tensor, x: Tensor) -> Tensor:
            z = self.drawable(model, model.head(states))
            a = -F.cross_entropy(temper(z, self.temperature), x, reduction="none")
            return torch.stack([a, z.gather(1, x[:, None])[:, 0], z.max(dim=1).values], dim=1)

        R = ~self.is_known(rows.step, n + 1)
        read = slots | R
        states = self.states(model, rows, n, read)
        x = rows.x.masked_fill(R, model.spec.tokens.eos)
        values = in_chunks(chunk_terms, model.chunks(len(states)), states, x[read])
        a, s, m = _on_canvas(values, read).unbind(dim=2)
        rivals = m.masked_fill(~R, torch.finfo(m.dtype).min).logsumexp(dim=1, keepdim=True)
        return torch.stack([a, s - s.logaddexp(rivals)], dim=2).masked_fill(~slots[..., None], 0).sum(dim=1)


class ESPO(SequenceEstimator):
    """In ESPO (arXiv 2512.03759) a completion is one action, and its ELBO stands in for its log-likelihood.

    The release scores the whole canvas. Here the L scored slots end at the first stop, and later ones stay masked.
    """

    DRAWS = 2
    PASSES = 4
    """Each draw takes two passes: a set S of slots, and its complement."""

    def scored(self, rows: Trajectories, c: Tensor, iteration: int, mu: int, uniform: Uniform) -> Tensor:
        row, slot = (torch.arange(size, device=c.device) for size in c.shape)
        L = c.sum(dim=1)
        scored = c.new_zeros(len(c), mu, self.DRAWS, 2, len(slot))
        for draw in range(self.DRAWS):
            k = ((float(uniform(draw)) + row / len(c)) % 1 * (L + 1)).long()  # evenly spaced over the rows
            S = _random_few(c, k[:, None], uniform(draw, row[:, None], slot))
            scored[:, iteration, draw] = torch.stack([S, c & ~S], dim=1)
        return scored.flatten(1, 3)

    def tokens(self, c: Tensor, scored: Tensor) -> Tensor:
        return c.sum(dim=1)

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return states_given(model, rows, completion_mask(rows.x, model.spec.tokens.stops, ()) & ~slots, slots)

    def sums(self, model: Denoiser, rows: Trajectories, c: Tensor, n: Tensor, slots: Tensor) -> Tensor:
        """Return e(S) = (L + 1) / |S| sum_S log p(x_i), whose mean over k in 0..L is that of log p over all orders."""
        log_p = _on_canvas(self.read(model, self.states(model, rows, n, slots), rows.x[slots]), slots)
        return ((c.sum(dim=1) + 1) / slots.sum(dim=1) * log_p.sum(dim=1) / self.PASSES)[:, None]


def _random_few(among: Tensor, count: Tensor | int, u: Tensor) -> Tensor:
    """In each row of `among` [B, N], mark the `count` entries with the lowest draws `u`, or all if there are fewer."""
    return among & (u.masked_fill(~among, 1).argsort(dim=1, stable=True).argsort(dim=1) < count)


def _on_canvas(values: Tensor, slots: Tensor) -> Tensor:
    """Spread [N, ...] over [B, L, ...], with 0 outside `slots`."""
    return values.new_zeros(*slots.shape, *values.shape[1:]).index_put((slots,), values)


@dataclass(frozen=True)
class Method:
    """A value of --method has an estimator for each kind of model that it suits."""

    standard: type[Estimator] | None = None
    any_order: type[Estimator] | None = None
    is_segmented: bool = False
    """It scores a completion in --segments passes, not in one."""
    canvases_per_pass: int = 1
    prompt_mask_rate: float = 0.0
    """This rate is the default on a standard model."""
    max_passes: int | None = None
    """A completion takes at most this many passes in an update. None leaves that to `is_segmented`."""
    upper_clip: float = 1.0
    """The clip range above 1 is this multiple of that below."""

    @property
    def spans_completions(self) -> bool:
        return self.standard is not None and issubclass(self.standard, SequenceEstimator)

    def passes(self, segments: int) -> int:
        return min(segments, self.max_passes or segments) if self.is_segmented else self.max_passes or 1


ESTIMATORS = {
    "diffu-grpo": Method(standard=StepMerge, any_order=AnyOrderDiffuGRPO, prompt_mask_rate=0.15),
    "d2-stepmerge": Method(standard=StepMerge, is_segmented=True),
    "d2-anyorder": Method(any_order=AnyOrder, canvases_per_pass=2),
    "mask-aware": Method(MaskAware, is_segmented=True, max_passes=MaskAware.SEGMENTS_DRAWN, upper_clip=4 / 3),
    "espo": Method(ESPO, max_passes=ESPO.PASSES),
}
