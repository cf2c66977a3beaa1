"""The report of a sweep: scores against canvas length, and runs side by side. A cell is given by its `summary`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, say
from rainbow_padding.eval.core.intervals import describe_intervals
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.protocol import describe_protocol
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section, distinct, without_folders
from rainbow_padding.eval.report.plots import MEASURES, error_bar_chart
from rainbow_padding.eval.report.tables import Entry, Table, interval, number, percent
from rainbow_padding.flags import flatten
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.run_folder import trained_step
from rainbow_padding.method.train.settings import FREE_FLAGS

FIGURE_FILE = "sweep.png"
_SETTINGS = {"sft": SFTSettings, "any-order-sft": AnyOrderSFTSettings, "rl": RLSettings}
_NOT_COMPARED = FREE_FLAGS | {"model_type", "model_path"}
"""The steps stand for the budget, and the base's name for its two flags."""


def publish(folder: Path, result: Result, cells: Sequence[Cell], title: str, remark: str) -> None:
    """Print the tables of sweep.json, and write the figure and the page."""
    summaries = result["cells"]
    subject = f"{result['task']}, {counted(summaries[0]['n'], 'prompt')}"
    if left_out := summaries[0]["left_out"]:
        subject += f", without {left_out} that a run was trained on"
    protocol = describe_protocol(result["protocol"])
    scores = score_table(summaries)
    scores.show(f"{subject} (95% intervals)")
    say(protocol)
    plot_scores(folder / FIGURE_FILE, summaries)
    note = (
        f"{describe_intervals(1)} Length is the number of tokens before the first <eos>, less any "
        "pads. An answer is cut off when its text runs to the end of the canvas. Passes are per answer."
    )
    sections = [Section("Scores", [note], folder / FIGURE_FILE, [scores])]
    if result["comparisons"]:
        measure, runs = runs_table(summaries, result["training"])
        runs.show(f"{measure}, by run")
        note = f"{measure} on each canvas, beside the settings in which the runs' training differs."
        sections.append(Section("Runs side by side", [note], tables=[runs]))
        heading = f"Change from {result['comparisons'][0]['baseline']}"
        changes = _comparison_table(result["comparisons"])
        changes.show(f"{heading} (95% intervals)")
        sections.append(Section(heading, ["Runs are compared item by item."], tables=[changes]))
    answers = [(cell.label, page.answer_table(cell.rows)) for cell in cells]
    note = "The first few of each cell. The folder cells/ has them all."
    sections.append(Section("Answers", [note], folded=answers))
    rows = []
    for name in summaries[0]["settings"]:
        values = dict.fromkeys(without_folders(str(summary["settings"][name])) for summary in summaries)
        rows.append([name, ", ".join(values)])
    sampler = Table(["Flag", "Resolved values"], rows, text_columns=2, name="sampler")
    sections.append(Section("Settings", tables=[page.model_table(summaries)], folded=[("Sampler", sampler)]))
    page.write_report(folder, title, [f"Task: {subject}. {protocol} {remark}"], sections)


def score_table(cells: Sequence[Result]) -> Table:
    grows = any(cell["canvas_used"] != cell["gen_length"] for cell in cells)
    rows = [
        {
            **_place_columns(cell),
            "Used": number(cell["canvas_used"]) if grows else "",
            "Accuracy %": _level(cell, "accuracy"),
            "Score (x100)": "" if cell["score"] == cell["accuracy"] else _level(cell, "score"),
            "Overlap %": _level(cell, "overlap"),
            "Perplexity": number(cell.get("perplexity")),
            "Repeats %": percent(cell.get("repetition")),
            **_metric_columns(cell["intervals"], ".3f"),
            "Length": _level(cell, "mean_length"),
            "Empty %": percent(cell["empty_share"]),
            "Cut off %": percent(cell["out_of_canvas_share"]),
            "Passes": number(cell["forward_passes"]),
        }
        for cell in cells
    ]
    return Table.of(rows, text_columns=2, name="scores")


def plot_scores(path: Path, cells: Sequence[Result]) -> None:
    """Draw accuracy and length, or with no grader length and empty answers."""
    rows = []
    for cell in cells:
        empty = {"mean": cell["empty_share"], "low": None, "high": None}
        rows.append({**cell, **cell["intervals"], "arm": cell["run"], "empty_share": empty})
    error_bar_chart(path, rows, ["accuracy", "length"] if rows[0]["accuracy"] else ["length", "empty_share"])


def _level(cell: Result, key: str) -> Entry:
    """Return the mean that a cell has under `key`, with its interval."""
    name = key.removeprefix("mean_")
    return interval(cell["intervals"][name], MEASURES[name][1], ".1f", cell.get(f"{key}_stderr"))


def _metric_columns(estimates: Result, style: str) -> dict[str, Entry]:
    """Return a column for each of the grader's own numbers."""
    names = [name for name, value in estimates.items() if isinstance(value, dict) and name not in MEASURES]
    return {name: interval(estimates[name], style=style) for name in names}


def training_of(model: Model) -> dict[str, Any]:
    """Return what a model's run.json says of its training. Of an adapter without one, only the base is known."""
    spec = model.spec
    run = spec.run
    facts: dict[str, Any] = {"base": spec.model_type or spec.source}
    if not (spec.adapter and (kind := _SETTINGS.get(run.get("command", "")))):
        if "padding" in run:  # an export
            return facts | model.padding.flags()
        return facts if spec.adapter else facts | {"steps_trained": 0}
    flags = flatten(kind()) | run.get("settings", {})  # a flag that is newer than the run was at its default
    return facts | {
        "command": run["command"],
        "steps_trained": trained_step(spec),
        **{name: value for name, value in flags.items() if name not in _NOT_COMPARED},
        "data_fingerprint": run.get("data", {}).get("fingerprint"),
    }


def _differences(trainings: Sequence[Result]) -> list[str]:
    """Return the facts that differ among the runs that have them, less those that follow from another."""
    values = {
        name: {str(training[name]) for training in trainings if name in training}
        for training in trainings
        for name in training
    }
    names = [name for name, spellings in values.items() if len(spellings) > 1]
    implied = {"pad_ids"} if "pad_num" in names else set()
    sources = {"data", "task", "data_dir", "train_data"}
    if "data_fingerprint" not in names:  # the same rows, wherever they lay
        implied |= sources - {"task"}
    elif sources.intersection(names):
        implied.add("data_fingerprint")
    return [name for name in names if name not in implied]


def runs_table(cells: Sequence[Result], trainings: Mapping[str, Result]) -> tuple[str, Table]:
    """Return the heading of the best measure that the cells have, and its table. `trainings` is by run."""
    key = next(key for key in ("accuracy", "overlap", "mean_length") if cells[0][key] is not None)
    heading = MEASURES[key.removeprefix("mean_")][0]
    names = _differences([*trainings.values()])
    rows: dict[tuple[str, str], dict[str, Entry]] = {
        (run, decoding): {"Run": run, "Decoding": decoding}
        | {name: without_folders(trainings[run].get(name)) for name in names}
        for decoding in distinct(cells, "decoding")
        for run in distinct(cells, "run")
    }
    for cell in cells:
        rows[cell["run"], cell["decoding"]][f"Canvas {cell['gen_length']}"] = _level(cell, key)
    return heading, Table.of([*rows.values()], text_columns=2 + len(names), name="runs")


def _comparison_table(comparisons: Sequence[Result]) -> Table:
    rows = [
        {
            **_place_columns(change),
            "Accuracy, points": interval(change["accuracy"], scale=100),
            "Won": change["gained"] if change["accuracy"] else "",
            "Lost": change["lost"] if change["accuracy"] else "",
            "Score (x100)": "" if change["accuracy"] else interval(change.get("score"), scale=100),
            "Overlap, points": interval(change.get("overlap"), scale=100),
            "Perplexity, times": interval(change.get("perplexity"), style=".2f"),
            **_metric_columns(change, "+.3f"),
            "Length, tokens": interval(change["length"]),
        }
        for change in comparisons
    ]
    return Table.of(rows, text_columns=2, name="changes")


def _place_columns(cell: Result) -> dict[str, Entry]:
    return {"Run": cell["run"], "Decoding": cell["decoding"], "Canvas": cell["gen_length"]}
