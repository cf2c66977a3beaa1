"""Runs side by side: a row for each, with what sets its training apart and its score on every canvas."""

from collections.abc import Mapping, Sequence
from typing import Any

from rainbow_padding.eval.report.page import Result, distinct, number
from rainbow_padding.eval.report.tables import Table
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.flags import flatten
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.run_folder import MANIFEST_FILE, step_of
from rainbow_padding.method.train.settings import FREE_FLAGS
from rainbow_padding.models.record import list_checkpoints

_SETTINGS = {"sft": SFTSettings, "any-order-sft": AnyOrderSFTSettings, "rl": RLSettings}
_NOT_COMPARED = FREE_FLAGS | {"model_type", "model_path"}
"""The steps stand for the budget, and the base's name for its two flags."""


def training_of(arm: Arm) -> dict[str, Any]:
    """What a model's run.json says of its training. Of an adapter without one, only the base is known."""
    spec, run = arm.spec, arm.spec.run
    facts: dict[str, Any] = {"base": spec.model_type or spec.source}
    if not (spec.adapter and (kind := _SETTINGS.get(run.get("command", "")))):
        if "padding" in run:  # an export
            return facts | arm.padding.flags()
        return facts if spec.adapter else facts | {"steps_trained": 0}
    newest = [spec.adapter, *list_checkpoints(spec.adapter)][-1]
    flags = flatten(kind()) | run.get("settings", {})  # a flag that is newer than the run was at its default
    return facts | {
        "command": run["command"],
        "steps_trained": step_of(newest) if (newest / MANIFEST_FILE).exists() else run.get("total_steps"),
        **{name: value for name, value in flags.items() if name not in _NOT_COMPARED},
        "data_fingerprint": run.get("data", {}).get("fingerprint"),
    }


def differences(trainings: Sequence[Result]) -> list[str]:
    """The facts that differ among the runs that have them, less those that follow from another."""
    values = {
        name: {str(training[name]) for training in trainings if name in training}
        for training in trainings
        for name in training
    }
    names = [name for name, some in values.items() if len(some) > 1]
    implied = {"pad_ids"} if "pad_num" in names else set()
    sources = {"data", "task", "data_dir", "train_data"}
    if "data_fingerprint" not in names:  # the same rows, wherever they lay
        implied |= sources - {"task"}
    elif sources.intersection(names):
        implied.add("data_fingerprint")
    return [name for name in names if name not in implied]


def runs_table(cells: Sequence[Result], trainings: Mapping[str, Result]) -> tuple[str, Table]:
    """The best measure that the cells have, and its table. `trainings` has `training_of` each run."""
    measure, key, scale = "Length in tokens", "mean_length", 1
    if cells[0]["accuracy"] is not None:
        measure, key, scale = "Accuracy in %", "accuracy", 100
    elif cells[0]["overlap"] is not None:
        measure, key, scale = "Word overlap in %", "overlap", 100
    names = differences([*trainings.values()])
    rows = {
        (run, decoding): {"Run": run, "Decoding": decoding}
        | {name: _text(trainings[run].get(name)) for name in names}
        for decoding in distinct(cells, "decoding")
        for run in distinct(cells, "run")
    }
    for cell in cells:
        score = number(cell[key], cell.get(f"{key}_stderr"), scale)
        rows[cell["run"], cell["decoding"]][f"Canvas {cell['gen_length']}"] = score
    return measure, Table.of([*rows.values()], text_columns=2 + len(names), name="runs")


def _text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return "" if value is None else str(value)
