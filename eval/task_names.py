"""What the name of a task means to the commands that decode and grade. Importing this file does not import torch.

| Name | `sweep`, `study`, `repair` | `eval-tasks`, `score`, `rl` and a study of it |
| gsm8k, math500 | the paper's benchmark, by lm-eval | our `Task`, with d2's prompt |
| countdown, sudoku, running_sum, maze, FILE.py | that `Task` | the same |
| humaneval | the paper's benchmark | the same, but not in `rl` |
| any other | the lm-eval task | the same, but not in `rl` |
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import require_typed

PAPER_BENCHMARKS = {"gsm8k": "gsm8k", "math500": "minerva_math500", "humaneval": "humaneval_instruct"}
"""lm-eval has these names for the paper's generative benchmarks."""
STOCK = Path(str(getattr(find_spec("lm_eval"), "origin", ""))).parent / "tasks"
_NAME_IN_YAML = re.compile(rb"""^["']?(task|group)["']?:[ \t]*["']?([^\s"'#]+)""", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class HarnessTaskSettings:
    """These flags are for a task of lm-eval's."""

    include_path: Path | None = None
    """Look in this folder for lm-eval tasks of your own, as YAML."""
    confirm_run_unsafe_code: bool = False
    """Let a task such as humaneval run the code that the model writes."""

    def check_names(self, names: Sequence[str]) -> None:
        """Refuse a name that is no task. This is quick, since it neither imports lm-eval nor runs a file."""
        others = [name for name in names if not is_trainable(name) and name not in PAPER_BENCHMARKS]
        if include := self.include_path:
            require_typed("--include_path")  # a YAML file can name Python functions
            require(include.is_dir(), f"--include_path {include} is not a folder.")
            require(others, "--include_path needs --task with one of its tasks, whose name is not built in.")
        for name in others:
            if not find_yaml(name, include):
                near = difflib.get_close_matches(name, {*BUILT_IN, *_stock_tasks(), *_tasks_in(include)})
                raise UserError(
                    f"There is no task {name!r}. Close: {', '.join(near) or 'none'}. Choose from "
                    f"{', '.join(BUILT_IN)}, humaneval and lm-eval's generative tasks, or write your own FILE.py "
                    f"(docs/tasks.md). For a group, a tag or a pattern of lm-eval's, use `eval --tasks {name}`."
                )


def open_task(
    name: str,
    data_dir: Path | None,
    harness: HarnessTaskSettings,
    *,
    prefer_lm_eval: bool = False,
    **prompting: Any,
) -> Task:
    """Return our task of this name, or lm-eval's, which `prefer_lm_eval` prefers. `prompting` goes to `HarnessTask`."""
    if is_trainable(name) and not prefer_lm_eval:
        return load_task(TaskSettings(task=name, data_dir=data_dir))
    from rainbow_padding.eval.harness.as_task import HarnessTask  # lm-eval takes seconds to import

    return HarnessTask(name, data_dir, harness, **prompting)


def find_yaml(name: str, include_path: Path | None) -> Path | None:
    """Return the file of a single task. As in lm-eval, one under `include_path` wins over a stock one."""
    return _tasks_in(include_path).get(name) or _stock_tasks().get(name)


@cache
def _stock_tasks() -> dict[str, Path]:
    return _tasks_in(STOCK)


def _tasks_in(folder: Path | None) -> dict[str, Path]:
    """Map each task's name to its file. Parsing lm-eval's 14,000 files would be far slower than this search."""
    tasks: dict[str, Path] = {}
    for path in sorted(folder.rglob("*.yaml"), key=str) if folder else ():
        declared = dict(_NAME_IN_YAML.findall(path.read_bytes()))
        if declared.keys() == {b"task"}:
            tasks.setdefault(declared[b"task"].decode(errors="replace"), path)
    return tasks
