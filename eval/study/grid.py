"""A grid file: the arms to train, the ways to decode, and the tables that set them side by side."""

import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rainbow_padding.data.readers.files import read_lines
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.settings import MODEL_SOURCES

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("grids")
COMMANDS = ("sft", "rl")
DEFAULT_SEEDS = [1, 2, 3]

Flags = Mapping[str, Any]


@dataclass(frozen=True)
class Treatment:
    """How one arm is trained."""

    command: str
    start: str | None
    """The arm whose run, of the same seed, this one is trained on top of."""
    flags: Flags


@dataclass(frozen=True)
class Comparison:
    """One of the report's tables: each of its arms under each of its decodings."""

    title: str
    arms: Sequence[str]
    decodings: Sequence[str]
    all_canvases: bool
    """Otherwise the longest alone."""
    baseline_decoding: str | None
    """Changes are from the first arm: under this decoding, or else under each row's own."""


@dataclass(frozen=True)
class Grid:
    name: str
    title: str
    seeds: Sequence[int]
    shared: Mapping[str, Flags]
    """By command: the flags of all its arms."""
    arms: Mapping[str, Treatment]
    """An arm comes after the one that it starts from."""
    decodings: Mapping[str, Flags]
    tables: Sequence[Comparison]

    def only(self, arms: Sequence[str], decodings: Sequence[str]) -> "Grid":
        """Narrow the tables to these names, where any are given. An arm that they start from is still trained."""
        _check_names(arms, self.arms, "--arms")
        _check_names(decodings, self.decodings, "--decodings")
        tables = []
        for table in self.tables:
            some_arms = [name for name in table.arms if name in (arms or self.arms)]
            ways = [name for name in table.decodings if name in (decodings or self.decodings)]
            baseline = table.baseline_decoding if table.baseline_decoding in ways else None
            if some_arms and ways:
                tables.append(replace(table, arms=some_arms, decodings=ways, baseline_decoding=baseline))
        require(tables, f"No table of {self.name} has one of those --arms with one of those --decodings.")
        needed = {name for table in tables for name in table.arms}
        for name, arm in reversed(list(self.arms.items())):
            if name in needed and arm.start:
                needed.add(arm.start)
        return replace(
            self, tables=tables, arms={name: arm for name, arm in self.arms.items() if name in needed}
        )


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in the grid a mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def read_grid(source: str, model_type: str | None) -> Grid:
    """`source` is a shipped grid's name or a path. Flags listed under `model_type` join their neighbours."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(source, Path(source).expanduser())
    require(path.is_file(), f"There is no grid {source!r}. Choose from {', '.join(shipped)}, or give a file.")
    text = "".join(read_lines(path))
    with within(source):
        try:
            return _grid(path.stem, tomllib.loads(text), model_type)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"this is not valid TOML: {error}.") from None


def _grid(name: str, document: Flags, model_type: str | None) -> Grid:
    kinds = {"format_version": int, "title": str, "seeds": list, "tables": list}
    _check_keys(document, kinds | dict.fromkeys(("arms", "decodings", *COMMANDS), dict))
    version, seeds = document.get("format_version", 1), document.get("seeds", DEFAULT_SEEDS)
    require(version <= FORMAT_VERSION, f"its format version is {version}. Upgrade rainbow-padding.")
    are_numbers = all(type(seed) is int for seed in seeds)
    require(seeds and are_numbers and len(set(seeds)) == len(seeds), "seeds must be distinct whole numbers.")
    require(document.get("arms"), "it has no [arms].")
    arms: dict[str, Treatment] = {}
    for label, entry in document["arms"].items():
        with within(f"arm {label!r}"):
            require(label, "it needs a name.")
            flags = _flags(entry, model_type)
            command, start = flags.pop("command", "sft"), flags.pop("start", None)
            require(command in COMMANDS, f"command is {command!r}, not one of {', '.join(COMMANDS)}.")
            require(
                start in (None, *arms), f"it starts from {start!r}, which is not an arm listed before it."
            )
            arms[label] = Treatment(command, start, flags)
    decodings = {}
    for label, entry in (document.get("decodings") or {"default": {}}).items():
        with within(f"decoding {label!r}"):
            decodings[label] = _flags(entry, model_type)
    tables = []
    for number, entry in enumerate(document.get("tables") or [{"all_canvases": True}], start=1):
        with within(f"table {number}"):
            tables.append(_table(entry, arms, decodings))
    shared = {}
    for command in COMMANDS:
        with within(f"[{command}]"):
            shared[command] = _flags(document.get(command, {}), model_type)
    return Grid(name, document.get("title", name), seeds, shared, arms, decodings, tables)


def _flags(entry: object, model_type: str | None) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise UserError(f"expected flags, such as {{ name = 1 }}, not {entry!r}.")
    own = {name: _flags(value, None) for name, value in entry.items() if name in MODEL_SOURCES}
    common = {name: value for name, value in entry.items() if name not in own}
    for name, value in common.items():
        require(
            not isinstance(value, dict),
            f"{name} holds a table, which only a model type may: {', '.join(MODEL_SOURCES)}.",
        )
    return common | own.get(str(model_type), {})


def _table(entry: Flags, arms: Collection[str], decodings: Collection[str]) -> Comparison:
    require(isinstance(entry, dict), "start each table with [[tables]].")
    kinds = {"title": str, "arms": list, "decodings": list, "all_canvases": bool, "baseline_decoding": str}
    _check_keys(entry, kinds)
    table = Comparison(
        title=entry.get("title", "Scores"),
        arms=entry.get("arms") or list(arms),
        decodings=entry.get("decodings") or list(decodings),
        all_canvases=entry.get("all_canvases", False),
        baseline_decoding=entry.get("baseline_decoding"),
    )
    _check_names(table.arms, arms, "arms")
    _check_names(table.decodings, decodings, "decodings")
    if table.baseline_decoding is not None:
        _check_names([table.baseline_decoding], table.decodings, "baseline_decoding")
    return table


def _check_keys(entry: Flags, kinds: Mapping[str, type]) -> None:
    for key, value in entry.items():
        require(key in kinds, f"{key} is not one of {', '.join(kinds)}.")
        require(
            isinstance(value, kinds[key]), f"{key} must be of type {kinds[key].__name__}, not {value!r:.60}."
        )


def _check_names(names: Sequence[str], known: Collection[str], what: str) -> None:
    for name in names:
        require(
            name in list(known), f"{what} has {name!r}, which is not one of {', '.join(map(repr, known))}."
        )
        require(names.count(name) == 1, f"{what} has {name!r} twice.")
