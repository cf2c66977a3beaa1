"""The figure of `eval-tasks --checkpoints`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from rainbow_padding.eval.report import plots


def plot_candidates(candidates: Sequence[Mapping[str, Any]], best: int, task: str, path: Path) -> None:
    """Each validation score against the step, or against the checkpoint's place if names give no step."""
    numbers = [re.search(r"(?:step|checkpoint)-(\d+)$", candidate["model"]) for candidate in candidates]
    steps = [int(number[1]) for number in numbers if number]
    has_steps = len(steps) == len(candidates)
    x = steps if has_steps else list(range(1, len(candidates) + 1))
    with plots.figure(path, 6.4, 3.8) as figure:
        axes = figure.subplots()
        for index, name in enumerate(candidates[0]["scores"]):
            scores = [candidate["scores"][name] for candidate in candidates]
            axes.plot(x, scores, label=name, **plots.line_style(index))
        axes.axvline(x[best], color=plots.GREY, linestyle=":", label="chosen")
        axes.set_title(f"{task}: {candidates[0]['n']} validation items")
        axes.set(xlabel="step" if has_steps else "checkpoint", ylim=(-0.02, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        plots.legend(figure, *axes.get_legend_handles_labels())
