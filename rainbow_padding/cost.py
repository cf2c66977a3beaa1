"""What a long command will cost: its work before it starts, and the time left once a little is measured.

A command wraps its stages in `planned`. Each stage then runs under `metered`, or is taken off by `skip`.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rainbow_padding.console import Advance, counted, duration, inform, progress

QUIET_BELOW_TOKENS = 2 * 10**6
"""Fewer tokens are a short wait, for an 8B model on a GPU or the miniature on a CPU."""
MORE_PROCESSES = "more GPUs (accelerate launch)"


@dataclass(frozen=True)
class Work:
    """These are upper bounds. A pass is one sequence's, and `tokens` are those fed to the model."""

    answers: int = 0
    passes: int = 0
    tokens: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.answers + other.answers, self.passes + other.passes, self.tokens + other.tokens)

    def __mul__(self, times: float) -> "Work":
        return Work(round(self.answers * times), round(self.passes * times), round(self.tokens * times))

    def __str__(self) -> str:
        passes = f"{in_words(self.passes)} forward passes over {in_words(self.tokens)} tokens"
        return f"{counted(self.answers, 'answer')}, in at most {passes}"


@dataclass(frozen=True)
class Shortcuts:
    """These flags shorten a command."""

    exact: Sequence[str]
    """They change no result beyond rounding."""
    inexact: Sequence[str]


@dataclass
class _Plan:
    tokens_left: int
    tokens_timed: int = 0
    seconds: float = 0


_PLAN: ContextVar[_Plan | None] = ContextVar("plan", default=None)


def announce(what: str, tokens: int, shortcuts: Shortcuts) -> None:
    """Say what a long job will do, and how to shorten it. A job of few `tokens` says nothing."""
    if tokens >= QUIET_BELOW_TOKENS:
        inform(f"Work: {what}.")
        inform(f"  Sooner, with the same results: {', '.join(shortcuts.exact)}.")
        inform(f"  Sooner, with other results: {', '.join(shortcuts.inexact)}.")


@contextmanager
def planned(work: Work, shortcuts: Shortcuts) -> Iterator[None]:
    """Announce all of a command's `work`, so that its stages can tell the time left of the whole."""
    announce(str(work), work.tokens, shortcuts)
    token = _PLAN.set(_Plan(work.tokens))
    try:
        yield
    finally:
        _PLAN.reset(token)


def skip(work: Work) -> None:
    """Take work off the plan, since its results were found on disk."""
    if plan := _PLAN.get():
        plan.tokens_left -= work.tokens


@contextmanager
def metered(label: str, items: int, work: Work) -> Iterator[Advance]:
    """Show `progress` over this process's `items` of a stage. `work` is that of all the processes."""
    plan = _PLAN.get() or _Plan(work.tokens)
    began = time.monotonic()
    done = 0
    with progress(label, items) as show:

        def advance(amount: int = 1, under_way: float = 0) -> None:
            nonlocal done
            done += amount
            tokens = work.tokens * (done + under_way) / items
            note = ""
            if tokens and plan.tokens_left > work.tokens:
                pace = (plan.seconds + time.monotonic() - began) / (plan.tokens_timed + tokens)
                note = f"all decoding ends in about {duration(pace * (plan.tokens_left - tokens))}"
            show(amount, note, under_way)

        yield advance
    plan.tokens_left -= work.tokens
    plan.tokens_timed += work.tokens
    plan.seconds += time.monotonic() - began


def in_words(count: int) -> str:
    for name, size in (("trillion", 10**12), ("billion", 10**9), ("million", 10**6)):
        if count >= size:
            return f"{count / size:,.1f} {name}"
    return f"{count:,}"


def in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
