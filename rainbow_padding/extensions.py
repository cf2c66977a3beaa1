"""Users' code in place of a built-in scheme, noise, loss weighting, order, estimator, task or reward.

Settings name it by a reference: FILE.py:NAME, or <python-DIGEST>:NAME for an object that a program passed.
Runs, grids and configs may have come from anywhere, so a file runs only if the user typed its path.
Importing this file does not import torch.
"""

import ast
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from rainbow_padding.errors import UserError, require
from rainbow_padding.files import checksum, digest

Entry = TypeVar("Entry")

CODE_FLAGS = ("scheme", "noise", "loss_weights", "alg", "algs", "method", "task", "extra_rewards")
_OBJECT = re.compile(r"<python(?:-(\w+))?>")
OBJECTS: dict[str, ModuleType] = {}
"""Each object that a program passed is kept here in a module, under the first part of its reference."""
_TYPED: ContextVar[set[Path | str] | None] = ContextVar("typed", default=None)
_CHECKSUMS: ContextVar[dict[Path, dict[Path, str]]] = ContextVar("checksums")
"""A command reads each file once, so that an edit in mid-run changes nothing."""
_FOLDERS: list[str] = []
"""These folders of users' files were added to `sys.path`, the latest first."""


@contextmanager
def trusting_only(arguments: Sequence[str]) -> Iterator[None]:
    """Run a command, in which a Python file runs only if `arguments` name it."""
    pieces = []
    for word in arguments:
        pieces += [word, word.partition("=")[2], *re.split("[=,]", word)]
    files = {path.resolve() for path, _ in filter(None, map(python_file, pieces))}
    flags = {"--" + piece[2:].replace("-", "_") for piece in pieces if piece.startswith("--")}
    typed_token = _TYPED.set({*files, *flags})
    checksums_token = _CHECKSUMS.set({})
    try:
        yield
    finally:
        _TYPED.reset(typed_token)
        _CHECKSUMS.reset(checksums_token)


def require_typed(flag: str) -> None:
    """Refuse a flag that names a whole folder of code, unless the user typed it."""
    typed = _TYPED.get()
    require(typed is None or flag in typed, f"{flag} can run code, so it counts only if you type it.")


def python_file(reference: str) -> tuple[Path, str] | None:
    """Split a reference into its file and its name, which may be empty. A built-in name gives None."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    return (Path(file).expanduser(), name) if file.endswith(".py") or _OBJECT.fullmatch(file) else None


def identity(reference: str) -> str:
    """Return a reference without its folder, which may have moved since training, or its digest."""
    parts = python_file(reference)
    return f"{_OBJECT.sub('<python>', parts[0].name)}:{parts[1]}" if parts else reference


def short_name(reference: str) -> str:
    """Return the part of a reference that goes into a folder's name."""
    parts = python_file(reference)
    return (parts[1] or parts[0].stem) if parts else reference


def with_absolute_paths(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `flags` that name users' code, as a run records them."""

    def absolute(reference: str) -> str:
        parts = None if _OBJECT.match(reference) else python_file(reference)
        return f"{parts[0].resolve()}:{parts[1]}".removesuffix(":") if parts else reference

    return {
        flag: [*map(absolute, references)] if isinstance(flags[flag], list) else absolute(references[0])
        for flag, references in naming_code(flags).items()
    }


def naming_code(flags: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the flags of which a value is users' code, each with all its values."""
    references = {}
    for flag in CODE_FLAGS:
        value = flags.get(flag)
        words = [*map(str, value)] if isinstance(value, list | tuple) else [str(value)]
        if any(map(python_file, words)):
            references[flag] = words
    return references


def code_digests(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each object or file that `flags` name, and of each module that such a file imports.

    It runs nothing, and leaves out a file that is not here.
    """
    digests = {}
    for reference in (word for words in naming_code(flags).values() for word in words):
        if match := _OBJECT.match(reference):
            digests[identity(reference)] = match[1]
        elif (parts := python_file(reference)) and (path := parts[0].resolve()).is_file():
            for file, sha256 in _checksums(path).items():
                module = f"{file.relative_to(path.parent)} (imported by {path.name})"
                digests[identity(reference) if file == path else module] = sha256
    return digests


def check_name(table: Mapping[str, object] | Sequence[str], name: str, flag: str) -> None:
    """Refuse what is neither in the table nor a reference. It runs nothing."""
    parts = python_file(name)
    is_known = name in table or (parts and parts[1])
    require(is_known, f"{flag} {name} is not one of {', '.join(table)}, or FILE.py:NAME.")


def look_up(table: Mapping[str, Entry], name: str, flag: str, kind: type | None = None) -> Entry:
    """Return a built-in entry, or the user's: an instance of `kind`, or else a function."""
    check_name(table, name, flag)
    if not (parts := python_file(name)):
        return table[name]
    path, attribute = parts
    entry: Any = getattr(import_file(path, flag), attribute, None)
    is_right = isinstance(entry, kind) if kind else callable(entry)
    require(is_right, f"{flag}: {path} has no {kind.__name__ if kind else 'function'} named {attribute}.")
    return cast(Entry, entry if kind else _explaining(entry, f"{flag} {name}"))


def import_file(path: Path, flag: str) -> ModuleType:
    """Run the file, once for each version of it and of the modules beside it that it imports."""
    if _OBJECT.fullmatch(path.name):
        require(path.name in OBJECTS, f"{flag} was a Python object. Pass it again, from Python.")
        return OBJECTS[path.name]
    typed = _TYPED.get()
    require(
        typed is None or path.resolve() in typed,
        f"{path} is named by a run or a file, and is run only if you type it. "
        f"If you trust it, give it with {flag}; or, to `study`, as --allow_code {path}.",
    )
    require(path.is_file(), f"{path} does not exist.")
    path = path.resolve()
    name = f"user_{digest([str(path), *_checksums(path).values()], 12)}"
    if name not in sys.modules:
        _expose_neighbours(path)
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__file__ = str(path)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(sys.modules[name]))
        except Exception as error:  # users' code may raise anything
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(path)]
            where = f", line {lines[-1]}" if lines else ""
            raise UserError(f"{path}{where} failed to load: {type(error).__name__}: {error}") from error
    return sys.modules[name]


def _checksums(path: Path) -> dict[Path, str]:
    """Return the SHA-256 of a file, and of each module in its folder that it imports, directly or not."""
    cache = _CHECKSUMS.get({})
    if path not in cache:
        files = [path]
        for file in files:  # the list grows as it is read
            files += sorted({*_imported_files(file, path.parent)}.difference(files))
        cache[path] = {file: checksum(file) for file in files}
    return cache[path]


def _imported_files(file: Path, folder: Path) -> Iterator[Path]:
    """Yield the files under `folder` that the import statements of `file` lead to."""
    package = file.parent.relative_to(folder).parts
    with suppress(SyntaxError, ValueError):  # running the file reports these
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = ".".join(package[: len(package) + 1 - node.level] if node.level else ())
                names = [f"{start}.{node.module or ''}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                names = [str(word.value) for word in node.args if isinstance(word, ast.Constant)]
            for name in names:
                place = folder
                for part in [] if name.strip(".").startswith("rainbow_padding") else re.findall(r"\w+", name):
                    place /= part
                    yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _expose_neighbours(path: Path) -> None:
    """Let a file import the modules beside it as they are on disk. Libraries of the same name still win."""
    folder = str(path.parent)
    if folder in _FOLDERS or folder not in sys.path:
        _FOLDERS[:] = dict.fromkeys([folder, *_FOLDERS])
        sys.path[:] = [entry for entry in sys.path if entry not in _FOLDERS] + _FOLDERS
    for file in list(_checksums(path))[1:]:
        relative = file.relative_to(folder)
        name = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded in [str(known / relative) for known in (folder, *_FOLDERS)]:
            del sys.modules[name]
        with suppress(OSError):  # cached bytecode misses an edit within the same second
            Path(importlib.util.cache_from_source(str(file))).unlink()
    importlib.invalidate_caches()


def _explaining(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, NameError) as error:
            raise UserError(f"{name} raised {error!r}.") from error

    return call
