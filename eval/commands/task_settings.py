"""Flags of `score` and `eval-tasks`. Importing this file does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.data.tasks.settings import is_trainable
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.eval.task_names import HarnessTaskSettings
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(HarnessTaskSettings):
    """Grade saved generations. No model is loaded."""

    input: Path
    """Read a generation file of d2 or `eval-tasks`, a folder of them, or rows with question, generations and
    ground_truth."""
    task: str | None = None
    """Grade as gsm8k, math500, countdown, sudoku, running_sum, humaneval, your own FILE.py, or a generative task of
    lm-eval's. Default: from each file."""
    output: Path | None = None
    """Write a JSON line per item here, in the order of the input, with `correct` and the parsed answer."""
    data_dir: Path | None = None
    """Look up the items that have no ground truth in these local test sets. Default: on the hub."""
    generation_column: str | None = None
    """This column has the model's text. Default: generations, or the only one with a name such as response."""
    ground_truth_column: str | None = None
    """This column has the right answer. Default: gold, ground_truth, answer or solution, in that order."""

    def __post_init__(self) -> None:
        self.check_names([] if self.task is None else [self.task])
        require(not (self.output and self.output.is_dir()), "--output is a folder. Name a file.")


@dataclass(frozen=True, kw_only=True)
class TaskSamplerSettings(SamplerSettings):
    """These flags say how to decode. The defaults are d2's, or those of an RL run."""

    gen_length: int | None = None  # type: ignore[assignment]
    """The canvas has this many slots. Default: 256 for gsm8k, 512 for math500, 128 for countdown and sudoku."""
    steps: int | None = None
    """Fill the whole canvas in this many steps. Default: one for two slots."""
    block_length: int | None = None
    """Fill the canvas from left to right in blocks of this size. Default: 32."""
    seed: int = 42
    """With an item's place in its split, this fixes every random choice."""


@dataclass(frozen=True, kw_only=True)
class EvalTasksSettings(HarnessTaskSettings):
    """Evaluate a model on the reasoning tasks, or choose among checkpoints on validation data and test the best."""

    task: tuple[str, ...] = ()
    """Score any of gsm8k, math500, countdown, sudoku, running_sum, humaneval, FILE.py and lm-eval's generative tasks.
    Default: an RL run's own task; else the first four, or running_sum for the embedded model."""
    checkpoints: Path | None = None
    """Choose from the checkpoints of this run, or from any folder of adapters or models."""
    split: Literal["test", "validation"] = "test"
    """With validation, the test set is not scored."""
    limit: int | None = None
    """Use only this many items of each split."""
    output_dir: Path = Path("task_results")
    """It receives the generations and results. Answers that it already holds are reused."""
    data_dir: Path | None = None
    """Read local files: gsm8k/, math/, math500/, countdown/ and sudoku/. Default: an RL run's own, else the hub."""
    train_data: str | None = None
    """The held-out part of this training data is the validation split. Default: an RL run's, else the task's."""
    bare_prompt: bool | None = None
    """Show the question alone, with no instructions. Default: as in an RL run, else off."""
    instruction: str | None = None
    """This text file has your own wording of the prompt. The question follows it, or stands for {question} in it.
    Default: an RL run's own; --instruction="" gives the task's."""
    split_by_grid: bool | None = None
    """Sudoku: validate on grids that training never saw. Default: as in an RL run, else off."""
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    sampler: TaskSamplerSettings = field(default_factory=TaskSamplerSettings)

    def __post_init__(self) -> None:
        names = (name for word in self.task for name in word.split(",") if name)
        object.__setattr__(self, "task", tuple(dict.fromkeys(names)))
        self.check_names(self.task)
        for name in self.task:
            require(
                is_trainable(name) or not (self.instruction or self.bare_prompt or self.train_data),
                f"{name} has lm-eval's prompt and data, and takes no --instruction, --bare_prompt or --train_data.",
            )
        require_at_least(1, limit=self.limit)
        require(not (self.checkpoints and self.model.lora_path), "Give either --checkpoints or --lora_path.")
        require(not (self.instruction and self.bare_prompt), "Give either --instruction or --bare_prompt.")

    def unused(self) -> dict[str, str]:
        if self.checkpoints or self.split == "validation":
            return {}
        return dict.fromkeys(("train_data", "split_by_grid"), "without --checkpoints or --split validation")
