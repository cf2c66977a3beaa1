"""--plan_for adds up a job's fit, disk and hours on rented cards. Each stage is priced in `method/cost_model.py`."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rainbow_padding.console import duration, say
from rainbow_padding.cost import in_units
from rainbow_padding.errors import require
from rainbow_padding.flags import flatten

FACTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
SLOWEST = 1.6
"""A real card is likely to be 1.2 to 1.4 times slower than the cost model, and cards wait for each other."""
ASSUMED_ERROR = 1.25


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    dry_run: bool = False
    """Check the flags and print the plan. Nothing is trained or decoded, and no weights or corpora are fetched."""
    plan_for: str | None = None
    """A dry run that estimates the fit, disk and hours on rented cards, such as 4xH100 or A100-80."""


def recorded_flags(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in flatten(settings).items() if name != "plan_for"}


@dataclass
class Budget:
    card: dict[str, Any]
    count: int
    stages: list[list[float]] = field(default_factory=list)
    """Each has the least and the most seconds that one card would need for it."""
    files: dict[str, int] = field(default_factory=dict)
    misfits: set[str] = field(default_factory=set)
    assumptions: set[str] = field(default_factory=set)


BUDGET: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def budgeting(plan_for: str) -> Iterator[None]:
    """Collect the stages of a dry run, and print the estimate."""
    count, name = re.findall(r"(?:([1-9]\d*)X)?(.*)", plan_for.upper())[0]
    cards = FACTS["cards"]
    require(name in cards, f"--plan_for {plan_for} is not like 4xH100. The cards are {', '.join(cards)}.")
    budget = Budget(cards[name], int(count or 1))
    token = BUDGET.set(budget)
    try:
        yield
    finally:
        BUDGET.reset(token)
    error = ASSUMED_ERROR if budget.assumptions else 1
    least = sum(stage[0] for stage in budget.stages) / error
    most = sum(stage[1] for stage in budget.stages) * error * SLOWEST
    say(f"\nEstimate for {budget.count} x {name}. It comes from a cost model, and is no measurement.")
    say(f"  Fits: {' '.join(['no.', *sorted(budget.misfits)]) if budget.misfits else 'yes.'}")
    say(f"  Disk: about {in_units(sum(budget.files.values()))}, for weights and checkpoints.")
    say(f"  GPU-hours: {least / 3600:,.2f} to {most / 3600:,.2f}.")
    say(f"  Wall time: {duration(least / budget.count)} to {duration(most / budget.count)}, loading aside.")
    for assumption in sorted(budget.assumptions):
        say(f"  Assumed: {assumption}.")


def assume(assumption: str) -> bool:
    """Tell whether a budget is being made. If so, it will state the `assumption`, and widen its range."""
    if budget := BUDGET.get():
        budget.assumptions.add(assumption)
    return budget is not None


def planned_processes(launched: int) -> int:
    return budget.count if (budget := BUDGET.get()) else launched


def typical_splits(hub_id: str | None) -> dict[str, list[dict[str, Any]]]:
    """Return stand-ins for the rows of a known data set, if a budget is being made."""
    data = FACTS["data"].get(hub_id)
    if not (
        data and assume(f"rows of typical length for {hub_id}, where --data_dir would give the real ones")
    ):
        return {}
    row = re.sub(r"<(\d+)>", lambda match: " word" * int(match[1]), data["row"])
    return {
        split: [json.loads(row.replace("ID", f"{split} {number}")) for number in range(count)]
        for split, count in data["splits"].items()
    }
