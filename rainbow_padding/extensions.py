"""FILE.py:NAME in place of a built-in name: a scheme, noise, loss weights, an order, an estimator, a task or a reward.

Runs, grids and configs may have come from anywhere. So on the command line a file runs only if the user typed its path.
Importing this file does not import torch.
"""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from rainbow_padding.errors import UserError, require
from rainbow_padding.files import checksum, digest

Entry = TypeVar("Entry")

CODE_FLAGS = ("scheme", "noise", "loss_weights", "alg", "method", "task", "extra_rewards")
_typed: ContextVar[set[Path | str] | None] = ContextVar("typed", default=None)


@contextmanager
def trusting_only(arguments: Sequence[str]) -> Iterator[None]:
    """Within this, a Python file runs only if `arguments` name it. A program that calls us names its own."""
    pieces = [
        piece for word in arguments for piece in (word, word.partition("=")[2], *re.split("[=,]", word))
    ]
    files = {own[0].resolve() for piece in pieces if (own := python_file(piece))}
    flags = {"--" + piece[2:].replace("-", "_") for piece in pieces if piece.startswith("--")}
    token = _typed.set({*files, *flags})
    try:
        yield
    finally:
        _typed.reset(token)


def require_typed(flag: str) -> None:
    """For a flag that names a whole folder of code."""
    typed = _typed.get()
    require(typed is None or flag in typed, f"{flag} can run code, so it counts only if you type it.")


def python_file(reference: str) -> tuple[Path, str] | None:
    """The two parts of FILE.py or FILE.py:NAME; None for anything else."""
    path, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    return (Path(path).expanduser(), name) if path.endswith(".py") else None


def identity(reference: str) -> str:
    """A name without its file's folder, which may have moved since training."""
    own = python_file(reference)
    return f"{own[0].name}:{own[1]}" if own else reference


def short_name(reference: str) -> str:
    """For a folder's name."""
    own = python_file(reference)
    return (own[1] or own[0].stem) if own else reference


def with_absolute_paths(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `flags` that name a file, as a run records them."""

    def absolute(reference: str) -> str:
        own = python_file(reference)
        return f"{own[0].resolve()}:{own[1]}".removesuffix(":") if own else reference

    return {
        flag: [*map(absolute, references)] if isinstance(flags[flag], list) else absolute(references[0])
        for flag, references in naming_code(flags).items()
    }


def naming_code(flags: Mapping[str, Any]) -> dict[str, list[str]]:
    """The flags of which a value is a Python file, each with all its values."""
    values = {flag: flags[flag] for flag in CODE_FLAGS if flags.get(flag)}
    lists = {flag: [value] if isinstance(value, str) else list(value) for flag, value in values.items()}
    return {flag: some for flag, some in lists.items() if any(map(python_file, some))}


def code_digests(flags: Mapping[str, Any]) -> dict[str, str]:
    """FILE.py:NAME -> the SHA-256 of the file, for all that `flags` name and that is here."""
    named = [(one, python_file(one)) for references in naming_code(flags).values() for one in references]
    return {identity(one): checksum(own[0]) for one, own in named if own and own[0].is_file()}


def check_name(table: Mapping[str, object] | Sequence[str], name: str, flag: str) -> None:
    """It runs nothing."""
    own = python_file(name)
    require(
        name in table or (own and own[1]), f"{flag} {name} is not one of {', '.join(table)}, or FILE.py:NAME."
    )


def look_up(table: Mapping[str, Entry], name: str, flag: str, kind: type | None = None) -> Entry:
    """A built-in entry, or what a user's file defines: an instance of `kind`, or else a function."""
    check_name(table, name, flag)
    if not (own := python_file(name)):
        return table[name]
    entry: Any = getattr(import_file(own[0], flag), own[1], None)
    is_right = isinstance(entry, kind) if kind else callable(entry)
    require(is_right, f"{flag}: {own[0]} has no {kind.__name__ if kind else 'function'} named {own[1]}.")
    found: Entry = entry if kind else _explaining(entry, f"{flag} {name}")  # type: ignore[assignment]
    return found


def import_file(path: Path, flag: str) -> ModuleType:
    """Run the file, once for each version of it. As with a script, it may import the modules beside it."""
    typed = _typed.get()
    require(
        typed is None or path.resolve() in typed,
        f"{path} is named by a run or a file, and is run only if you type it. "
        f"If you trust it, give it with {flag}; or, to `study`, as --allow_code {path}.",
    )
    require(path.is_file(), f"{path} does not exist.")
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"user_{digest([str(path), checksum(path)], 12)}", path)
    assert spec and spec.loader
    if spec.name in sys.modules:
        return sys.modules[spec.name]
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # users' code may raise anything
        del sys.modules[spec.name]
        lines = [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"{path}{where} failed to load: {type(error).__name__}: {error}") from error
    return module


def _explaining(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, NameError) as error:
            raise UserError(f"{name} raised {error!r}.") from error

    return call
