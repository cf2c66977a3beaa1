"""A round: one set of rollouts with their rewards, which feeds several optimiser steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks.task import Item, Task
from rainbow_padding.method.randomness import Stream, keyed_bits
from rainbow_padding.method.trajectories import Trajectories

_REWARD = "reward/"


@dataclass(frozen=True)
class Round:
    """Every process holds all of it, so a run resumes inside a round on any number of processes."""

    rows: Trajectories
    """The G completions of a prompt are consecutive."""
    rewards: dict[str, Tensor]
    """[B] for each component."""
    old: Tensor
    """[B, L] log-probabilities under the weights that drew the rollouts, for each way of masking the prompts."""
    ref: Tensor
    """The same under the starting policy."""

    @property
    def reward(self) -> Tensor:
        return sum(self.rewards.values(), torch.zeros_like(self.rows.prompt_length, dtype=torch.float64))

    def state(self) -> dict[str, Tensor]:
        rewards = {_REWARD + name: values for name, values in self.rewards.items()}
        return vars(self.rows) | rewards | {"old": self.old, "ref": self.ref}

    @classmethod
    def load(cls, state: Mapping[str, Tensor]) -> "Round":
        rows = Trajectories(*(state[field.name] for field in fields(Trajectories)))
        rewards = {key.removeprefix(_REWARD): state[key] for key in sorted(state) if key.startswith(_REWARD)}
        return cls(rows, rewards, state["old"], state["ref"])


def encode(task: Task, encoder: ChatEncoder, item: Item, *, training: bool) -> list[int]:
    return encoder.prompt(task.messages(item, training=training), task.prefill(training=training))


def rollout_keys(number: int, indices: Sequence[int], G: int) -> list[int]:
    """With the sampler's seed, fixes the draws of each member of each item's group in round `number`."""
    return (
        keyed_bits(Stream.ROLLOUT, number, torch.tensor(indices)[:, None], torch.arange(G)).flatten().tolist()
    )


def reward_components(task: Task, items: Sequence[Item], texts: Sequence[str]) -> dict[str, Tensor]:
    """[B] for each component, by name. One that a completion lacks counts 0."""
    parts = [task.rewards(item, text) for item, text in zip(items, texts, strict=True)]
    names = sorted({name for part in parts for name in part})
    return {name: torch.tensor([part.get(name, 0) for part in parts], dtype=torch.float64) for name in names}
