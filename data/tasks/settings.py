"""These flags choose a task. Importing this file does not import torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rainbow_padding.errors import require
from rainbow_padding.extensions import python_file

BUILT_IN = {
    "gsm8k": "gsm8k:GSM8K",
    "math500": "math500:Math500",
    "countdown": "countdown:Countdown",
    "sudoku": "sudoku:Sudoku",
    "running_sum": "running_sum:RunningSum",
    "maze": "maze:Maze",
}
"""This maps a task's name to its `module:class` in this package."""
INSTRUCTION_FLAGS = ("instruction", "eval_instruction")
PLACEHOLDER = re.compile(r"\{(question|numbers|target|puzzle)\}")
_PARTS_OF_QUESTION = {"countdown": {"numbers", "target"}, "sudoku": {"puzzle"}}
_LIKE_A_PLACEHOLDER = re.compile(r"(?<![\w}^])\{(\w{3,})\}")  # and not the argument of a LaTeX command


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Choose what to solve."""

    task: str = "running_sum"
    """Choose gsm8k, math500, countdown, sudoku, running_sum or maze (the embedded models'), or FILE.py[:Class]."""
    data_dir: Path | None = None
    """Read gsm8k/, math/, math500/, countdown/ and sudoku/ from here. Default: the hub, or generated puzzles."""
    train_data: str | None = None
    """Take the training and validation items from this file, folder or hub id, in place of the task's."""
    extra_rewards: tuple[str, ...] = ()
    """Add reward components: FILE.py:function of (item, text), or `correct` for 1 per solved item."""
    bare_prompt: bool = False
    """Show the question alone, with no instructions or prefill: for small models. The grader is the same."""
    instruction: str | None = None
    """Word the prompt as this text file does. The question follows it, or stands for {question} in it.
    A run records the text."""
    eval_instruction: str | None = None
    """Use this wording for validation and `eval-tasks` alone. Default: --instruction."""
    split_by_grid: bool = False
    """Let no solution grid of Sudoku occur in two splits."""

    def __post_init__(self) -> None:
        require(
            is_trainable(self.task),
            f"There is no task {self.task!r} to train on. Choose from {', '.join(BUILT_IN)}, or write a FILE.py "
            "(docs/tasks.md). lm-eval's tasks have no reward: they are for `eval`, `eval-tasks` and `sweep`.",
        )
        rewards = self.extra_rewards
        require(not isinstance(rewards, str), f"extra_rewards must be a tuple: ({rewards!r},).")
        require(
            self.task == "sudoku" or self.task not in BUILT_IN or not self.split_by_grid,
            f"--split_by_grid is for --task sudoku, not {self.task}.",
        )
        for flag in INSTRUCTION_FLAGS:
            if given := getattr(self, flag):
                require(not self.bare_prompt, f"Give either --{flag} or --bare_prompt.")
                # The text takes the path's place, so that whatever records or compares settings has the text.
                object.__setattr__(self, flag, _read_instruction(str(given), flag, self.task))

    def wording(self, *, training: bool) -> str | None:
        """Return the user's wording of the prompt, if there is any."""
        return self.instruction if training else self.eval_instruction or self.instruction

    def unused(self) -> dict[str, str]:
        is_generated = self.task in ("running_sum", "maze")
        return {"data_dir": f"on {self.task}, which is generated"} if is_generated else {}


def _read_instruction(given: str, flag: str, task: str) -> str:
    """Return the text, with a place for the question. A value that has such a place is a text, and not a path."""
    text = given
    if not PLACEHOLDER.search(given):
        from rainbow_padding.data.readers.files import read_lines  # --help does without the readers

        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path raises on an unknown ~name)
        require(
            os.path.exists(path) and not path.is_dir(),  # noqa: PTH110 (Path raises on a long text)
            f"--{flag} {given!r:.80} is not a file. Give a text file, or a text that holds {{question}}.",
        )
        text = "".join(read_lines(path)).removesuffix("\n")
        require(text.strip(), f"--{flag} {given} is empty. For the question alone, use --bare_prompt.")
    placeholders = {*PLACEHOLDER.findall(text), *_LIKE_A_PLACEHOLDER.findall(text)}
    if not placeholders:
        return text.rstrip() + "\n\n{question}"
    parts = _PARTS_OF_QUESTION.get(task, set())
    fitting = " and ".join(f"{{{name}}}" for name in sorted(parts))
    require(
        placeholders == parts or ("question" in placeholders and placeholders <= {"question", *parts}),
        f"--{flag} holds {', '.join(f'{{{name}}}' for name in sorted(placeholders))}, but --task {task} fills in "
        f"{{question}}{fitting and f', or {fitting}'}. To keep a word in braces, put a space inside them.",
    )
    return text


def is_trainable(name: str) -> bool:
    """Say whether `name` names a `Task` with training items and a reward. eval/task_names.py has the other names."""
    return name in BUILT_IN or python_file(name) is not None
