"""Settings dataclasses as flat flags. Groups nest in code, but every flag has one short name."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import tyro

from rainbow_padding.console import warn
from rainbow_padding.errors import require

Settings = TypeVar("Settings")

TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagConversionOff, tyro.conf.DisallowNone)


def parse(kind: type[Settings], arguments: Sequence[str], program: str) -> Settings:
    """Read flags into `kind`.

    If `kind` has a classmethod `defaults(given)`, it is shown the flags' raw values first and returns the
    settings that they override: a recipe, or those of a run to resume. A flag that is given in vain is warned of.
    """
    arguments, given = _normalise(arguments, flag_types(kind))
    default = getattr(kind, "defaults", lambda _: tyro.MISSING_NONPROP)(given)
    settings = tyro.cli(
        kind, args=arguments, default=default, prog=program, use_underscores=True, config=_STYLE
    )
    for name, when in _unused(settings).items():
        if name in given:
            warn(f"--{name} has no effect {when}.")
    return settings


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


def departures(settings: Any) -> dict[str, Any]:
    """The flags that differ from their defaults. A digest of these survives the addition of a flag."""
    defaults = flatten(type(settings)())
    return {name: value for name, value in flatten(settings).items() if value != defaults[name]}


def override(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """A copy of `settings` with flags replaced by name: the inverse of `flatten`."""
    unknown = values.keys() - flatten(settings).keys()
    require(
        not unknown, f"Unknown setting {', '.join(sorted(unknown))}. Known: {', '.join(flatten(settings))}."
    )
    changes: dict[str, Any] = {}
    for name, hint in get_type_hints(type(settings)).items():
        current = getattr(settings, name)
        if dataclasses.is_dataclass(current):
            changes[name] = override(current, {key: values[key] for key in flatten(current) if key in values})
        elif name in values:
            value = values[name]
            if isinstance(value, str) and Path in (hint, *get_args(hint)):
                value = Path(value)
            changes[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def flag_types(kind: type) -> dict[str, Any]:
    """Flag name -> type."""
    found: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        found |= (
            flag_types(hint) if isinstance(hint, type) and dataclasses.is_dataclass(hint) else {name: hint}
        )
    return found


def _unused(settings: Any) -> dict[str, str]:
    """Flag name -> the circumstance that idles it, from the `unused()` of each group that has one.

    Recipes and resumed runs set such flags too, so a group cannot refuse them itself.
    """
    found: dict[str, str] = getattr(settings, "unused", dict)()
    for value in vars(settings).values():
        if dataclasses.is_dataclass(value):
            found |= _unused(value)
    return found


def _normalise(arguments: Sequence[str], types: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Accept the usual spellings of a value, and collect each flag's first one.

    A switch stands alone or takes true or false, numbers may be listed with commas, and a path may start with ~.
    """
    rest, out, given = list(arguments), [], {}
    while rest:
        word = rest.pop(0)
        flag, has_value, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not (word.startswith("--") and name in types):
            out.append(word)
            continue
        kinds = {types[name], *get_args(types[name])}
        if not has_value:
            if bool in kinds and not (rest and rest[0].lower() in TRUTH):
                value = "true"
            elif rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            else:  # tyro says what is missing
                out.append(word)
                continue
        if bool in kinds:
            value = str(TRUTH.get(value.lower(), value))
        elif Path in kinds:
            value = os.path.expanduser(value)  # noqa: PTH111 (Path raises on an unknown ~name)
        given[name] = value
        is_numbers = get_origin(types[name]) is tuple and kinds & {int, float}
        out += [flag, *value.replace(",", " ").split()] if is_numbers else [f"{flag}={value}"]
    return out, given
