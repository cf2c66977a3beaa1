"""A grid file lists the arms to train, the ways to decode, and the tables that set them side by side."""

import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo

from rainbow_padding.data.readers.files import read_lines
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.settings import MODEL_SOURCES

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("grids")
_ALIASES = {"schemes": "padding", "ideas": "padding"}
_PLACES = {"arms": "arm {!r}", "decodings": "decoding {!r}", "tables": "table {}"}


def _for_model(entry: object, info: ValidationInfo) -> dict[str, Any]:
    """Return a table of flags, joined by those that it lists under the study's model type."""
    if not isinstance(entry, dict):
        raise UserError(f"expected flags, such as {{ name = 1 }}, not {entry!r}.")
    by_model = {name: _for_model(value, info) for name, value in entry.items() if name in MODEL_SOURCES}
    common = {name: value for name, value in entry.items() if name not in by_model}
    for name, value in common.items():
        require(not isinstance(value, dict), f"{name} holds a table, as only {', '.join(MODEL_SOURCES)} may.")
    return common | by_model.get(str(info.context), {})


Flags = Annotated[dict[str, Any], BeforeValidator(_for_model)]


class Arm(BaseModel):
    """An arm is one way to train. Its other keys are flags of its command, which checks them."""

    model_config = ConfigDict(extra="allow", strict=True)
    command: Literal["sft", "rl"] = "sft"
    start: str | None = None
    """This arm is trained on top of the named arm's run of the same seed."""
    train: bool = True
    """If this is false, the arm is the study's model as it is. An arm with a `lora_path` is that adapter as it is."""

    @property
    def is_trained(self) -> bool:
        return self.train if "train" in self.model_fields_set else "lora_path" not in self.flags

    @property
    def flags(self) -> Flags:
        return self.model_extra or {}


class Comparison(BaseModel):
    """A table of the report has each of its arms under each of its decodings. The default is all of them."""

    model_config = ConfigDict(extra="forbid", strict=True)
    title: str = "Scores"
    arms: list[str] = []
    decodings: list[str] = []
    all_canvases: bool = False
    """If this is false, the table has the longest canvas alone."""
    baseline_decoding: str | None = None
    """Changes are from the first arm: under this decoding, or else under that of each row."""
    metrics: list[str] = []
    """The paper's table has these. The default is the main score and the length."""

    def places(self, canvases: list[int]) -> list[tuple[str, int]]:
        """Return the decoding and the canvas of each of an arm's rows."""
        return list(product(self.decodings, canvases if self.all_canvases else canvases[-1:]))


class Grid(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    format_version: int = FORMAT_VERSION
    title: str
    seeds: list[int] = [1, 2, 3]
    sft: Flags = {}
    """These flags hold for all arms of `sft`, and the next for all arms of `rl`."""
    rl: Flags = {}
    arms: dict[str, Annotated[Arm, BeforeValidator(_for_model)]] = {}
    """An arm comes after the one that it starts from."""
    decodings: dict[str, Flags] = {}
    tables: list[Comparison] = []

    def only(self, arms: Sequence[str], decodings: Sequence[str]) -> "Grid":
        """Narrow the tables to these names, where any are given. An arm that they start from is still trained."""
        check_names(arms, self.arms, "--arms")
        check_names(decodings, self.decodings, "--decodings")
        grid = self.model_copy(deep=True)
        for table in grid.tables:
            table.arms = [name for name in table.arms if name in (arms or self.arms)]
            table.decodings = [name for name in table.decodings if name in (decodings or self.decodings)]
            if table.baseline_decoding not in table.decodings:
                table.baseline_decoding = None
        grid.tables = [table for table in grid.tables if table.arms and table.decodings]
        require(grid.tables, "No table of the grid has one of those --arms with one of those --decodings.")
        needed = {name for table in grid.tables for name in table.arms}
        for name, arm in reversed(list(self.arms.items())):
            if name in needed and arm.start:
                needed.add(arm.start)
        grid.arms = {name: arm for name, arm in self.arms.items() if name in needed}
        return grid


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in the grid a mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def read_grid(source: str, model_type: str | None) -> Grid:
    """Read a shipped grid by its name, or a file by its path."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(_ALIASES.get(source, source), Path(source).expanduser())
    require(path.is_file(), f"There is no grid {source!r}. Choose from {', '.join(shipped)}, or give a file.")
    text = "".join(read_lines(path))
    with within(source):
        try:
            document = {"title": path.stem} | tomllib.loads(text)
            version = document.get("format_version")
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            require(not is_newer, f"its format version is {version}. Upgrade rainbow-padding.")
            return _link(Grid.model_validate(document, context=model_type))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"this is not valid TOML: {error}.") from None
        except ValidationError as error:
            raise UserError(_explain(error.errors()[0])) from None


def _link(grid: Grid) -> Grid:
    """Check the names by which the parts refer to each other, and fill in those that are left out."""
    require(grid.seeds and len(set(grid.seeds)) == len(grid.seeds), "seeds must be distinct whole numbers.")
    require(grid.arms, "it has no [arms].")
    for place, (label, arm) in enumerate(grid.arms.items()):
        require(label, "arm '': it needs a name.")
        is_in_order = arm.start in (None, *list(grid.arms)[:place])
        require(is_in_order, f"arm {label!r}: its start, {arm.start!r}, is not an arm listed before it.")
    grid.decodings = grid.decodings or {"default": {}}
    grid.tables = grid.tables or [Comparison(all_canvases=True)]
    for number, table in enumerate(grid.tables, start=1):
        table.arms = table.arms or list(grid.arms)
        table.decodings = table.decodings or list(grid.decodings)
        check_names(table.arms, grid.arms, f"table {number}: arms")
        check_names(table.decodings, grid.decodings, f"table {number}: decodings")
        if table.baseline_decoding is not None:
            check_names([table.baseline_decoding], table.decodings, f"table {number}: baseline_decoding")
    return grid


def _explain(error: Mapping[str, Any]) -> str:
    """Say one of pydantic's errors in the words of a grid."""
    words = [part + 1 if isinstance(part, int) else part for part in error["loc"]]
    if len(words) > 1 and words[0] in _PLACES:
        words[:2] = [_PLACES[words[0]].format(words[1])]
    elif words[0] in ("sft", "rl"):
        words[0] = f"[{words[0]}]"
    where = ": ".join(map(str, words))
    if error["type"] == "extra_forbidden":
        return f"{where} is not one of {', '.join((Comparison if words[1:] else Grid).model_fields)}."
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}"
    return f"{where} cannot be {error['input']!r:.60}: {error['msg']}."


def check_names(names: Sequence[str], known: Collection[str], what: str) -> None:
    for name in names:
        require(name in known, f"{what} has {name!r}, which is not one of {', '.join(map(repr, known))}.")
        require(names.count(name) == 1, f"{what} has {name!r} twice.")
