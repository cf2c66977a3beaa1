"""Graded answers as rows of a table. Summaries and comparisons are functions of those rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from rainbow_padding.console import warn
from rainbow_padding.data.tasks.task import Grade
from rainbow_padding.eval.core import intervals
from rainbow_padding.eval.core.intervals import Interval, standard_error
from rainbow_padding.eval.core.questions import Question, Questions
from rainbow_padding.files import write_json
from rainbow_padding.flags import override
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.sampler.settings import SamplerSettings

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
_CELL_COLUMNS = ("run", "decoding", "gen_length")
COSTS = ("length", "forward_passes", "tokens_processed")
_COLUMNS = {"accuracy": "correct", "perplexity": "log_perplexity"}
_COLUMNS |= {name: name for name in ("score", "overlap", "repetition", *COSTS)}
"""These measures are always reported, if only as None. Each is the mean of that column of the rows."""
_OTHER_KEYS = ("accuracy", "perplexity", "arm", "baseline", "n", "gained", "lost", "settings")
_RESERVED_NAMES = (*_CELL_COLUMNS, *COSTS, *_OTHER_KEYS)

Row = dict[str, Any]
"""A row holds one answer: its question's facts, its text, length and cost, and its grade."""


@dataclass
class Cell:
    """A cell holds the graded answers of one model, on one canvas, under one way of decoding."""

    description: dict[str, Any]
    """This says what ran: the model, the sampler's settings, the task's protocol, and the cell's `items_file`."""
    questions: Questions = field(repr=False)
    generations: list[Generation] = field(repr=False)
    grades: list[Grade] = field(repr=False)

    def __post_init__(self) -> None:
        self.rows = list(map(graded_row, self.questions.entries, self.generations, self.grades))

    @property
    def label(self) -> str:
        return cell_label(self.description)

    def column(self, name: str) -> list[Any]:
        """Return one measure of each answer, or None where it has none. Lengths do not count pads."""
        return [text_length(row) if name == "length" else row.get(name) for row in self.rows]

    def mean(self, name: str) -> float | None:
        """Return the mean of a measure, if every answer has a number for it."""
        values = self.column(name)
        return fmean(values) if all(map(_is_number, values)) else None

    def metrics(self) -> dict[str, str]:
        """Return the column of each further number that the grader returns, by the name that results give it."""
        metrics = {}
        for name in dict.fromkeys(name for grade in self.grades for name in grade if name != "extracted"):
            column = f"grade_{name}" if f"grade_{name}" in self.rows[0] else name
            if column not in _COLUMNS.values() and any(map(_is_number, self.column(column))):
                metrics[metric_name(name)] = column
                if self.mean(column) is None:
                    warn(
                        f"The grader's {name} has no mean, since it is not a finite number for every answer."
                    )
        return metrics

    def summary(self) -> dict[str, Any]:
        """Return the description with the cell's scores. Shares are from 0 to 1, and costs are means per answer."""
        accuracy = self.mean("correct")
        summary = self.description | {
            "n": len(self.rows),
            "left_out": self.questions.left_out,
            "accuracy": accuracy,
            "accuracy_stderr": None if accuracy is None else standard_error(self.column("correct")),
            "score": self.mean("score"),
            "overlap": self.mean("overlap"),
            **length_statistics(self.rows),
            "mean_length_stderr": standard_error(self.column("length")),
            "forward_passes": self.mean("forward_passes"),
            "tokens_processed": self.mean("tokens_processed"),
            "canvas_used": self.mean("canvas_length"),
            "intervals": measure([self], [self]),
        }
        if (log_perplexity := self.mean("log_perplexity")) is not None:
            summary["perplexity"] = math.exp(log_perplexity)
            summary["repetition"] = self.mean("repetition")
        return summary

    def save(self, folder: Path) -> None:
        """Write the rows for people and scripts to read. No command reads them back."""
        content = {"format_version": FORMAT_VERSION, **self.description, "items": self.rows}
        write_json(folder / self.description["items_file"], content)


@dataclass(frozen=True)
class Results:
    """An evaluation has a cell for each model, canvas and way of decoding."""

    cells: list[Cell]

    def to_pandas(self) -> "DataFrame":
        """Return a table with a row for each answer."""
        from pandas import DataFrame  # the commands do without it

        rows = []
        for cell in self.cells:
            place = {name: cell.description[name] for name in _CELL_COLUMNS}
            rows += [place | row for row in cell.rows]
        return DataFrame(rows)

    def summary(self) -> "DataFrame":
        """Return a table with a row for each cell, as in sweep.json."""
        from pandas import DataFrame

        return DataFrame([cell.summary() for cell in self.cells])


def cell_label(description: Mapping[str, Any]) -> str:
    parts = [description["run"], description["decoding"], f"canvas {description['gen_length']}"]
    return ", ".join(part for part in parts if part)


def answer_row(generation: Generation) -> Row:
    """Return what every file of results says of an answer."""
    names = ("text", "length", "forward_passes", "ended", "pad_count", "tokens_processed")
    return {name: getattr(generation, name) for name in names} | {"canvas_length": len(generation.canvas)}


def graded_row(question: Question, generation: Generation, grade: Grade) -> Row:
    """Join a question, its answer and all that the grader returned. A name that is taken gets a prefix."""
    row = answer_row(generation)
    verdict = {"correct": None, "overlap": None} | grade
    for prefix, values in (("item_", question.facts()), ("grade_", verdict)):
        for name, value in values.items():
            column = f"{prefix}{name}" if name in row or name in _CELL_COLUMNS else name
            row[column] = value.item() if isinstance(value, np.generic) else value
    return row


def metric_name(name: str) -> str:
    """Return the name that results give a number of the grader's. One that is taken gets a prefix."""
    return f"grade_{name}" if name in _RESERVED_NAMES else name


def text_length(row: Mapping[str, Any]) -> int:
    """Return the paper's length, less any pads. A model that skips <eos> would else seem to fill its canvas."""
    return int(row["length"] - row["pad_count"])


def length_statistics(rows: Sequence[Row]) -> dict[str, float]:
    """Return the mean length and the shares of empty and cut answers. Overflow shows in these."""
    return {
        "mean_length": fmean(map(text_length, rows)),
        "empty_share": fmean(not row["text"].strip() for row in rows),
        "out_of_canvas_share": fmean(not row["ended"] for row in rows),
    }


def measure(cells: Sequence[Cell], baseline: Sequence[Cell]) -> dict[str, Any]:
    """Return each measure's mean and its change from `baseline`, with the 95% intervals of `sweep` and `study`.

    There is a cell for each seed, and a change is paired: the same seed on the same prompt. A lone cell, such as
    that of an untrained model, is paired with every seed of the other side. Perplexity's change is a ratio.
    """
    measures: dict[str, Any] = dict.fromkeys(_COLUMNS)
    for name, column in (_COLUMNS | cells[0].metrics()).items():
        if any(cell.mean(column) is None for cell in cells):
            continue
        values = np.array([cell.column(column) for cell in cells], dtype=float)  # [seeds, items]
        means = np.exp(values.mean(axis=1)) if name == "perplexity" else values.mean(axis=1)
        measures[name] = {**_interval(name, cells, values, None), "by_seed": means.tolist(), "change": None}
        if cells[0] is not baseline[0] and all(cell.mean(column) is not None for cell in baseline):
            before = np.array([cell.column(column) for cell in baseline], dtype=float)
            measures[name]["change"] = _interval(name, [*cells, *baseline], values, before)
    return measures


def compare(baseline: Cell, other: Cell) -> dict[str, Any]:
    """Return `other` minus `baseline` in each measure, and the numbers of items that were gained and lost."""
    changes = {name: other.description[name] for name in _CELL_COLUMNS}
    changes |= {"n": len(other.rows), "baseline": baseline.description["run"]}
    changes |= {"accuracy": None, "gained": None, "lost": None}
    if baseline.mean("correct") is not None:
        differences = np.array(other.column("correct"), float) - np.array(baseline.column("correct"), float)
        changes["gained"] = int((differences > 0).sum())
        changes["lost"] = int((differences < 0).sum())
    return changes | {name: value["change"] for name, value in measure([other], [baseline]).items() if value}


def _interval(name: str, cells: Sequence[Cell], after: np.ndarray, before: np.ndarray | None) -> Interval:
    """Return the interval of the mean of `after`, or of its change from `before`, within what is possible."""
    seen = after if before is None else np.concatenate([after, before])
    if name == "accuracy" or (name not in _COLUMNS and np.isin(seen, (0, 1)).all()):
        if before is None:
            return intervals.crossed_share(after)
        return intervals.crossed_share_change(before, after)
    estimate = intervals.crossed_mean(after if before is None else after - before)
    if name == "perplexity":
        return intervals.exponentiated(estimate)
    samplers = [override(SamplerSettings(), cell.description["settings"]) for cell in cells]
    costs = [decoding_work(sampler, cells[0].questions.lengths) for sampler in samplers]
    highest = {
        "length": samplers[0].gen_length,
        "forward_passes": max(cost.passes / cost.answers for cost in costs),
        "tokens_processed": max(cost.tokens / cost.answers for cost in costs),
    }.get(name, 1 if 0 <= seen.min() <= seen.max() <= 1 else math.inf)  # a metric is a share if it looks it
    return intervals.within(estimate, 0 if before is None and seen.min() >= 0 else -highest, highest)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
