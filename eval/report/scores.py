"""The table and the figure of scores against canvas length. They take each cell's `summary`."""

from collections.abc import Sequence
from pathlib import Path

from rainbow_padding.eval.core.intervals import Interval
from rainbow_padding.eval.report.page import Result
from rainbow_padding.eval.report.plots import error_bar_chart
from rainbow_padding.eval.report.tables import Entry, Table, number, percent


def place_columns(cell: Result) -> dict[str, Entry]:
    """Return the entries that say which cell a row of a table is about."""
    return {"Run": cell["run"], "Decoding": cell["decoding"], "Canvas": cell["gen_length"]}


def score_table(cells: Sequence[Result]) -> Table:
    grows = any(cell["canvas_used"] != cell["gen_length"] for cell in cells)
    rows = [
        {
            **place_columns(cell),
            "Used": number(cell["canvas_used"]) if grows else "",
            "Accuracy %": percent(cell["accuracy"], cell["accuracy_stderr"]),
            "Score (x100)": percent(None if cell["score"] == cell["accuracy"] else cell["score"]),
            "Overlap %": percent(cell["overlap"]),
            "Perplexity": number(cell.get("perplexity")),
            "Repeats %": percent(cell.get("repetition")),
            "Length": number(cell["mean_length"]),
            "Empty %": percent(cell["empty_share"]),
            "Cut off %": percent(cell["out_of_canvas_share"]),
            "Passes": number(cell["forward_passes"]),
        }
        for cell in cells
    ]
    return Table.of(rows, text_columns=2, name="scores")


def plot_scores(path: Path, cells: Sequence[Result]) -> None:
    """Draw accuracy and length, or with no grader length and empty answers, with bars of one standard error."""

    def estimate(cell: Result, name: str) -> Interval:
        error = cell.get(f"{name}_stderr") or 0
        return Interval(mean=cell[name], low=cell[name] - error, high=cell[name] + error)

    columns = {"accuracy": "accuracy", "length": "mean_length"}
    if cells[0]["accuracy"] is None:
        columns = {"length": "mean_length", "empty_share": "empty_share"}
    rows = [
        {**cell, "arm": cell["run"]} | {measure: estimate(cell, name) for measure, name in columns.items()}
        for cell in cells
    ]
    error_bar_chart(path, rows, list(columns))
