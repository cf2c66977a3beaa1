"""References to users' code that has no file, as in a notebook, with a digest of what it holds and does."""

import dis
import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from rainbow_padding.extensions import OBJECTS
from rainbow_padding.files import digest

_GLOBAL_LOOKUPS = ("LOAD_GLOBAL", "LOAD_NAME")


def reference_to(value: Any, name: str | None = None) -> str:
    """Return a reference that stands for an object in this process, and that changes with the object's content."""
    name = re.sub(r"\W", "", name or getattr(value, "__name__", type(value).__name__))
    file = f"<python-{_content_digest(value, {})}>"
    setattr(OBJECTS.setdefault(file, ModuleType(file)), name, value)
    return f"{file}:{name}"


def _content_digest(value: Any, seen: dict[int, tuple[Any, str]]) -> str:
    """Digest an object by its content, which is the same in every process. `seen` starts empty."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return digest(repr(value))
    if id(value) not in seen:
        seen[id(value)] = (value, "cycle")  # holding the value keeps its id from being reused
        parts = [_content_digest(part, seen) for part in _parts(value)]
        parts = sorted(parts) if isinstance(value, set | frozenset) else parts
        seen[id(value)] = (value, digest([type(value).__name__, parts]))
    return seen[id(value)][1]


def _parts(value: Any) -> Any:
    """Return all that decides how an object behaves. Of a library's code, that is just its name."""
    if type(value) in (list, tuple, set, frozenset):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_library(value.__globals__):
            return value.__module__, value.__qualname__, closure
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), closure, used
    if isinstance(value, type | ModuleType):
        module = inspect.getmodule(value)
        # A class that `exec` made in a bare namespace claims to be a builtin, but cannot be found there.
        if module and _is_library(vars(module)) and (module is value or hasattr(module, value.__name__)):
            return module.__name__, value.__name__
        return getattr(value, "__bases__", ()), dict(_members(vars(value)))
    if isinstance(value, cached_property | property):
        return [value.func if isinstance(value, cached_property) else value.fget]
    if "__wrapped__" in dir(value):  # a static or class method, or a cached function
        return [value.__wrapped__]
    if isinstance(value, Tensor):  # pickle would store its address
        return hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).digest(), str(value.shape)
    try:
        reduced = value.__reduce_ex__(4)  # what pickle would store
    except Exception:  # an open file, a lock or a generator
        return [repr(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names(code: CodeType) -> Iterator[str]:
    """Yield the global names that the code looks up, those of nested functions included."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_LOOKUPS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _members(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what a class or a module defines, without Python's own bookkeeping."""
    for name, member in namespace.items():
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, member


def _is_library(namespace: Mapping[str, Any]) -> bool:
    """Say whether a module, given by its globals, is built in, installed, or part of this package."""
    spec = namespace.get("__spec__")
    if spec is None or namespace["__name__"] == "__main__":
        return False
    path = Path(spec.origin or "")
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    is_standard = spec.origin in ("built-in", "frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return bool(is_installed) or is_standard or spec.name.partition(".")[0] == "rainbow_padding"
