"""Read settings dataclasses from flat flags. Groups nest in code, but every flag has one short name.

A command line, a --config file and a call from Python all become a dict of flags, which `from_flags` reads.
"""

import dataclasses
import difflib
import json
import os
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import tyro

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.extensions import naming_code
from rainbow_padding.models.record import newest_run

Settings = TypeVar("Settings")
Flags = Mapping[str, Any]

TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
HELP_FLAGS = {"--help", "-h"}
_RUN_FLAGS = ("lora_path", "resume_dir", "runs", "checkpoints")
_HELP_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagConversionOff, tyro.conf.DisallowNone)


def parse(kind: type[Settings], arguments: Sequence[str], program: str) -> Settings:
    """Read a command line into `kind`."""
    return parse_with_given(kind, arguments, program)[0]


def parse_with_given(
    kind: type[Settings], arguments: Sequence[str], program: str, *, is_complete: bool = True
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings, and the flags among them that the command line gives.

    Settings that are not complete will be joined by others, so none of their flags can be called unused yet.
    """
    if HELP_FLAGS.intersection(arguments):  # tyro prints every flag, and exits
        default = defaults_for(kind, arguments) or tyro.MISSING_NONPROP
        tyro.cli(kind, args=["-h"], default=default, prog=program, use_underscores=True, config=_HELP_STYLE)
    given = _expand(kind, _read_arguments(kind, arguments))
    settings = _build(kind, given)
    if is_complete:
        _warn_of_unused(settings, given)
    return settings, {name: value for name, value in flatten(settings).items() if name in given}


def from_flags(kind: type[Settings], flags: Flags) -> Settings:
    """Return what `parse` gives for the same flags. None is a flag that is not given."""
    return from_values(kind, _expand(kind, flags))


def from_values(kind: type[Settings], values: Flags) -> Settings:
    """Do as `from_flags` for the values in a file, where `config` and `latest` mean nothing special."""
    given = _without_none(typed(kind, values))
    settings = _build(kind, given)
    _warn_of_unused(settings, given)
    return settings


def defaults_for(kind: type[Settings], arguments: Sequence[str]) -> Settings | None:
    """Return the recipe or the run that these arguments choose, if the command has such."""
    if not hasattr(kind, "defaults"):
        return None
    arguments = [word for word in arguments if word not in HELP_FLAGS]
    return _defaults(kind, _expand(kind, _read_arguments(kind, arguments)))


def typed(kind: type, values: Flags, prefix: str = "") -> dict[str, Any]:
    """Convert users' values to the types of `kind`'s flags. Errors put `prefix` before a flag's name."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # --help does without it

    types = flag_types(kind)
    _require_known(values, types, prefix)
    converted: dict[str, Any] = {}
    for name, value in values.items():
        adapter = TypeAdapter(types[name] | None, config=ConfigDict(coerce_numbers_to_str=True))
        problem = f"{prefix}{name} cannot be {value!r:.200}"
        try:
            converted[name] = adapter.validate_python(_respell(types[name], value))
        except ValidationError as error:
            raise UserError(f"{problem}: {error.errors()[0]['msg']}.") from None
        require(_takes(types[name], bool) or not isinstance(value, bool), f"{problem}: it is not a switch.")
    return converted


def named_values(pairs: Iterable[str], flag: str) -> dict[str, str]:
    """Read the NAME=VALUE words of a flag that passes settings on."""
    for pair in pairs:
        require("=" in pair.strip("="), f"{flag} takes NAME=VALUE, not {pair!r}.")
    return {name.replace("-", "_"): value for name, _, value in (pair.partition("=") for pair in pairs)}


def precedence(
    *, given: Flags, run: Flags, recipe: Flags, displaces: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """Merge flags: a given one wins over what a run recorded, which wins over a recipe.

    A given flag also removes the lower ones that it `displaces`, as --epochs does a recipe's --max_steps.
    """
    displaced = {other for name in given for other in displaces.get(name, ())}
    return {name: value for name, value in {**recipe, **run}.items() if name not in displaced} | dict(given)


def flatten(settings: Any) -> dict[str, Any]:
    """Return each flag's value by name, as JSON holds it."""
    flags: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            flags |= flatten(value)
        elif isinstance(value, tuple):
            flags[field.name] = list(value)
        else:
            flags[field.name] = str(value) if isinstance(value, Path) else value
    return flags


def as_arguments(flags: Flags) -> list[str]:
    """Return the words of a command line that gives these flags. None is a flag that is not given."""
    words: list[str] = []
    for name, value in _without_none(flags).items():
        words += [f"--{name}", *map(str, value)] if isinstance(value, list | tuple) else [f"--{name}={value}"]
    return words


def non_default_flags(settings: Any) -> dict[str, Any]:
    """Return the flags that differ from their defaults. A digest of these survives the addition of a flag."""
    defaults = flatten(type(settings)())
    return {name: value for name, value in flatten(settings).items() if value != defaults[name]}


def override(settings: Settings, values: Flags) -> Settings:
    """Return a copy of `settings` with flags replaced by name. This is the inverse of `flatten`."""
    _require_known(values, flatten(settings))
    changes = _changed_fields(type(settings), vars(settings), values)
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def flag_types(kind: type) -> dict[str, Any]:
    """Return the type of each flag by name. A field that is marked `Suppress` is no flag."""
    types: dict[str, Any] = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            types |= flag_types(hint)
        elif tyro.conf.Suppress not in get_args(hint):
            types[name] = hint
    return types


def default_of(field: dataclasses.Field[Any]) -> Any:
    """Return a field's default, or `dataclasses.MISSING`."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _read_arguments(kind: type, arguments: Sequence[str]) -> dict[str, Any]:
    """Split a command line into flags. A list takes every word up to the next flag, and a switch may take none."""
    words_by_flag: dict[str, list[str]] = {}
    words: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            name, *words = argument[2:].split("=", 1)
            name = name.replace("-", "_")
            require(name != "config" or name not in words_by_flag, "--config takes one file.")
            words_by_flag[name] = words
        else:
            require(words_by_flag, f"{argument} follows no flag. Write flags as --name=value.")
            words.append(argument)
    types = flag_types(kind) | {"config": Path}
    _require_known(words_by_flag, types, "--")
    flags: dict[str, Any] = dict(words_by_flag)
    for name, words in words_by_flag.items():
        if not _item_types(types[name]):
            require(words or _takes(types[name], bool), f"--{name} needs a value.")
            require(len(words) < 2, f"--{name} takes one value, not {len(words)}: {' '.join(words)}")
            flags[name] = words[0] if words else True
    return flags


def _expand(kind: type, flags: Flags) -> dict[str, Any]:
    """Return the flags that a user gave in their types, joined by those of --config, with `latest` spelled out."""
    given = _without_none(flags)
    config = given.pop("config", None)
    try:
        from_config = typed(kind, _read_config(Path(config).expanduser(), given)) if config else {}
    except UserError as error:
        raise UserError(f"--config {config}: {error}") from None
    given = _without_none(from_config) | typed(kind, given, "--")
    return given | typed(
        kind, {flag: _with_latest(flag, given[flag]) for flag in _RUN_FLAGS if flag in given}
    )


def _read_config(path: Path, given: Collection[str]) -> dict[str, Any]:
    """Return the flags in a TOML, YAML or JSON file. `given` names those that the user's flags replace."""
    import yaml  # these two are slow to import, and --help does without them

    from rainbow_padding.data.readers.files import read_lines

    parsers = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load, ".json": json.loads}
    parser: Any = parsers.get(path.suffix.lower())
    require(parser, f"its name must end in {', '.join(parsers)}.")
    text = "".join(read_lines(path))
    try:
        table = parser(text) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(in_brief(error)) from None
    require(isinstance(table, dict), "it must hold flags and their values, such as pad_num = 7.")
    flags = {str(name).replace("-", "_"): value for name, value in table.items()}
    for name, references in naming_code(flags).items():
        require(
            name in given,
            "it names a Python file, which is run only if you type it. "
            f"If you trust it, add: --{name} {' '.join(references)}",
        )
    return flags


def _with_latest(flag: str, value: Any) -> Any:
    """Replace `latest` by the run that was saved last. A folder of that name wins."""
    if isinstance(value, tuple):
        return tuple(_with_latest(flag, item) for item in value)
    if str(value) != "latest" or Path("latest").exists():
        return value
    run = newest_run(Path("model"))
    require(run, f"--{flag} latest: there is no run under model/. Give a run's folder.")
    say(f"The latest run is {run}.")
    return run


def _build(kind: type[Settings], given: Flags) -> Settings:
    """Make settings of the given flags, on top of the recipe or the run that they choose."""
    defaults = {field.name: default_of(field) for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name, default in defaults.items():
        require(name in given or default is not dataclasses.MISSING, f"--{name} is required.")
    if recipe := _defaults(kind, given):
        return override(recipe, given)
    return kind(**_changed_fields(kind, defaults, given))


def _changed_fields(kind: type, current: Flags, flags: Flags) -> dict[str, Any]:
    """Return the fields that `flags` set, with each group of the `current` fields overridden."""
    changes: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        if dataclasses.is_dataclass(group := current.get(name)):
            changes[name] = override(group, {flag: flags[flag] for flag in flatten(group) if flag in flags})
        elif isinstance(flags.get(name), str) and _takes(hint, Path):
            changes[name] = Path(flags[name])
        elif name in flags:
            changes[name] = tuple(flags[name]) if isinstance(flags[name], list) else flags[name]
    return changes


def _defaults(kind: type[Settings], given: Flags) -> Settings | None:
    """Return what the given flags override, if that depends on them: a recipe, or the settings of a run."""
    choose = getattr(kind, "defaults", None)
    return choose({name: str(value) for name, value in given.items()}) if choose else None


def _without_none(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _require_known(names: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {prefix}{near[0]}?" if near else "The command's --help-all lists them."
            raise UserError(f"Unknown setting {prefix}{name}. {fix}")


def _warn_of_unused(settings: Any, given: Collection[str]) -> None:
    """Warn of each given flag that the `unused()` of a group names.

    Recipes and resumed runs set such flags too, so a group cannot refuse them itself.
    """
    for name, reason in getattr(settings, "unused", dict)().items():
        if name in given:
            warn(f"--{name} has no effect {reason}.")
    for group in filter(dataclasses.is_dataclass, vars(settings).values()):
        _warn_of_unused(group, given)


def _respell(hint: Any, value: Any) -> Any:
    """Allow one value for a list, numbers with commas between, a Path for a string, and ~ in a path."""
    if value is not None and (item_types := _item_types(hint)):
        items = [_respell(str, item) for item in (value if isinstance(value, list | tuple) else [value])]
        return " ".join(map(str, items)).replace(",", " ").split() if item_types & {int, float} else items
    if not isinstance(value, str | os.PathLike):
        return value
    # Path.expanduser raises on an unknown ~name.
    return os.path.expanduser(value) if _takes(hint, Path) else os.fspath(value)  # noqa: PTH111


def _item_types(hint: Any) -> set[Any]:
    """Return the types in a tuple, which may be optional. Any other type has none."""
    options = (hint, *get_args(hint))
    return {item for option in options if get_origin(option) is tuple for item in get_args(option)}


def _takes(hint: Any, kind: type) -> bool:
    return kind in (hint, *get_args(hint))
