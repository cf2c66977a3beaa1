"""Three estimates of the log-probability that a completion's tokens had when they were drawn.

An estimator shares a completion's tokens out among passes. Departures from d2's release: likelihoods are taken
at the rollouts' temperature and without the mask token, as the sampler's are; StepMerge keeps the prompt clean
unless asked, as in the paper's formula; and a pass that owns no scored token, or that repeats another, is not run.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rainbow_padding.method.any_order import attention
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.sampler.score import temper
from rainbow_padding.method.trajectories import Trajectories, pack
from rainbow_padding.models.denoiser import Denoiser


@dataclass(frozen=True)
class Estimator(ABC):
    temperature: float
    banned: tuple[int, ...] = field(default=(), kw_only=True)
    """The pads that the sampler could not draw."""

    def owner(self, step: Tensor) -> Tensor:
        """[B, L] the number of the pass that scores each slot."""
        return torch.zeros_like(step)

    @abstractmethod
    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        """The states [N, D] of `slots` [B, L], in each row's pass `n` [B]."""

    def passes(self, rows: Trajectories, scored: Tensor) -> Tensor:
        """[passes, 2] the row and the number of each pass that owns one of `scored` [B, L].

        They are ordered by number, so that a group's first passes, which are alike, share a micro-batch.
        """
        row, owner = scored.nonzero()[:, 0], self.owner(rows.step)[scored]
        codes = (owner * len(rows) + row).unique()
        return torch.stack([codes % len(rows), codes // len(rows)], dim=1)

    def log_probs(
        self, model: Denoiser, rows: Trajectories, scored: Tensor, passes: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Run `passes` as one batch. Returns the (row, slot) of the tokens that they own, and their values [N]."""
        row, n = passes.unbind(dim=1)
        some = rows[row]
        slots = scored[row] & (self.owner(some.step) == n[:, None])
        states, never_drawn = self.states(model, some, n, slots), [model.spec.tokens.mask, *self.banned]

        def policy(hidden: Tensor) -> Tensor:
            logits = temper(model.head(hidden), self.temperature)
            logits[:, never_drawn] = -torch.inf
            return logits

        within, slot = slots.nonzero(as_tuple=True)
        return (row[within], slot), -cross_entropy(policy, states, some.x[slots], model.chunks(len(states)))


@dataclass(frozen=True)
class StepMerge(Estimator):
    """Cuts the steps into segments, and scores each from the state at its start.

    One segment is diffu-GRPO on a standard model, and one for each step gives the sampler's own values.
    """

    num_steps: int
    num_segments: int

    def bounds(self, device: torch.device) -> Tensor:
        """The paper's b_n = floor(n T / N), for n = 0..N."""
        return torch.arange(self.num_segments + 1, device=device) * self.num_steps // self.num_segments

    def owner(self, step: Tensor) -> Tensor:
        return torch.bucketize(step, self.bounds(step.device), right=True) - 1

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        is_known = (rows.step >= 0) & (rows.step < self.bounds(n.device)[n, None])
        real, tokens, read = pack(
            torch.cat([rows.in_prompt, torch.ones_like(slots)], dim=1),
            torch.cat([rows.prompt, rows.x.masked_fill(~is_known, model.spec.tokens.mask)], dim=1),
            torch.cat([torch.zeros_like(rows.in_prompt), slots], dim=1),
        )
        # With a clean prompt, a group's first segments all start from one state, which runs once.
        distinct, copy_of = tokens.masked_fill(~real, -1).unique(dim=0, return_inverse=True)
        row, column = read.nonzero(as_tuple=True)
        real, wanted = distinct >= 0, torch.zeros_like(distinct, dtype=torch.bool)
        wanted[copy_of[row], column] = True
        states = model.hidden(distinct.clamp(min=0), wanted, visible=None if real.all() else real)
        return states[wanted.flatten().cumsum(dim=0).view_as(wanted)[copy_of[row], column] - 1]


class AnyOrder(Estimator):
    """d2-AnyOrder: the sampler's own values, in one pass."""

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return attention.one_pass(model, rows, slots)


class AnyOrderDiffuGRPO(Estimator):
    """diffu-GRPO on an any-order model: one pass in which the whole completion is masked."""

    def states(self, model: Denoiser, rows: Trajectories, n: Tensor, slots: Tensor) -> Tensor:
        return attention.all_masked(model, rows, slots)


@dataclass(frozen=True)
class Method:
    """A value of --method: its estimator for each kind of model that it suits."""

    standard: type[StepMerge] | None = None
    any_order: type[Estimator] | None = None
    is_segmented: bool = False
    """It scores a completion in --segments passes, not in one."""
    canvases_per_pass: int = 1
    prompt_mask_rate: float = 0.0
    """The default on a standard model."""


ESTIMATORS = {
    "diffu-grpo": Method(standard=StepMerge, any_order=AnyOrderDiffuGRPO, prompt_mask_rate=0.15),
    "d2-stepmerge": Method(standard=StepMerge, is_segmented=True),
    "d2-anyorder": Method(any_order=AnyOrder, canvases_per_pass=2),
}
