"""Graded answers as rows of a table. Summaries and comparisons are functions of those rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from rainbow_padding.data.tasks.task import Grade
from rainbow_padding.eval.core.intervals import exponentiated, paired_means, paired_scores, standard_error
from rainbow_padding.eval.core.questions import Question, Questions
from rainbow_padding.files import write_json
from rainbow_padding.method.sampler.loop import Generation

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
_PLACE = ("run", "decoding", "gen_length")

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
        return fmean(values) if all(isinstance(value, Real) for value in values) else None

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
            place = {name: cell.description[name] for name in _PLACE}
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
            column = f"{prefix}{name}" if name in row or name in _PLACE else name
            row[column] = value.item() if isinstance(value, np.generic) else value
    return row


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


def compare(baseline: Cell, other: Cell) -> dict[str, Any]:
    """Return `other` minus `baseline`, paired item by item, with 95% intervals. Perplexity is a ratio."""
    changes = {name: other.description[name] for name in _PLACE}
    changes |= {"n": len(other.rows), "baseline": baseline.description["run"]}
    changes |= {"accuracy": None, "gained": None, "lost": None}
    if baseline.mean("correct") is not None:
        differences = np.array(other.column("correct"), float) - np.array(baseline.column("correct"), float)
        changes["accuracy"] = paired_scores(differences)
        changes["gained"] = int((differences > 0).sum())
        changes["lost"] = int((differences < 0).sum())
    for name in ("length", "overlap", "log_perplexity", "repetition"):
        if baseline.mean(name) is not None:
            changes[name] = paired_means(baseline.column(name), other.column(name))
    if "log_perplexity" in changes:
        changes["perplexity"] = exponentiated(changes.pop("log_perplexity"))
    return changes
