"""The look that all figures share. It leaves pyplot and its global state alone, and needs no screen."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from rainbow_padding.console import RAINBOW, printable
from rainbow_padding.files import atomic

INK, GREY = "#1c2024", "#8b8d98"
_COLOURS = tuple(RAINBOW[index] for index in (0, 4, 3, 6, 2, 5, 1))
_MARKERS = "osD^v"
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # a $ in a label or an answer is a dollar sign
    "text.usetex": False,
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


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of that many inches, and save it as a PNG file."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the same text in full
        canvas = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1))
        yield canvas
        with atomic(path) as scratch:
            canvas.savefig(scratch, format="png", dpi=150)


def line_style(index: int) -> dict[str, Any]:
    """Markers differ too, so that lines can be told apart without colour."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def log_axis(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(label)


def legend(canvas: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """One legend under all panels, in as many columns as fit."""
    names = [one_line(label, 90) for label in labels]
    columns = max(1, int(11 * canvas.get_figwidth()) // (max(map(len, names)) + 8))
    canvas.legend(handles, names, loc="outside lower center", ncols=min(columns, len(names)))


def one_line(text: str, limit: int) -> str:
    text = printable(" ".join(text.split())).encode(errors="replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"
