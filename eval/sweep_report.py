"""A sweep's tables, figure and page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from rainbow_padding.eval.report import plots
from rainbow_padding.eval.report.page import Section, Table, clip, interval, number, percent, write_report
from rainbow_padding.eval.scoring.questions import Item

FIGURE_FILE = "sweep.png"
SHOWN_ANSWERS = 5
Row = Mapping[str, Any]

_PANELS = {
    "accuracy": ("Accuracy (%)", 100),
    "mean_length": ("Response length (tokens)", 1),
    "empty_share": ("Empty answers (%)", 100),
}


def publish(folder: Path, result: Row, answers: Sequence[Sequence[Item]], title: str, remark: str) -> None:
    """Print the tables, and write the figure and the page. `answers` are those of each cell."""
    cells, comparisons = result["cells"], result["comparisons"]
    subject = f"{result['task']}, {cells[0]['n']:,} prompts"
    scores = score_table(cells)
    scores.show(f"{subject} (± one standard error)")
    plot(folder / FIGURE_FILE, cells)
    note = (
        "Bars and ± are one standard error. Length is the number of tokens before the first <eos>. An answer "
        "is cut off when it reaches the end of the canvas without one. Passes are per answer."
    )
    sections = [Section("Scores", [note], folder / FIGURE_FILE, [scores])]
    if comparisons:
        heading, changes = f"Change from {comparisons[0]['baseline']}", comparison_table(comparisons)
        changes.show(f"{heading} (95% intervals)")
        note = (
            "Runs are compared item by item, with 95% intervals. The intervals cover the choice of prompts, "
            "not the training seed."
        )
        sections.append(Section(heading, [note], tables=[changes]))
    samples = [(_name(cell), answer_table(items)) for cell, items in zip(cells, answers, strict=True)]
    sections += [
        Section("Answers", ["The first few of each cell. The folder cells/ has them all."], folded=samples),
        Section("Settings", tables=[model_table(cells)], folded=[("Sampler", _sampler_table(cells))]),
    ]
    write_report(folder, title, [f"Task: {subject}. {remark}"], sections)


def score_table(cells: Sequence[Row]) -> Table:
    grows = any(cell["canvas_used"] != cell["gen_length"] for cell in cells)
    rows = [
        _place(cell)
        | {
            "Used": number(cell["canvas_used"]) if grows else "",
            "Accuracy %": percent(cell["accuracy"], cell["accuracy_stderr"]),
            "Overlap %": percent(cell["overlap"]),
            "Length": number(cell["mean_length"]),
            "Empty %": percent(cell["empty_share"]),
            "Cut off %": percent(cell["out_of_canvas_share"]),
            "Passes": number(cell["forward_passes"]),
        }
        for cell in cells
    ]
    return Table.of(rows, text_columns=2)


def comparison_table(comparisons: Sequence[Row]) -> Table:
    rows = [
        _place(change)
        | {
            "Accuracy, points": interval(change["accuracy"], scale=100),
            "Won/lost": f"{change['gained']}/{change['lost']}" if change["accuracy"] else "",
            "Length, tokens": interval(change["length"]),
        }
        for change in comparisons
    ]
    return Table.of(rows, text_columns=2)


def answer_table(items: Sequence[Item]) -> Table:
    rows = [
        {
            "Prompt": clip(item["prompt"]),
            "Answer": clip(item["text"], 4000) if item["text"].strip() else "(empty)",
            "Length": str(item["length"]),
            "Correct": {True: "yes", False: "no", None: ""}[item["correct"]],
        }
        for item in items[:SHOWN_ANSWERS]
    ]
    return Table.of(rows, text_columns=2)


def model_table(rows: Sequence[Row]) -> Table:
    """One line for each run among `rows`, which hold what `Arm.describe` gives."""
    columns = {"Run": "run", "Model": "model", "Adapter": "adapter", "Device": "device", "Dtype": "dtype"}
    lines = {
        row["run"]: {name: row[key] or "" for name, key in columns.items()}
        | {"Scheme": row["scheme"], "Pads": str(row["pad_num"])}
        for row in rows
    }
    return Table.of(list(lines.values()), text_columns=len(columns) + 1)


def plot(path: Path, cells: Sequence[Row]) -> None:
    """Scores against canvas length, a line for each run and a row of panels for each way of decoding.

    A lone run has a line for each way of decoding instead, and a lone canvas has a bar for each.
    """
    x, line, facet = "gen_length", "run", "decoding"
    if len(_values(cells, "decoding")) > 1:
        if len(_values(cells, "gen_length")) == 1:
            x, facet = "decoding", "gen_length"
        elif len(_values(cells, "run")) == 1:
            line, facet = "decoding", "run"
    measures = ("mean_length", "empty_share") if cells[0]["accuracy"] is None else ("accuracy", "mean_length")
    facets, lines = _values(cells, facet), _values(cells, line)
    with plots.figure(path, 9, 0.6 + 3 * len(facets)) as figure:
        panels = figure.subplots(len(facets), 2, squeeze=False, sharey="col")
        for row, value in zip(panels, facets, strict=True):
            for axes, measure in zip(row, measures, strict=True):
                series = [[c for c in cells if c[facet] == value and c[line] == name] for name in lines]
                handles = _draw(axes, series, x, measure)
                axes.set_title(_PANELS[measure][0] + (f": {value}" if len(facets) > 1 else ""))
        longest = max(cell["mean_length"] + (cell["mean_length_stderr"] or 0) for cell in cells)
        for axes, measure in zip(panels[0], measures, strict=True):
            top = max(1, 1.08 * longest) if measure == "mean_length" else 100
            axes.set_ylim(-0.03 * top, 1.03 * top)
        plots.legend(figure, handles, lines)


def _draw(axes: Axes, series: Sequence[Sequence[Row]], x: str, measure: str) -> list[Any]:
    scale, places, handles = _PANELS[measure][1], [cell[x] for cell in series[0]], []
    for index, cells in enumerate(series):
        values = [scale * cell[measure] for cell in cells]
        errors = [scale * (cell.get(f"{measure}_stderr") or 0) for cell in cells]
        style = plots.line_style(index)
        if x == "gen_length":
            handles.append(axes.errorbar(places, values, errors, elinewidth=1, **style)[0])
        else:
            width = 0.8 / len(series)
            centres = [place - 0.4 + (index + 0.5) * width for place in range(len(places))]
            handles.append(axes.bar(centres, values, width, yerr=errors, color=style["color"], zorder=2))
    if x == "gen_length":
        plots.log_axis(axes, places, "Canvas length (tokens)")
    else:
        axes.set_xticks(range(len(places)), places, rotation=30, ha="right")
        axes.set_xlabel(f"Decoding, on a canvas of {series[0][0]['gen_length']}")
    return handles


def _sampler_table(cells: Sequence[Row]) -> Table:
    settings = [cell["settings"] for cell in cells]
    rows = [[name, ", ".join(map(str, _values(settings, name)))] for name in settings[0]]
    return Table(["Flag", "Resolved values"], rows, text_columns=2)


def _values(rows: Sequence[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _place(row: Row) -> dict[str, str]:
    return {"Run": row["run"], "Decoding": row["decoding"], "Canvas": str(row["gen_length"])}


def _name(cell: Row) -> str:
    return ", ".join(filter(None, (cell["run"], cell["decoding"], f"canvas {cell['gen_length']}")))
