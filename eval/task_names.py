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

PAPER_BENCHMARKS = ("gsm8k", "math500", "humaneval")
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
        if self.include_path:
            require_typed("--include_path")  # a YAML file can name Python functions
            require(
                self.include_path.expanduser().is_dir(),
                f"--include_path {self.include_path} is not a folder.",
            )
            require(
                others,
                "--include_path needs --task with one of its tasks, under a name that is not built in.",
            )
        for name in others:
            self.find_yaml(name)

    def find_yaml(self, name: str) -> Path:
        """Return a task's file. As in lm-eval, a task under --include_path wins over a stock one."""
        user_tasks = _names_in(self.include_path.expanduser()) if self.include_path else {}
        known = user_tasks if name in user_tasks else _stock_names() | user_tasks
        if name not in known:
            near = difflib.get_close_matches(name, {*BUILT_IN, *known})
            raise UserError(
                f"There is no task {name!r}. Close: {', '.join(near) or 'none'}. Choose from {', '.join(BUILT_IN)}, "
                "humaneval and lm-eval's generative tasks, or write your own FILE.py (docs/tasks.md). "
                "`eval` also takes lm-eval's tags and patterns."
            )
        kind, path = known[name]
        require(
            kind == "task", f"{name} is a group of tasks. Name one of them, or use `eval --tasks {name}`."
        )
        return path


def open_task(
    name: str,
    data_dir: Path | None,
    harness: HarnessTaskSettings,
    *,
    as_benchmark: bool = False,
    **prompting: Any,
) -> Task:
    """Return our task of this name, or lm-eval's, which `as_benchmark` prefers. `prompting` goes to `HarnessTask`."""
    if is_trainable(name) and not as_benchmark:
        return load_task(TaskSettings(task=name, data_dir=data_dir))
    from rainbow_padding.eval.harness.as_task import HarnessTask  # lm-eval takes seconds to import

    return HarnessTask(name, data_dir, harness, **prompting)


@cache
def _stock_names() -> dict[str, tuple[str, Path]]:
    package = find_spec("lm_eval")
    assert package and package.origin
    return _names_in(Path(package.origin).with_name("tasks"))


def _names_in(folder: Path) -> dict[str, tuple[str, Path]]:
    """Map each name to `task` or `group`, and its file. Parsing lm-eval's 14,000 files would be far slower."""
    names: dict[str, tuple[str, Path]] = {}
    for path in sorted(folder.rglob("*.yaml"), key=str):
        declared = dict(_NAME_IN_YAML.findall(path.read_bytes()))
        if kind := next((kind for kind in (b"group", b"task") if kind in declared), None):
            names.setdefault(declared[kind].decode(errors="replace"), (kind.decode(), path))
    return names
