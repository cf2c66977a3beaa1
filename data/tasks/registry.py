"""From flags to a task: a built-in one, or the user's class or instance."""

import copy
import inspect
import pkgutil
from pathlib import Path

from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Reward, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import OBJECTS, import_file, python_file
from rainbow_padding.flags import non_default_flags, override


def load_task(settings: TaskSettings) -> Task:
    """Make the task that `settings` name. No data is read until its `items` is called."""
    task: Task
    if parts := python_file(settings.task):
        task = _users_task(*parts, settings)
    else:
        task = pkgutil.resolve_name(f"rainbow_padding.data.tasks.{BUILT_IN[settings.task]}")(settings)
    for reference in settings.extra_rewards:
        name, reward = _reward(reference, task)
        require(name not in task.extra_rewards, f"--extra_rewards has two rewards named {name}. Rename one.")
        task.extra_rewards[name] = reward
    return task


def _users_task(path: Path, name: str, settings: TaskSettings) -> Task:
    module = import_file(path, "--task")
    is_object = path.name in OBJECTS
    entry = getattr(module, name, None)
    if isinstance(entry, Task):
        task = copy.copy(entry)  # a task caches its items, which would change the user's object
        task.settings = override(getattr(entry, "settings", settings), non_default_flags(settings))
        task.extra_rewards = dict(getattr(entry, "extra_rewards", {}))
    else:
        classes = {
            key: value
            for key, value in vars(module).items()
            if inspect.isclass(value) and issubclass(value, Task)
            if is_object or value.__module__ == module.__name__
        }
        require(classes, f"{path} defines no subclass of rainbow_padding.data.tasks.task.Task.")
        first = next(iter(classes))
        is_chosen = name in classes if name else len(classes) == 1
        require(is_chosen, f"{path} defines {', '.join(classes)}. Choose one: --task {path}:{first}.")
        kind = classes[name or first]
        missing = " and ".join(sorted(kind.__abstractmethods__))
        require(not missing, f"{kind.__name__} in {path} must define {missing}.")
        task = kind(settings)
    if not (vars(task).get("name") or vars(type(task)).get("name")):
        task.name = name if is_object else path.stem
    return task


def _reward(reference: str, task: Task) -> tuple[str, Reward]:
    if reference == "correct":
        return reference, lambda item, text: float(task.checked_grade(item, text)["correct"])
    parts = python_file(reference)
    if parts is None or not parts[1]:
        raise UserError(f"--extra_rewards takes FILE.py:function or `correct`, not {reference!r}.")
    path, name = parts
    function = getattr(import_file(path, "--extra_rewards"), name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {name}.")
    try:
        inspect.signature(function).bind("item", "text")
    except TypeError:
        raise UserError(f"{name} in {path} must take two arguments: (item, text).") from None
    return name, function
