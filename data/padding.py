"""A padding scheme says what follows an answer on the canvas. Importing this file does not import torch.

    eos      answer  <eos> <eos>   <eos>   <eos> ...                 ordinary instruction tuning
    rainbow  answer  <eos> <pad_0> <pad_1> ... <pad_K-1> <pad_0> ... arXiv 2510.03680
    random   answer  <eos> <pad_4> <pad_4> <pad_1> ...               that paper's ablation
    void     answer  <eos> <pad_0> <pad_0> <pad_0> ...               arXiv 2606.17999

Void's tail is Rainbow's at K = 1. It differs in turning on --always_mask_eos and --ban_pads.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from rainbow_padding.errors import UserError, require, require_at_least
from rainbow_padding.extensions import check_name, identity, look_up, python_file, short_name
from rainbow_padding.models.record import read_run

if TYPE_CHECKING:
    from rainbow_padding.models.spec import ModelSpec

Ids = tuple[int, ...]
TRIAL_LENGTHS = (*range(1, 130), 1000, 4096)


@dataclass(frozen=True)
class Tail:
    """A scheme may be a function of this, which returns `length` tokens: `eos`, then any of `eos` and `pads`."""

    eos: int
    pads: Ids
    length: int
    start: int
    """This is the position of the first <eos>, counted from the prompt's first token."""
    answer: Ids
    rng: random.Random


@dataclass(frozen=True)
class SchemeRule:
    """This rule says what follows the first <eos>."""

    description: str = "one <eos>, then a pattern of {ids}"
    """In this text, {ids} stands for the pads."""
    period: Callable[[Ids], Ids] = tuple
    """This maps the K pads to the sequence that repeats after <eos>."""
    is_random: bool = False
    """Each slot draws from the period, instead of following it."""
    pad_num: int | None = None
    """The scheme takes this K and no other."""
    fewest_pads: int = 0
    is_void: bool = False
    """The model never reads <eos> and never writes a pad: the default of --always_mask_eos and --ban_pads."""
    function: Callable[[Tail], Iterable[int]] | None = None
    """This makes each whole tail, instead of `period`."""


SCHEMES = {
    "eos": SchemeRule("<eos> throughout", pad_num=0),
    "rainbow": SchemeRule("one <eos>, then the cycle {ids}"),
    "random": SchemeRule("one <eos>, then random draws from {ids}", is_random=True, fewest_pads=2),
    "void": SchemeRule("one <eos>, then Void's pad {ids[0]}", pad_num=1, is_void=True),
}
Canvas = Literal["paper", "fixed", "grouped", "random", "void"]
"""This rule says how far a tail goes. `PaddingCollator.widths` applies it."""

PAPER_PAD_NUM = 7
UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class PaddingSettings:
    """Choose what follows an answer. A run remembers its padding."""

    scheme: str | None = None
    """After one <eos> come: more of it (eos), a cycle of pads (rainbow), random pads (random), Void's one pad (void),
    or your FILE.py:NAME. Default: the run's own, and rainbow for a new run or with --pad_num."""
    pad_num: int | None = None
    """K is the number of distinct pads; 0 pads with <eos>. Default: the run's own, and 7 for a new run."""
    pad_ids: tuple[str, ...] = ()
    """List the pads' token ids, or give `paper` for the authors' ids. Default: the model's first unused ids."""

    def __post_init__(self) -> None:
        require_at_least(0, pad_num=self.pad_num)
        check_name(SCHEMES, self.scheme or "rainbow", "--scheme")
        if self.scheme in SCHEMES and self.pad_num is not None:
            _check_count(self.scheme, SCHEMES[self.scheme], self.pad_num)


@dataclass(frozen=True)
class Pattern:
    """This is a rule applied to its pads. A run stores that of a user's scheme, and so decodes without its file."""

    period: Ids | None
    """This is None for a function whose tails are no fixed cycle."""
    is_random: bool
    is_void: bool
    description: str


@dataclass(frozen=True)
class Padding:
    """A tail is one `eos`, then `pad_ids` as the `scheme` orders them. A rainbow of no pads is the `eos` scheme."""

    eos: int
    pad_ids: tuple[int, ...] = ()
    scheme: str = "rainbow"
    own_pattern: Pattern | None = None
    """This is set for a scheme that is FILE.py:NAME."""
    _function: ClassVar[Any] = None
    """A scheme that is a function sets this. It is no field, since a run does not store it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pad_ids", tuple(self.pad_ids))
        require(
            len({self.eos, *self.pad_ids}) == 1 + len(self.pad_ids),
            f"The pad ids {list(self.pad_ids)} must differ from each other and from <eos> ({self.eos}).",
        )
        if self.own_pattern is None:
            pattern = _apply(self.scheme, self.eos, self.pad_ids)
            if python_file(self.scheme):
                object.__setattr__(self, "_function", _rule(self.scheme).function)
                object.__setattr__(self, "own_pattern", pattern)
                object.__setattr__(self, "scheme", identity(self.scheme))
            elif not self.pad_ids:
                object.__setattr__(self, "scheme", "eos")

    @cached_property
    def _pattern(self) -> Pattern:
        return self.own_pattern or _apply(self.scheme, self.eos, self.pad_ids)

    @property
    def min_tail_length(self) -> int:
        """Count the slots that <eos> and one cycle take."""
        return 1 + len(self.pad_ids if self._pattern.period is None else self._pattern.period)

    @property
    def is_cycle(self) -> bool:
        """Tell whether the same `repeated_ids` are known to follow <eos>, whatever the answer and the canvas."""
        return self.is_known and self._pattern.period is not None

    @property
    def repeated_ids(self) -> Ids:
        """Return the ids that repeat after the first <eos>."""
        return self._pattern.period or (self.eos,)

    @property
    def is_void(self) -> bool:
        return self._pattern.is_void

    @property
    def is_known(self) -> bool:
        """Tell whether a record or a flag gave this padding. An unknown one must not be written on a canvas."""
        return self.scheme != UNKNOWN

    def tail(self, length: int, key: str = "", answer: Sequence[int] = (), start: int = 0) -> list[int]:
        """Return the `length` tokens that follow `answer`, from position `start`. `key` fixes any random draws."""
        if self._function and length > 0:
            tail = Tail(self.eos, self.pad_ids, length, start, tuple(answer), random.Random(key))
            return _call(self._function, tail)
        self.require_writable()
        is_random = self._pattern.is_random
        pads = random.Random(key).choices(self.repeated_ids, k=length) if is_random else self.repeated_ids
        return list(islice(chain([self.eos], cycle(pads)), length))

    def require_writable(self) -> None:
        """Refuse a run's padding whose function was not given again, since no tail can be made without it."""
        require(
            self._function or self._pattern.period is not None,
            f"The model's padding is a function, which a run does not store. Give it as --scheme ({self.scheme}).",
        )

    def describe(self) -> str:
        return self._pattern.description

    def flags(self) -> dict[str, Any]:
        """Return the flags that ask for this very padding, less the path of a user's scheme, which it lacks."""
        if not self.is_known:
            return {}
        pads = {"pad_num": len(self.pad_ids), "pad_ids": [*map(str, self.pad_ids)]}
        return pads if self.own_pattern else {"scheme": self.scheme, **pads}

    @classmethod
    def recorded(cls, spec: ModelSpec) -> Padding | None:
        """Return the padding of the model's run, if it has one."""
        record = spec.run.get("padding")
        if not record or record.get("scheme") == UNKNOWN:
            return None
        stored = record.get("own_pattern")
        if stored and stored["period"] is not None:
            stored = stored | {"period": tuple(stored["period"])}
        pattern = Pattern(**stored) if stored else None
        return cls(spec.tokens.eos, record["pad_ids"], record.get("scheme", "rainbow"), pattern)

    @classmethod
    def for_model(
        cls, spec: ModelSpec, settings: PaddingSettings, default_count: int = PAPER_PAD_NUM
    ) -> Padding:
        """Return the padding that `settings` ask for; failing that, the run's; failing that, `default_count` pads."""
        recorded = cls.recorded(spec)
        eos = spec.tokens.eos
        if settings == PaddingSettings():
            return recorded or cls(eos, _choose_ids(spec, (), None, default_count))
        scheme = settings.scheme or "rainbow"
        count = settings.pad_num if settings.pad_num is not None else _rule(scheme).pad_num
        if recorded and not settings.pad_ids:
            # The run's pads are reused if there are as many as --pad_num or, without that flag, enough for a cycle.
            can_reuse = len(recorded.pad_ids) > 1 if count is None else len(recorded.pad_ids) == count
            if can_reuse:
                return cls(eos, recorded.pad_ids, scheme)
        return cls(eos, _choose_ids(spec, settings.pad_ids, count, default_count or PAPER_PAD_NUM), scheme)

    @classmethod
    def for_decoding(cls, spec: ModelSpec, settings: PaddingSettings | None = None) -> Padding:
        """Return the padding that the model was trained with. `settings` may supply it, but not contradict it.

        With no record and no flags, a whole model pads with <eos>, and an adapter's padding is unknown.
        """
        settings = settings or PaddingSettings()
        # With no record beside an adapter, `spec.run` is its base's, which says nothing of the adapter.
        is_bare = spec.adapter and not read_run(spec.adapter) and spec.run == read_run(spec.folder)
        if not is_bare and (recorded := cls.recorded(spec)):
            _require_agreement(recorded, settings, spec)
            return recorded
        is_unknown = (is_bare or spec.run.get("padding")) and not spec.has_published_adapter
        if is_unknown and settings == PaddingSettings():
            return cls(spec.tokens.eos, (), UNKNOWN, Pattern((), False, False, UNKNOWN))
        return cls.for_model(spec, settings, PAPER_PAD_NUM if spec.has_published_adapter else 0)


def _require_agreement(recorded: Padding, settings: PaddingSettings, spec: ModelSpec) -> None:
    count = len(recorded.pad_ids)
    scheme = "eos" if settings.pad_num == 0 else identity(settings.scheme or recorded.scheme)
    pad_ids = _choose_ids(spec, settings.pad_ids, None, count) if settings.pad_ids else recorded.pad_ids
    agreements = {
        "--pad_num": settings.pad_num in (None, count),
        "--pad_ids": pad_ids == recorded.pad_ids,
        "--scheme": scheme == recorded.scheme,
    }
    for flag, agrees in agreements.items():
        require(agrees, f"{flag} contradicts the run, whose padding is {recorded.describe()}. Leave it out.")


def _rule(scheme: str) -> SchemeRule:
    entry: Any = look_up(SCHEMES, scheme, "--scheme", object)
    if callable(entry):
        return SchemeRule(f"one <eos>, then {short_name(scheme)} with {{ids}}", function=entry)
    require(isinstance(entry, SchemeRule), f"--scheme {scheme} names neither a function nor a SchemeRule.")
    return cast(SchemeRule, entry)


def _apply(scheme: str, eos: int, ids: Ids) -> Pattern:
    rule = _rule(scheme)
    _check_count(scheme, rule, len(ids))
    period = tuple(rule.period(ids))
    require(
        {*period} <= {*ids},
        f"The period of --scheme {scheme} must be made of its pads, {ids}, but is {period}.",
    )
    repeated = _find_period(rule.function, eos, ids) if rule.function else period
    return Pattern(repeated, rule.is_random, rule.is_void, rule.description.format(ids=list(ids)))


def _call(function: Callable[[Tail], Iterable[int]], tail: Any) -> list[int]:
    """Return the tokens that a user's function gives for a tail, or refuse them."""
    what = f"The function of --scheme, for a tail of length {tail.length},"
    try:
        tokens = [*map(operator.index, islice(function(tail), tail.length + 1))]
    except Exception as error:  # users' code may raise anything
        raise UserError(f"{what} gave no list of token ids: {error!r}.") from error
    require(len(tokens) == tail.length, f"{what} must return exactly that many tokens, with its <eos>.")
    require(tokens[0] == tail.eos, f"{what} must begin with tail.eos, which ends the answer.")
    require({*tokens} <= {tail.eos, *tail.pads}, f"{what} may use only tail.eos and tail.pads.")
    return tokens


def _find_period(function: Callable[[Tail], Iterable[int]], eos: int, pads: Ids) -> Ids | None:
    """Try a user's function out. Return the cycle that follows every <eos> of every tail, if there is one."""
    for length in TRIAL_LENGTHS:
        twins = (Tail(eos, pads, length, 40, tuple(range(30)), random.Random(0)) for _ in range(2))
        first, second = (_call(function, tail) for tail in twins)
        require(first == second, "The function of --scheme is not repeatable. Draw from tail.rng alone.")
    try:  # a function that reads the position, the answer or the generator fails here
        tails = [_call(function, SimpleNamespace(eos=eos, pads=pads, length=n))[1:] for n in TRIAL_LENGTHS]
    except UserError:
        return None
    longest = tails[-1]
    size = next(size for size in range(1, len(longest) + 1) if longest[size:] == longest[:-size])
    is_cycle = 4 * size < len(longest) and all(tail == longest[: len(tail)] for tail in tails)
    return tuple(longest[:size]) if is_cycle and eos not in longest[: size - 1] else None


def _check_count(scheme: str, rule: SchemeRule, count: int) -> None:
    if rule.pad_num not in (None, count):
        raise UserError(f"--scheme {scheme} goes with --pad_num {rule.pad_num}, not {count}.")
    if count < rule.fewest_pads:
        raise UserError(f"--scheme {scheme} needs {rule.fewest_pads} or more pads, not {count}.")


def _choose_ids(spec: ModelSpec, words: tuple[str, ...], count: int | None, default: int) -> tuple[int, ...]:
    """Choose the pads. `words` are those of --pad_ids, and `count` is how many ids there must be."""
    if words in ((), ("paper",)):
        pool = spec.family.paper_pad_ids if words else spec.tokens.free
        count = default if count is None else count
        require(
            count <= len(pool),
            f"--pad_num {count} needs more pad ids than the {len(pool)} "
            f"{'that the paper lists' if words else 'that are free'} for {spec.name}. "
            "Lower --pad_num, or list ids with --pad_ids.",
        )
        ids = pool[:count]
    else:
        text = " ".join(map(str, words))
        numbers = text.strip("[]()").replace(",", " ").split()
        is_listed = all(number.removeprefix("-").isdecimal() for number in numbers)
        require(is_listed, f"--pad_ids takes token ids or the word paper, not {text!r}.")
        ids = tuple(map(int, numbers))
        require(count in (None, len(ids)), f"--pad_ids lists {len(ids)} ids, but --pad_num is {count}.")
    for pad in ids:
        require(0 <= pad < spec.rows, f"--pad_ids: {spec.name} has ids 0 to {spec.rows - 1}, not {pad}.")
        require(
            pad not in (spec.tokens.mask, *spec.tokens.stops),
            f"--pad_ids: {pad} is the mask or an end token of {spec.name}.",
        )
    return ids
