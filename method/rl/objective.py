"""GRPO draws a round, scores it, and learns from it for mu steps.

Departures from d2's trainers: there is no dropout; a completion ends at its first <eos> or end-of-turn token,
for reward and loss alike; and every prompt-mask pattern is used once, in its own iteration.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.task import Item, Task
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.randomness import Stream, keyed_bits, uniform
from rainbow_padding.method.rl import grpo
from rainbow_padding.method.rl.estimators import Estimator, StepMerge
from rainbow_padding.method.rl.settings import RLSettings, method_named
from rainbow_padding.method.sampler.loop import Sampler, decode
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.lora.tuning import Tuning

_REWARD = "reward/"


@dataclass(frozen=True)
class Round:
    """A round's rollouts feed mu steps. Every process holds all, so any number of them can resume a round."""

    rows: Trajectories
    """The G completions of a prompt are consecutive."""
    rewards: dict[str, Tensor]
    """Each component is [B] in float64, which not every device has, and so stays on the CPU."""
    old: Tensor
    """The weights that drew the rollouts give these log-probabilities [B, L], for each way of masking the prompts.
    Where a ratio spans a completion, they are sums [B, passes, K]."""
    ref: Tensor
    """The starting policy gives these, in the same shape."""

    @property
    def reward(self) -> Tensor:
        return sum(self.rewards.values(), torch.zeros(len(self.rows), dtype=torch.float64))


def encode(task: Task, encoder: ChatEncoder, item: Item, *, training: bool) -> list[int]:
    return encoder.prompt(task.messages(item, training=training), task.prefill(training=training))


def schedule(task: Task, settings: RLSettings) -> tuple[Epochs, int]:
    """Return which items each round draws, and the number of optimiser steps."""
    training = settings.training
    prompts = training.rows_per_step // settings.rollouts.group_size
    rounds = Epochs(len(task.items("train")), 0, replace(training, rows_per_step=prompts, max_steps=None))
    return rounds, training.max_steps or rounds.total_steps * settings.grpo.inner_iterations


class GRPO:
    """This objective has a ratio for each token. `settings` are those that `train.resolve` has filled in."""

    round: Round

    def __init__(
        self, tuning: Tuning, task: Task, padding: Padding, settings: RLSettings, processes: Processes
    ) -> None:
        self.model = tuning.model
        self.adapter = tuning.adapter
        self.task = task
        self.settings = settings
        self.processes = processes
        self.G = settings.rollouts.group_size
        self.mu = settings.grpo.inner_iterations
        self.sampler = Sampler(self.model, settings.rollouts.sampler(settings.training.seed), padding)
        self.method = method_named(str(settings.grpo.method))
        self.estimator = self._choose_estimator()
        self.rounds, _ = schedule(task, settings)
        self.patterns = self.mu if settings.grpo.prompt_mask_rate else 1
        self.forward_passes = 0

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        """Yield this process's micro-batches of `step`, counted from 0."""
        self.model.eval()
        number, iteration = divmod(step, self.mu)
        if iteration == 0:
            self.round = self._draw(number)
        A = self._advantages()
        c = self._completion_mask()
        weight = grpo.token_weights(c, self.G)
        with_advantage = c & (A != 0)[:, None]
        if iteration == 0:
            self._score_in_advance(number, c, with_advantage)
        pattern = iteration % self.patterns
        scored = c if self.settings.grpo.kl_weight else with_advantage
        old = self.round.old[pattern]
        ref = self.round.ref[pattern]
        for (row, slot), new in self._log_probs(number, pattern, scored):
            if iteration == 0:  # the weights are still the old ones
                old[row, slot] = new.detach()
            loss, tally = self._token_losses(new, old[row, slot], ref[row, slot], A[row])
            yield (weight[row, slot] * loss).sum(), tally
        if iteration == 0:
            self.processes.all_reduce_sum([old])

    def report(self, step: int) -> Mapping[str, Any]:
        """Return the round's rewards, and another of its completions at each step."""
        number, iteration = divmod(step, self.mu)
        R = self.round.reward
        x = self.round.rows.x
        groups = R.view(-1, self.G)
        up_to_stop = grpo.completion_mask(x, self.model.spec.tokens.stops, ())
        shown = iteration * (self.G + 1) % len(R)
        words = x[shown][self._completion_mask()[shown]].tolist()
        return {
            "reward": float(R.mean()),
            **{f"reward_{name}": float(values.mean()) for name, values in self.round.rewards.items()},
            "equal_groups": float((groups == groups[:, :1]).all(dim=1).float().mean()),
            "length": float((up_to_stop & ~torch.isin(x, self.sampler.stops)).sum() / len(x)),
            "forward_passes": self.forward_passes,
            "sample": {
                "question": self.task.items("train")[self.rounds.rows(number)[shown // self.G]].question,
                "completion": self.sampler.encoder.decode(words),
                "reward": float(R[shown]),
            },
        }

    @torch.no_grad()
    def validate(self) -> Mapping[str, Any]:
        """Grade greedy answers to the evaluation prompts, as `eval-tasks` gives them by default."""
        if not self.settings.validation_rows:
            return {}
        task = self.task
        items = task.items("validation")[: self.settings.validation_rows]
        greedy = replace(self.sampler.settings, temperature=0.0, cache="none")
        sampler = Sampler(self.model, greedy, self.sampler.padding)
        prompts = [encode(task, sampler.encoder, item, training=False) for item in items]
        answers = decode(sampler, prompts, self.processes)
        grades = [task.checked_grade(item, answer.text) for item, answer in zip(items, answers, strict=True)]
        return {f"val_{name}": value for name, value in task.summarize(grades).items()}

    def state(self) -> Mapping[str, Tensor]:
        """Return the tensors that a checkpoint needs to resume in the middle of the round."""
        rewards = {_REWARD + name: values for name, values in self.round.rewards.items()}
        state = vars(self.round.rows) | rewards | {"old": self.round.old, "ref": self.round.ref}
        return state | {"forward_passes": torch.tensor(self.forward_passes)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        device = self.model.device
        rows = Trajectories(*(state[field.name] for field in fields(Trajectories)))
        rewards = {key.removeprefix(_REWARD): state[key] for key in sorted(state) if key.startswith(_REWARD)}
        self.round = Round(rows.to(device), rewards, state["old"].to(device), state["ref"].to(device))
        self.forward_passes = int(state["forward_passes"])

    def _choose_estimator(self) -> Estimator:
        settings = self.settings
        kind = self.method.any_order if settings.rollouts.any_order else self.method.standard
        assert kind
        temperature = settings.grpo.score_temperature or settings.rollouts.temperature
        if not issubclass(kind, StepMerge):
            return kind(temperature, banned=self.sampler.banned)
        segments = settings.grpo.segments if self.method.is_segmented else 1
        return kind(temperature, self.sampler.schedule.steps, segments, banned=self.sampler.banned)

    def _draw(self, number: int) -> Round:
        """Decode and reward the G completions of each item of round `number`."""
        indices = self.rounds.rows(number)
        items = [self.task.items("train")[index] for index in indices]
        encoded = [encode(self.task, self.sampler.encoder, item, training=True) for item in items]
        prompts = [prompt for prompt in encoded for _ in range(self.G)]
        keys = keyed_bits(Stream.ROLLOUT, number, torch.tensor(indices)[:, None], torch.arange(self.G))
        # A group stays in one process, where an any-order model runs its prompt once.
        answers = decode(self.sampler, prompts, self.processes, keys.flatten().tolist())
        self.forward_passes += sum(answer.forward_passes for answer in answers)
        # In one process, so that a reward that fails or is random cannot set the processes apart.
        parts = self.processes.on_first(
            lambda: [self.task.rewards(items[i // self.G], answer.text) for i, answer in enumerate(answers)]
        )
        rewards = {
            name: torch.tensor([part.get(name, 0) for part in parts], dtype=torch.float64)
            for name in sorted({name for part in parts for name in part})
        }
        canvases = [answer.canvas for answer in answers]
        rows = Trajectories.of(prompts, canvases, [answer.reveal_step for answer in answers])
        old = torch.zeros(self.patterns, *rows.x.shape, device=self.model.device)
        return Round(rows.to(self.model.device), rewards, old, ref=old.clone())

    @torch.no_grad()
    def _score_in_advance(self, number: int, c: Tensor, with_advantage: Tensor) -> None:
        """Fill in `ref`, and `old` for each pattern but the first, which the first update supplies."""
        for pattern in range(1, self.patterns):
            for where, values in self._log_probs(number, pattern, with_advantage):
                self.round.old[pattern][where] = values
        if self.settings.grpo.kl_weight:
            with self.adapter.disable_adapter():
                for pattern in range(self.patterns):
                    for where, values in self._log_probs(number, pattern, c):
                        self.round.ref[pattern][where] = values
        self.processes.all_reduce_sum([self.round.old, self.round.ref])

    def _log_probs(
        self, number: int, pattern: int, scored: Tensor
    ) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor]]:
        """Yield this process's micro-batches of the estimator's passes."""
        rows = self.round.rows
        training = self.settings.training
        if rate := self.settings.grpo.prompt_mask_rate:
            row, column = (torch.arange(size, device=scored.device) for size in rows.prompt.shape)
            u = uniform(training.seed, Stream.PROMPT_MASK, number, pattern, row[:, None], column)
            rows = replace(rows, prompt=rows.prompt.masked_fill(u < rate, self.model.spec.tokens.mask))
        passes = self.estimator.passes(rows, scored)
        self.forward_passes += len(passes)
        for micro_batch in self.processes.micro_batches(passes, training.batch_size):
            yield self.estimator.log_probs(self.model, rows, scored, micro_batch)

    def _token_losses(self, new: Tensor, old: Tensor, ref: Tensor, A: Tensor) -> tuple[Tensor, Tally]:
        """Where `old` or `ref` cannot matter it was never computed, and `new` stands in."""
        beta = self.settings.grpo.kl_weight
        matters = A != 0
        old = torch.where(matters, old, new.detach())
        ref = ref if beta else new.detach()
        terms = grpo.token_loss(new, old, ref, A, self.settings.grpo.clip_range, beta)
        return terms.loss, {
            "kl": (terms.kl.detach().sum(), len(new) if beta else 0),
            "clip_share": (terms.clipped.sum(), matters.sum()),
            "ratio": ((terms.ratio.detach() * matters).sum(), matters.sum()),
        }

    def _advantages(self) -> Tensor:
        scale = bool(self.settings.grpo.scale_advantages)
        A = grpo.advantages(self.round.reward.view(-1, self.G), scale=scale)
        return A.flatten().to(self.model.device)

    def _completion_mask(self) -> Tensor:
        return grpo.completion_mask(self.round.rows.x, self.model.spec.tokens.stops, self.sampler.pads)
