"""What a run logs: sums that add up across micro-batches and processes, and where they are written."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError
from rainbow_padding.files import write_jsonl

METRICS_FILE = "metrics.jsonl"

Amount = Tensor | float
Tally = Mapping[str, tuple[Amount, Amount]]
"""Name -> (sum, count). A metric is its total sum over its total count."""


def means(tallies: Iterable[Tally]) -> dict[str, float]:
    """A metric whose count is zero is left out."""
    totals: dict[str, tuple[float, float]] = {}
    for tally in tallies:
        for name, (amount, count) in tally.items():
            before = totals.get(name, (0.0, 0.0))
            totals[name] = before[0] + float(amount), before[1] + float(count)
    return {name: amount / count for name, (amount, count) in totals.items() if count}


def as_floats(tally: Tally) -> Tally:
    return {name: (float(amount), float(count)) for name, (amount, count) in tally.items()}


def read_metrics(folder: Path, up_to_step: float = float("inf")) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl, without a last line that a kill cut short, or any that is broken."""
    path, rows = folder / METRICS_FILE, []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if line.strip() and (row := json.loads(line))["step"] <= up_to_step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            warn(f"Line {number} of {path} is broken, and is left out.")
    return rows


def write_metrics(folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_jsonl(folder / METRICS_FILE, rows)


class MetricsLog:
    """Appends to metrics.jsonl, and to Weights & Biases if the run asks for it."""

    def __init__(self, folder: Path, tracker: Any) -> None:
        self.path, self.tracker = folder / METRICS_FILE, tracker

    def write(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if self.tracker:
            self.tracker.log(dict(row))

    def add_to_last_row(self, scores: Mapping[str, Any]) -> None:
        *earlier, last = read_metrics(self.path.parent)
        write_metrics(self.path.parent, [*earlier, {**last, **scores}])
        if self.tracker:
            self.tracker.log({"step": last["step"], **scores})


@contextmanager
def wandb_run(project: str | None, entity: str | None, **options: Any) -> Iterator[Any]:
    """A Weights & Biases run, or None when there is no `project`."""
    if not project:
        yield None
        return
    import wandb  # slow to import, and seldom needed

    try:
        tracker = wandb.init(project=project, entity=entity, **options)
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with tracker:
        yield tracker
