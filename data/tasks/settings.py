"""Flags that choose a task. Importing this file does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from rainbow_padding.errors import require

BUILT_IN = {
    "gsm8k": "gsm8k:GSM8K",
    "math500": "math500:Math500",
    "countdown": "countdown:Countdown",
    "sudoku": "sudoku:Sudoku",
    "running_sum": "running_sum:RunningSum",
}
"""Name -> `module:class` in this package."""


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """What to solve."""

    task: str = "running_sum"
    """gsm8k, math500, countdown, sudoku, running_sum (the embedded model's), or your own FILE.py[:Class]."""
    data_dir: Path | None = None
    """Local files: gsm8k/, math/, math500/, countdown/ and sudoku/. Default: the hub, or generated puzzles."""
    train_data: str | None = None
    """A file, folder or hub id to take the training and validation items from, in place of the task's own."""
    extra_rewards: tuple[str, ...] = ()
    """More reward components: FILE.py:function of (item, text), or `correct` for 1 per solved item."""
    bare_prompt: bool = False
    """Show the question alone, with no instructions or prefill: for small models. The grader is the same."""
    split_by_grid: bool = False
    """Sudoku: let no solution grid occur in two splits."""

    def __post_init__(self) -> None:
        check_task_name(self.task)
        require(
            not isinstance(self.extra_rewards, str),
            f"extra_rewards must be a tuple: ({self.extra_rewards!r},).",
        )
        require(
            self.task == "sudoku" or self.task not in BUILT_IN or not self.split_by_grid,
            f"--split_by_grid is for --task sudoku, not {self.task}.",
        )

    def unused(self) -> dict[str, str]:
        return {"data_dir": "on running_sum, which is generated"} if self.task == "running_sum" else {}


def check_task_name(name: str) -> None:
    require(
        name in BUILT_IN or python_file(name),
        f"There is no task {name!r}. Choose from {', '.join(BUILT_IN)}, or give your own FILE.py.",
    )


def python_file(reference: str) -> tuple[Path, str] | None:
    """The two parts of FILE.py or FILE.py:name; None for anything else."""
    path, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    return (Path(path).expanduser(), name) if path.endswith(".py") else None


def identity(reference: str) -> str:
    """A task or reward without its file's folder, which may have moved since training."""
    own = python_file(reference)
    return f"{own[0].name}:{own[1]}" if own else reference
