"""These are the look that all figures share, and the charts of scores. They leave pyplot alone, and need no screen."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from rainbow_padding.console import RAINBOW, printable
from rainbow_padding.eval.report.page import Result, distinct
from rainbow_padding.files import atomic

INK = "#1c2024"
GREY = "#8b8d98"
MEASURES = {
    "accuracy": ("Accuracy (%)", 100),
    "score": ("Score (x100)", 100),
    "overlap": ("Word overlap (%)", 100),
    "perplexity": ("Perplexity", 1),
    "repetition": ("Repeats (%)", 100),
    "length": ("Length (tokens)", 1),
    "empty_share": ("Empty answers (%)", 100),
    "out_of_canvas_share": ("Cut off (%)", 100),
    "forward_passes": ("Forward passes", 1),
    "tokens_processed": ("Tokens fed", 1),
}
"""Each measure has a heading and a scale."""
_COLOURS = tuple(RAINBOW[index] for index in (0, 4, 3, 6, 2, 5, 1))
_MARKERS = "osD^vPX*"
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # a $ in a label or an answer is a dollar sign
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType: many venues refuse Type 3, the default
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8e8ec",
    "legend.frameon": False,
    "lines.linewidth": 2,
    "lines.markersize": 5,
}

Series = Sequence[Sequence[Result]]
"""A series has the rows of each line in a panel."""


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of that many inches, and save it as a PNG file and, beside that, a PDF."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the same text in full
        canvas = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1))
        yield canvas
        with atomic(path) as scratch:
            canvas.savefig(scratch, format="png", dpi=150)
        _save_pdf(canvas, path.with_suffix(".pdf"))


def _save_pdf(canvas: Figure, path: Path) -> None:
    canvas.set_layout_engine("none")  # saving the PNG has laid it out
    with atomic(path) as scratch:
        canvas.savefig(scratch, format="pdf", dpi=300, metadata={"CreationDate": None})


def error_bar_chart(path: Path, rows: Sequence[Result], measures: Sequence[str]) -> None:
    """Draw a panel for each measure. A row has an `arm`, a `decoding`, a `gen_length` and an Interval for each.

    Lines run across the canvases: one for each arm, in a row of panels for each decoding, or for a lone arm one
    for each decoding. On a lone canvas, the decodings stand one below the other.
    """
    arms, decodings, lengths = (distinct(rows, key) for key in ("arm", "decoding", "gen_length"))
    if len(lengths) == 1:
        line = "arm"
        facet = "gen_length"
        draw = _by_decoding
        height = 1.6 + len(decodings) * (0.15 + 0.13 * len(arms))
    else:
        line = "decoding" if len(arms) == 1 < len(decodings) else "arm"
        facet = "arm" if line == "decoding" else "decoding"
        draw = _against_canvas
        height = 0.6 + 3 * len(distinct(rows, facet))
    lines = distinct(rows, line)
    facets = distinct(rows, facet)
    with figure(path, 9, height) as canvas:
        panels = canvas.subplots(len(facets), len(measures), squeeze=False, sharey=len(lengths) == 1 or "col")
        for panel_row, value in zip(panels, facets, strict=True):
            series = [[row for row in rows if (row[facet], row[line]) == (value, name)] for name in lines]
            for axes, measure in zip(panel_row, measures, strict=True):
                axes.set_title(MEASURES[measure][0])
                draw(axes, series, measure, _axis_limits(rows, measure))
            if len(facets) > 1:
                panel_row[0].set_ylabel(one_line(value, 25), fontweight="bold")
        legend(canvas, [bars[0] for bars in panels[0, 0].containers], lines)


def cost_chart(path: Path, rows: Sequence[Result], measure: str) -> None:
    """Draw `measure` against what an answer costs. A colour is an arm, and a shape a decoding."""
    arms = distinct(rows, "arm")
    markers = {
        decoding: line_style(index)["marker"] for index, decoding in enumerate(distinct(rows, "decoding"))
    }
    costs = {"forward_passes": "Forward passes an answer", "tokens_processed": "Tokens fed an answer"}
    with figure(path, 9, 4.6) as canvas:
        for axes, (cost, label) in zip(canvas.subplots(1, 2, sharey=True), costs.items(), strict=True):
            for row in rows:
                style = line_style(arms.index(row["arm"])) | {"marker": markers[row["decoding"]]}
                axes.errorbar([row[cost]["mean"]], *_bars([row], measure), elinewidth=0.6, ms=7, **style)
            axes.set(title=MEASURES[measure][0], xlabel=label, ylim=_axis_limits(rows, measure))
            axes.set_xlim(left=0)
        colours = [Line2D([], [], color=line_style(index)["color"]) for index in range(len(arms))]
        shapes = [Line2D([], [], linestyle="", color=INK, marker=marker) for marker in markers.values()]
        legend(canvas, [*colours, *shapes], [*arms, *markers])


def _against_canvas(axes: Axes, series: Series, measure: str, limits: tuple[float, float]) -> None:
    for index, rows in enumerate(series):
        nudge = 2 ** (0.08 * _offset(index, len(series)))  # so that equal scores do not hide each other
        places = [row["gen_length"] * nudge for row in rows]
        axes.errorbar(places, *_bars(rows, measure), elinewidth=1, **line_style(index))
    log_axis(axes, distinct(series[0], "gen_length"), "Canvas length (tokens)")
    axes.set_ylim(limits)


def _by_decoding(axes: Axes, series: Series, measure: str, limits: tuple[float, float]) -> None:
    decodings = [one_line(row["decoding"], 40) for row in series[0]]
    for index, rows in enumerate(series):
        places = [place + 0.8 * _offset(index, len(series)) for place in range(len(decodings))]
        means, errors = _bars(rows, measure)
        axes.errorbar(means, places, xerr=errors, elinewidth=1, linestyle="", **line_style(index))
    axes.set_yticks(range(len(decodings)), decodings)
    axes.set_yticks([place + 0.5 for place in range(len(decodings) - 1)], minor=True)
    axes.set_xlabel(f"on a canvas of {series[0][0]['gen_length']}")
    axes.set(xlim=limits, ylim=(len(decodings) - 0.5, -0.5))
    axes.grid(False)
    axes.grid(axis="y", which="minor")
    axes.tick_params(axis="y", which="both", length=0)


def _offset(index: int, count: int) -> float:
    return (index + 0.5) / count - 0.5


def _bars(rows: Sequence[Result], measure: str) -> tuple[Any, Any]:
    """Return the means [N], and how far each interval reaches below and above [2, N]. A missing end is no bar."""
    values = np.array([[row[measure][key] for row in rows] for key in ("mean", "low", "high")], dtype=float)
    values *= MEASURES[measure][1]
    return values[0], np.nan_to_num(abs(values[1:] - values[0]))


def _axis_limits(rows: Sequence[Result], measure: str) -> tuple[float, float]:
    highest = MEASURES[measure][1] * max(row[measure]["high"] or row[measure]["mean"] for row in rows)
    is_share = measure in ("accuracy", "overlap", "empty_share") or (measure == "score" and highest <= 100)
    top = 100 if is_share else max(1, 1.08 * highest)
    return -0.03 * top, 1.03 * top


def line_style(index: int) -> dict[str, Any]:
    """Return a line's colour and marker. The marker tells lines apart without colour."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def log_axis(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(label)


def legend(canvas: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put one legend under all panels, in as many columns as fit."""
    names = [one_line(label, 90) for label in labels]
    columns = max(1, int(11 * canvas.get_figwidth()) // (max(map(len, names)) + 8))
    canvas.legend(handles, names, loc="outside lower center", ncols=min(columns, len(names)))


def one_line(text: str, limit: int) -> str:
    text = printable(" ".join(text.split())).encode(errors="replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"
