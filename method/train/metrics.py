"""Log a run's metrics, from sums that add up across micro-batches and processes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError
from rainbow_padding.files import write_jsonl

METRICS_FILE = "metrics.jsonl"

Tally = Mapping[str, tuple[Tensor | float, Tensor | float]]
"""A tally maps each metric's name to a sum and a count. The metric is its total sum over its total count."""


def tally_by_kind(ce: Tensor, tail: Tensor) -> Tally:
    """Sum the cross-entropy [N] by kind of token. `tail` [N] is 0 at the first <eos>, and negative before it."""
    kinds = {"content_loss": tail < 0, "eos_loss": tail == 0, "pad_loss": tail > 0}
    return {name: ((ce.detach() * kind).sum(), kind.sum()) for name, kind in kinds.items()}


def read_metrics(folder: Path, up_to_step: float = float("inf")) -> list[dict[str, Any]]:
    """Read a run's metrics.jsonl, without a last line that a kill cut short, or any that is broken."""
    path = folder / METRICS_FILE
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if line.strip() and (row := json.loads(line))["step"] <= up_to_step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            warn(f"Line {number} of {path} is broken, and is left out.")
    return rows


class MetricsLog:
    """Write metrics.jsonl, and send the same rows to a Weights & Biases `tracker` if there is one."""

    def __init__(self, folder: Path, tracker: Any) -> None:
        self.path = folder / METRICS_FILE
        self.tracker = tracker
        if tracker:
            tracker.define_metric("*", step_metric="step")

    def write(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if self.tracker:
            self.tracker.log(dict(row))

    def add_to_last_row(self, scores: Mapping[str, Any]) -> None:
        *earlier, last = read_metrics(self.path.parent)
        write_jsonl(self.path, [*earlier, {**last, **scores}])
        if self.tracker:
            self.tracker.log({"step": last["step"], **scores})


@contextmanager
def wandb_run(project: str | None, entity: str | None, **options: Any) -> Iterator[Any]:
    """Yield a Weights & Biases run, or None when there is no `project`."""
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
