"""Runs side by side: a row for each, with what sets its training apart and its score on every canvas."""

from collections.abc import Mapping, Sequence
from typing import Any

from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.report.page import Result, distinct, without_folders
from rainbow_padding.eval.report.tables import Entry, Table, number
from rainbow_padding.flags import flatten
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.run_folder import MANIFEST_FILE, step_of
from rainbow_padding.method.train.settings import FREE_FLAGS
from rainbow_padding.models.record import list_checkpoints

_MEASURES = {
    "accuracy": ("Accuracy in %", 100),
    "overlap": ("Word overlap in %", 100),
    "mean_length": ("Length in tokens", 1),
}
_SETTINGS = {"sft": SFTSettings, "any-order-sft": AnyOrderSFTSettings, "rl": RLSettings}
_NOT_COMPARED = FREE_FLAGS | {"model_type", "model_path"}
"""The steps stand for the budget, and the base's name for its two flags."""


def training_of(model: Model) -> dict[str, Any]:
    """Return what a model's run.json says of its training. Of an adapter without one, only the base is known."""
    spec = model.spec
    run = spec.run
    facts: dict[str, Any] = {"base": spec.model_type or spec.source}
    if not (spec.adapter and (kind := _SETTINGS.get(run.get("command", "")))):
        if "padding" in run:  # an export
            return facts | model.padding.flags()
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
    key = next(key for key in _MEASURES if cells[0][key] is not None)
    heading, scale = _MEASURES[key]
    names = differences([*trainings.values()])
    rows: dict[tuple[str, str], dict[str, Entry]] = {
        (run, decoding): {"Run": run, "Decoding": decoding}
        | {name: _text(trainings[run].get(name)) for name in names}
        for decoding in distinct(cells, "decoding")
        for run in distinct(cells, "run")
    }
    for cell in cells:
        score = number(cell[key], cell.get(f"{key}_stderr"), scale)
        rows[cell["run"], cell["decoding"]][f"Canvas {cell['gen_length']}"] = score
    return heading, Table.of([*rows.values()], text_columns=2 + len(names), name="runs")


def _text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return "" if value is None else without_folders(str(value))
