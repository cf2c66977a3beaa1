"""From flags to a task: a built-in one, or a class from the user's own Python file."""

import inspect
import pkgutil
from pathlib import Path

from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Reward, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import import_file, python_file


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
    module = import_file(path, "--task")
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
    function = getattr(import_file(path, "--extra_rewards"), name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {name}.")
    try:
        inspect.signature(function).bind("item", "text")
    except TypeError:
        raise UserError(f"{name} in {path} must take two arguments: (item, text).") from None
    return name, function
