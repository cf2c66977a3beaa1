"""A study's tables, figures and page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from rainbow_padding.eval.report import plots
from rainbow_padding.eval.report.page import Section, Table, interval, number, percent, write_report
from rainbow_padding.eval.study.summary import RESULT_FILE, Cells
from rainbow_padding.eval.sweep_report import answer_table
from rainbow_padding.files import write_json

Row = Mapping[str, Any]

_HEADINGS = {
    "accuracy": ("Accuracy (%)", 100),
    "overlap": ("Word overlap (%)", 100),
    "length": ("Length (tokens)", 1),
    "forward_passes": ("Forward passes", 1),
}


def publish(folder: Path, result: Row, cells: Cells) -> None:
    write_json(folder / RESULT_FILE, result)
    sections, seeds = [], result["seeds"]
    for place, table in enumerate(result["tables"], start=1):
        figure, scores = folder / f"table{place}.png", _scores(table["rows"])
        how = (
            f"with {table['baseline_decoding']}" if table["baseline_decoding"] else "decoded in the same way"
        )
        note = f"Changes are from {table['baseline_arm']}, {how}."
        scores.show(f"{table['title']}. {note}")
        _plot(figure, table["rows"])
        sections.append(Section(table["title"], [note], figure, [scores]))
    samples = [
        (f"{arm}, {decoding}, canvas {length}", answer_table(items))
        for (arm, seed, decoding, length), (_, items) in sorted(cells.items())
        if seed == seeds[0]
    ]
    sections += [
        Section("Runs", folded=[("Commands and training times", _runs(result["runs"]))]),
        Section("Answers", [f"The first few of each cell, for seed {seeds[0]}."], folded=samples),
    ]
    covers = (
        "the training seed and the prompts" if len(seeds) > 1 else "the prompts, but not the training seed"
    )
    lead = [
        f"{result['model']} on {result['n']:,} prompts of {result['task']}, in {result['dtype']} on "
        f"{result['device']}. Seeds: {', '.join(map(str, seeds))}.",
        f"Brackets and bars are 95% intervals, which cover {covers}. None is corrected for the number of "
        "comparisons. Passes and tokens are what one answer costs.",
    ]
    write_report(folder, result["title"], lead, sections)


def _scores(rows: Sequence[Row]) -> Table:
    score = _measures(rows)[0]
    (heading, scale), lines = _HEADINGS[score], []
    for row in rows:
        by_seed = row[score]["by_seed"]
        lines.append(
            {
                "Arm": row["arm"],
                "Decoding": row["decoding"],
                "Canvas": str(row["gen_length"]),
                heading: interval(row[score], scale, ".1f"),
                "By seed": " / ".join(f"{scale * value:.0f}" for value in by_seed)
                if len(by_seed) > 1
                else "",
                "Change": interval(row[score]["change"], scale),
                "Length": "" if score == "length" else number(row["length"]["mean"]),
                "Empty %": percent(row["empty_share"]),
                "Passes": number(row["forward_passes"]["mean"]),
                "Change in passes": interval(row["forward_passes"]["change"]),
                "Tokens": f"{row['tokens_processed']['mean']:,.0f}",
            }
        )
    return Table.of(lines, text_columns=2)


def _runs(runs: Sequence[Row]) -> Table:
    rows = [
        [run["arm"], run["command"], str(run["seed"]), f"{run['steps']:,}", f"{run['training_seconds']:,.0f}"]
        for run in runs
    ]
    return Table(["Arm", "Command", "Seed", "Steps", "Seconds"], rows, text_columns=2)


def _measures(rows: Sequence[Row]) -> list[str]:
    return [name for name in _HEADINGS if rows[0][name]]


def _plot(path: Path, rows: Sequence[Row]) -> None:
    """A panel for each measure: against the canvas if there are several, or else a row for each decoding."""
    measures = _measures(rows)
    lengths, ways = (list(dict.fromkeys(row[key] for row in rows)) for key in ("gen_length", "decoding"))
    series: dict[str, list[Row]] = {}
    for row in rows:
        named_by_both = len(lengths) > 1 and len(ways) > 1
        series.setdefault(f"{row['arm']}, {row['decoding']}" if named_by_both else row["arm"], []).append(row)
    height = 3.8 if len(lengths) > 1 else 1.6 + len(ways) * (0.15 + 0.13 * len(series))
    with plots.figure(path, 10, height) as figure:
        for axes, measure in zip(
            figure.subplots(1, len(measures), sharey=len(lengths) == 1), measures, strict=True
        ):
            axes.set_title(_HEADINGS[measure][0])
            draw = _against_canvas if len(lengths) > 1 else _by_decoding
            handles = draw(axes, list(series.values()), measure)
        plots.legend(figure, handles, list(series))


def _against_canvas(axes: Axes, series: Sequence[Sequence[Row]], measure: str) -> list[Any]:
    lengths, handles = [row["gen_length"] for row in series[0]], []
    for index, rows in enumerate(series):
        nudge = 2 ** (0.25 * _offset(index, len(series)))  # so that equal scores do not hide each other
        means, errors = _bars(rows, measure)
        places = [length * nudge for length in lengths]
        handles.append(axes.errorbar(places, means, errors, elinewidth=0.8, **plots.line_style(index))[0])
    plots.log_axis(axes, lengths, "Canvas length (tokens)")
    axes.set_ylim(bottom=0)
    return handles


def _by_decoding(axes: Axes, series: Sequence[Sequence[Row]], measure: str) -> list[Any]:
    ways, handles = [plots.one_line(row["decoding"], 40) for row in series[0]], []
    for index, rows in enumerate(series):
        places = [way + 0.8 * _offset(index, len(series)) for way in range(len(ways))]
        means, errors = _bars(rows, measure)
        style = plots.line_style(index)
        handles.append(axes.errorbar(means, places, xerr=errors, elinewidth=1, linestyle="", **style)[0])
    axes.set_yticks(range(len(ways)), ways)
    axes.set_yticks([way + 0.5 for way in range(len(ways) - 1)], minor=True)
    axes.set_ylim(len(ways) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.grid(False)
    axes.grid(axis="y", which="minor")
    axes.tick_params(axis="y", which="both", length=0)
    return handles


def _offset(index: int, count: int) -> float:
    return (index + 0.5) / count - 0.5


def _bars(rows: Sequence[Row], measure: str) -> tuple[list[float], list[list[float]]]:
    """The means, and how far each interval reaches below and above."""
    scale, estimates = _HEADINGS[measure][1], [row[measure] for row in rows]
    reach = [
        [0 if one[end] is None else scale * abs(one[end] - one["mean"]) for one in estimates]
        for end in ("low", "high")
    ]
    return [scale * one["mean"] for one in estimates], reach
