"""From flags to a task: a built-in one, or a class from the user's own Python file."""

import importlib.util
import inspect
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, python_file
from rainbow_padding.data.tasks.task import Reward, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import digest


def load_task(settings: TaskSettings) -> Task:
    """No data is read until `items` is called."""
    if own := python_file(settings.task):
        kind = _own_task(*own)
    else:
        kind = pkgutil.resolve_name(f"rainbow_padding.data.tasks.{BUILT_IN[settings.task]}")
    task = kind(settings)
    if own and not vars(kind).get("name"):
        task.name = own[0].stem
    for reference in settings.extra_rewards:
        name, reward = _reward(reference, task)
        require(name not in task.extra_rewards, f"--extra_rewards has two rewards named {name}. Rename one.")
        task.extra_rewards[name] = reward
    return task


def _own_task(path: Path, name: str) -> type[Task]:
    module = _import(path)
    found = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Task) and value.__module__ == module.__name__
    }
    require(found, f"{path} defines no subclass of rainbow_padding.data.tasks.task.Task.")
    require(
        name in found if name else len(found) == 1,
        f"{path} defines {', '.join(found)}. Choose one: --task {path}:{next(iter(found))}.",
    )
    kind = found[name or next(iter(found))]
    missing = " and ".join(sorted(kind.__abstractmethods__))
    require(not missing, f"{kind.__name__} in {path} must define {missing}.")
    return kind


def _reward(reference: str, task: Task) -> tuple[str, Reward]:
    if reference == "correct":
        return reference, lambda item, text: float(task.checked_grade(item, text)["correct"])
    own = python_file(reference)
    if own is None or not own[1]:
        raise UserError(f"--extra_rewards takes FILE.py:function or `correct`, not {reference!r}.")
    path, name = own
    function = getattr(_import(path), name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {name}.")
    try:
        inspect.signature(function).bind("item", "text")
    except TypeError:
        raise UserError(f"{name} in {path} must take two arguments: (item, text).") from None
    return name, function


def _import(path: Path) -> ModuleType:
    """Run the file. As with a script, it may import the modules beside it."""
    require(path.is_file(), f"{path} does not exist.")
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"user_{digest(str(path), 12)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # users' code may raise anything
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"{path}{where} failed to load: {type(error).__name__}: {error}") from error
    return module
