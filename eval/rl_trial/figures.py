"""The trial's two plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, PercentFormatter

from rainbow_padding.eval.report.plots import figure, legend, line_style

SMOOTHING = 10
Metrics = Sequence[Mapping[str, Any]]


def reward(curves: Mapping[str, Sequence[Metrics]], path: Path) -> None:
    """A line for each seed of each method."""
    with figure(path, 9, 3.8) as canvas:
        training, validation = canvas.subplots(1, 2, sharex=True)
        handles = []
        for index, runs in enumerate(curves.values()):
            style = line_style(index) | {"linewidth": 1.2}
            for rows in runs:
                x, y = (_smooth([row[name] for row in rows]) for name in ("forward_passes", "reward"))
                training.plot(x, y, **style, markevery=[-1])
                validated = [
                    (row["forward_passes"], row["val_accuracy"]) for row in rows if "val_accuracy" in row
                ]
                (line,) = validation.plot(*zip(*validated, strict=True), **style)
            handles.append(line)
        training.set_title(f"Training reward (mean of {SMOOTHING} steps)")
        validation.set_title("Validation puzzles solved")
        validation.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (training, validation):
            axes.set_xlabel("forward passes, of one sequence each")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        legend(canvas, handles, list(curves))


def likelihood_error(errors: Mapping[int, float], path: Path) -> None:
    with figure(path, 5.5, 3.2) as canvas:
        axes = canvas.subplots()
        axes.plot(list(errors), list(errors.values()), **line_style(1), clip_on=False)
        axes.set_title("StepMerge's error in log-probability")
        axes.set(
            xlabel="segments N", ylabel="mean absolute error (nats a token)", xticks=list(errors), ylim=0
        )


def _smooth(values: Sequence[float]) -> Any:
    return np.convolve(values, np.ones(SMOOTHING) / SMOOTHING, mode="valid")
