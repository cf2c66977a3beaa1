"""Settings dataclasses as flat flags. Groups nest in code, but every flag has one short name."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import tyro

from rainbow_padding.errors import require

Settings = TypeVar("Settings")

_TRUTH = {"true": "True", "1": "True", "yes": "True", "false": "False", "0": "False", "no": "False"}
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagConversionOff, tyro.conf.DisallowNone)


def parse(kind: type[Settings], arguments: Sequence[str], program: str) -> Settings:
    """Read flags into `kind`.

    If `kind` has a classmethod `defaults(given)`, it is shown the flags' raw values first and returns the
    settings that they override: a recipe, or those of a run to resume.
    """
    switches = {name for name, hint in _hints(kind) if bool in (hint, *get_args(hint))}
    arguments, given = _normalise(arguments, switches)
    default = getattr(kind, "defaults", lambda _: tyro.MISSING_NONPROP)(given)
    return tyro.cli(kind, args=arguments, default=default, prog=program, use_underscores=True, config=_STYLE)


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


def _hints(kind: type) -> Iterator[tuple[str, Any]]:
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _hints(hint)
        else:
            yield name, hint


def _normalise(arguments: Sequence[str], switches: set[str]) -> tuple[list[str], dict[str, str]]:
    """Let a switch stand alone or take true/false in any usual spelling, and collect each flag's first value."""
    rest, out, given = list(arguments), [], {}
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            flag, has_value, value = word.partition("=")
            name = flag[2:].replace("-", "_")
            if name in switches:
                if not has_value:
                    value = rest.pop(0) if rest and rest[0].lower() in _TRUTH else "True"
                value = _TRUTH.get(value.lower(), value)
                word = f"--{name}={value}"
            elif not has_value and rest:
                value = rest[0]
            given[name] = value
        out.append(word)
    return out, given
