"""Flags of `repair`. Importing this file does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rainbow_padding.budget import PlanSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.eval.task_names import HarnessTaskSettings
from rainbow_padding.models.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class RepairSettings(PlanSettings, HarnessTaskSettings):
    """Repair a tuned model that stops early on a long canvas, and compare it before and after.

    The same command goes on after an interruption.
    """

    model: ModelSettings = field(default_factory=ModelSettings)
    input: Path | None = None
    """Prompts alone, as `generate` reads them. The model is tuned on its own answers to them."""
    data: tuple[str, ...] = ()
    """Instead of --input: chats to tune on, as in `sft`."""
    task: str | None = None
    """Judge harm by accuracy on this task, as `sweep` asks it. Default: by agreement on held-out prompts."""
    data_dir: Path | None = None
    """A folder with the task's files, to use instead of the hub."""
    split: Literal["test", "validation"] = "test"
    """The split of --task. Try out settings on validation prompts, and keep the test prompts for the result."""
    limit: int = 100
    """Prompts to judge on. Without --task they are held out, and are at most a fifth of all."""
    gen_lengths: tuple[int, ...] = ()
    """At least two canvases to judge on. Default: three, from one that just holds the model's good answers."""
    seed: int = 42
    """The seed of the training."""
    sft_flags: tuple[str, ...] = ()
    """NAME=VALUE to replace a part of the recipe, such as max_steps=100."""
    output_dir: Path = Path("results/repair")
    """Receives run/, repair.json and report.html."""

    def __post_init__(self) -> None:
        require(bool(self.input) != bool(self.data), "Give either --input (prompts) or --data (chats).")
        require_at_least(2, limit=self.limit, gen_lengths=min(self.gen_lengths, default=2))
        require(len(set(self.gen_lengths)) != 1, "--gen_lengths needs two or more lengths to show overflow.")
        require(self.task or not self.data_dir, "--data_dir needs --task.")
        self.check_names([self.task] if self.task else [])
