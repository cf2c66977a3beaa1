"""Settings dataclasses as flat flags. Groups nest in code, but every flag has one short name."""

import dataclasses
import difflib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import tyro

from rainbow_padding.console import printable, warn
from rainbow_padding.errors import UserError, require

Settings = TypeVar("Settings")

TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagConversionOff, tyro.conf.DisallowNone)


def parse(kind: type[Settings], arguments: Sequence[str], program: str) -> Settings:
    """Read a command line into `kind`."""
    return parse_with_given(kind, arguments, program)[0]


def parse_with_given(
    kind: type[Settings], arguments: Sequence[str], program: str, *, is_complete: bool = True
) -> tuple[Settings, dict[str, Any]]:
    """The settings, and those flags among them that the command line spells out.

    Unless they are complete, settings from elsewhere will join them, so none can yet be called unused.
    """
    arguments, given = _normalise(arguments, flag_types(kind))
    default = _defaults(kind, given) or tyro.MISSING_NONPROP
    with _printable_errors(arguments):
        settings = tyro.cli(
            kind, args=arguments, default=default, prog=program, use_underscores=True, config=_STYLE
        )
    if is_complete:
        _warn_of_unused(settings, given)
    return settings, {name: value for name, value in flatten(settings).items() if name in given}


def defaults_for(kind: type[Settings], arguments: Sequence[str]) -> Settings | None:
    """The recipe or the run that these arguments choose, for a command that has such."""
    return _defaults(kind, _normalise(arguments, flag_types(kind))[1])


def from_values(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """What `parse` gives for the same flags, from a file's values. None is a flag that was not given."""
    given = {name: value for name, value in typed(kind, values).items() if value is not None}
    settings = override(_defaults(kind, {name: str(value) for name, value in given.items()}) or kind(), given)
    _warn_of_unused(settings, given)
    return settings


def typed(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Users' values, as text or as a file spells them, in the types of `kind`'s flags."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # --help does without it

    types, found = flag_types(kind), dict[str, Any]()
    _require_known(values, types)
    for name, value in values.items():
        adapter = TypeAdapter(types[name] | None, config=ConfigDict(coerce_numbers_to_str=True))
        words = _words(types[name], str(value)) if isinstance(value, str | Path) else [value]
        is_one_of_many = _item_types(types[name]) and not isinstance(value, list | tuple | None)
        try:
            found[name] = adapter.validate_python(words if is_one_of_many else words[0])
        except ValidationError as error:
            raise UserError(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}.") from None
        is_misread_switch = isinstance(value, bool) and not isinstance(found[name], bool)
        require(not is_misread_switch, f"{name} cannot be {value!r}: it is not a switch.")
    return found


def named_values(pairs: Iterable[str], flag: str) -> dict[str, str]:
    """From the NAME=VALUE words of a flag that passes settings on."""
    for pair in pairs:
        require("=" in pair.strip("="), f"{flag} takes NAME=VALUE, not {pair!r}.")
    return {name.replace("-", "_"): value for name, _, value in (pair.partition("=") for pair in pairs)}


def precedence(
    *,
    given: Mapping[str, Any],
    run: Mapping[str, Any],
    recipe: Mapping[str, Any],
    displaces: Mapping[str, Collection[str]] = MappingProxyType({}),
) -> dict[str, Any]:
    """A flag that is given wins over what a run recorded, which wins over a recipe.

    A given flag also removes the lower ones that it `displaces`, as --epochs does a recipe's --max_steps.
    """
    displaced = {other for name in given for other in displaces.get(name, ())}
    return {name: value for name, value in {**recipe, **run}.items() if name not in displaced} | dict(given)


def flatten(settings: Any) -> dict[str, Any]:
    """Flag name -> value, as JSON holds it."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value)
        elif isinstance(value, tuple):
            flat[field.name] = list(value)
        else:
            flat[field.name] = str(value) if isinstance(value, Path) else value
    return flat


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The words of a command line that gives these flags. None is a flag that is not given."""
    words: list[str] = []
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
    return words


def non_default_flags(settings: Any) -> dict[str, Any]:
    """The flags that differ from their defaults. A digest of these survives the addition of a flag."""
    defaults = flatten(type(settings)())
    return {name: value for name, value in flatten(settings).items() if value != defaults[name]}


def override(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """A copy of `settings` with flags replaced by name: the inverse of `flatten`."""
    _require_known(values, flatten(settings))
    changes: dict[str, Any] = {}
    for name, hint in get_type_hints(type(settings)).items():
        current = getattr(settings, name)
        if dataclasses.is_dataclass(current):
            changes[name] = override(current, {key: values[key] for key in flatten(current) if key in values})
        elif name in values:
            value = values[name]
            if isinstance(value, str) and _takes(hint, Path):
                value = Path(value)
            changes[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def flag_types(kind: type) -> dict[str, Any]:
    """Flag name -> type."""
    found: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        is_group = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        found |= flag_types(hint) if is_group else {name: hint}
    return found


@contextmanager
def _printable_errors(arguments: Sequence[str]) -> Iterator[None]:
    """tyro quotes a stray argument as it is, and a shell's pattern can make one of any file's name."""
    if all(printable(word) == word for word in arguments):
        yield
        return
    try:
        with redirect_stderr(said := StringIO()):
            yield
    finally:
        sys.stderr.write(printable(said.getvalue()))


def _defaults(kind: type[Settings], given: Mapping[str, str]) -> Settings | None:
    """What the flags override, if that depends on them: a recipe, or the settings of a run to resume."""
    choose: Callable[[Mapping[str, str]], Settings] | None = getattr(kind, "defaults", None)
    return choose(given) if choose else None


def _require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {near[0]}?" if near else "The command's --help-all lists them."
            raise UserError(f"Unknown setting {name}. {fix}")


def _warn_of_unused(settings: Any, given: Collection[str]) -> None:
    for name, why in _unused(settings).items():
        if name in given:
            warn(f"--{name} has no effect {why}.")


def _unused(settings: Any) -> dict[str, str]:
    """Flag name -> why it has no effect, from the `unused()` of each group that has one.

    Recipes and resumed runs set such flags too, so a group cannot refuse them itself.
    """
    found: dict[str, str] = getattr(settings, "unused", dict)()
    for value in vars(settings).values():
        if dataclasses.is_dataclass(value):
            found |= _unused(value)
    return found


def _normalise(arguments: Sequence[str], types: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The arguments as tyro wants them, and each flag's first value. A switch may stand alone."""
    rest, out, given = list(arguments), [], {}
    while rest:
        word = rest.pop(0)
        flag, has_value, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not (word.startswith("--") and name in types):
            out.append(word)
            continue
        if not has_value:
            if _takes(types[name], bool) and not (rest and rest[0].lower() in TRUTH):
                value = "true"
            elif rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            else:  # tyro says what is missing
                out.append(word)
                continue
        words = _words(types[name], value)
        given[name] = " ".join(words)
        out += [flag, *words] if _is_numbers(types[name]) else [f"{flag}={words[0]}"]
    return out, given


def _words(hint: Any, value: str) -> list[str]:
    """The usual spellings: true or false for a switch, numbers with commas between, and ~ in a path."""
    if _takes(hint, bool):
        return [str(TRUTH.get(value.lower(), value))]
    if _takes(hint, Path):
        return [os.path.expanduser(value)]  # noqa: PTH111 (Path raises on an unknown ~name)
    return value.replace(",", " ").split() if _is_numbers(hint) else [value]


def _is_numbers(hint: Any) -> bool:
    return bool({int, float} & _item_types(hint))


def _item_types(hint: Any) -> set[Any]:
    """Of a tuple, also where it may be None; empty for any other type."""
    return {item for one in (hint, *get_args(hint)) if get_origin(one) is tuple for item in get_args(one)}


def _takes(hint: Any, kind: type) -> bool:
    return kind in (hint, *get_args(hint))
