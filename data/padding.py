"""Padding schemes: what follows an answer on the canvas. Importing this file does not import torch.

    eos      answer  <eos> <eos>   <eos>   <eos> ...                 ordinary instruction tuning
    rainbow  answer  <eos> <pad_0> <pad_1> ... <pad_K-1> <pad_0> ... arXiv 2510.03680
    random   answer  <eos> <pad_4> <pad_4> <pad_1> ...               that paper's ablation
    void     answer  <eos> <pad_0> <pad_0> <pad_0> ...               arXiv 2606.17999

Void's tail is Rainbow's at K = 1. It differs in turning on --always_mask_eos and --ban_pads.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any, Literal, get_args

from rainbow_padding.errors import UserError, require, require_at_least

if TYPE_CHECKING:
    from rainbow_padding.models.spec import ModelSpec

Scheme = Literal["eos", "rainbow", "random", "void"]
FIXED_PAD_NUM = {"eos": 0, "void": 1}
Canvas = Literal["paper", "fixed", "grouped", "random"]
"""The rule for how far a tail goes. `PaddingCollator.widths` applies it."""

PAPER_PAD_NUM = 7
# fmt: off
PAPER_PAD_IDS = {
    "llada": tuple(range(126084, 126336)),
    "dream": (56940, 86766, 79871, 65271, 51475, 95429, 97417, 39484, 81221, 58591,
              55799, 14642, 41056, 46145, 37144, 22335, 46771, 42708, 51068, 19273),
}
# fmt: on


@dataclass(frozen=True, kw_only=True)
class PaddingSettings:
    """What follows an answer. A run remembers its own padding."""

    scheme: Scheme | None = None
    """After one <eos> come: more of it, a cycle of pads, random pads, or Void's one pad. Default: the run's
    own, and rainbow for a new run or with --pad_num."""
    pad_num: int | None = None
    """K, the number of distinct pads; 0 pads with <eos>. Default: the run's own, and 7 for a new run."""
    pad_ids: tuple[str, ...] = ()
    """Token ids of the pads, or `paper` for the authors' ids. Default: the model's first unused ids."""

    def __post_init__(self) -> None:
        require_at_least(0, pad_num=self.pad_num)
        _check_scheme(self.scheme or "rainbow", self.pad_num if self.scheme else None)


@dataclass(frozen=True)
class Padding:
    """One `eos`, then `pad_ids` as the `scheme` orders them. A rainbow of no pads is the `eos` scheme."""

    eos: int
    pad_ids: tuple[int, ...] = ()
    scheme: Scheme = "rainbow"

    def __post_init__(self) -> None:
        object.__setattr__(self, "pad_ids", tuple(self.pad_ids))
        _check_scheme(self.scheme, len(self.pad_ids))
        if not self.pad_ids:
            object.__setattr__(self, "scheme", "eos")
        require(
            len({self.eos, *self.pad_ids}) == self.room,
            f"The pad ids {list(self.pad_ids)} must differ from each other and from <eos> ({self.eos}).",
        )

    @property
    def room(self) -> int:
        """Slots that <eos> and one cycle take."""
        return 1 + len(self.pad_ids)

    @property
    def filler(self) -> tuple[int, ...]:
        """The ids that repeat after the first <eos>."""
        return self.pad_ids or (self.eos,)

    @property
    def hides_pads(self) -> bool:
        """The default of --always_mask_eos and --ban_pads."""
        return self.scheme == "void"

    def tail(self, length: int, key: str = "") -> list[int]:
        """The first `length` tokens after an answer. `key` fixes the draws of the `random` scheme."""
        pads = random.Random(key).choices(self.filler, k=length) if self.scheme == "random" else self.filler
        return list(islice(chain([self.eos], cycle(pads)), length))

    def describe(self) -> str:
        return {
            "eos": "<eos> throughout",
            "rainbow": f"one <eos>, then the cycle {list(self.pad_ids)}",
            "random": f"one <eos>, then random draws from {list(self.pad_ids)}",
            "void": f"one <eos>, then Void's pad {self.filler[0]}",
        }[self.scheme]

    def flags(self) -> dict[str, Any]:
        """The `PaddingSettings` that ask for this very padding."""
        return {"scheme": self.scheme, "pad_num": len(self.pad_ids), "pad_ids": [*map(str, self.pad_ids)]}

    @classmethod
    def recorded(cls, spec: ModelSpec) -> Padding | None:
        """That of the model's run, if it has one."""
        record = spec.run.get("padding")
        return record and cls(spec.tokens.eos, record["pad_ids"], record.get("scheme", "rainbow"))

    @classmethod
    def for_model(cls, spec: ModelSpec, settings: PaddingSettings, pad_num: int = PAPER_PAD_NUM) -> Padding:
        """The padding that `settings` ask for; failing that the run's own; failing that `pad_num` pads."""
        own, scheme = cls.recorded(spec), settings.scheme or "rainbow"
        if settings == PaddingSettings():
            return own or cls(spec.tokens.eos, _choose_ids(spec, (), None, pad_num))
        count = FIXED_PAD_NUM.get(scheme, settings.pad_num)
        if own and len(own.pad_ids) > 1 and count is None and not settings.pad_ids:
            count = len(own.pad_ids)
        if own and count == len(own.pad_ids) and not settings.pad_ids:
            return cls(own.eos, own.pad_ids, scheme)
        return cls(
            spec.tokens.eos, _choose_ids(spec, settings.pad_ids, count, pad_num or PAPER_PAD_NUM), scheme
        )

    @classmethod
    def for_decoding(cls, spec: ModelSpec, settings: PaddingSettings | None = None) -> Padding:
        """As `for_model`, but a model with no record pads with <eos>, and naming a run's pads keeps its scheme."""
        settings, own = settings or PaddingSettings(), cls.recorded(spec)
        padding = cls.for_model(spec, settings, PAPER_PAD_NUM if spec.has_published_adapter else 0)
        return own if own and own.pad_ids == padding.pad_ids and not settings.scheme else padding


def _check_scheme(scheme: str, count: int | None) -> None:
    require(scheme in get_args(Scheme), f"--scheme {scheme} is not one of {', '.join(get_args(Scheme))}.")
    if count is not None:
        fixed = FIXED_PAD_NUM.get(scheme, count)
        require(count == fixed, f"--scheme {scheme} goes with --pad_num {fixed}, not {count}.")
        require(count > 1 or scheme != "random", f"--scheme random needs two or more pads, not {count}.")


def _choose_ids(spec: ModelSpec, words: tuple[str, ...], count: int | None, default: int) -> tuple[int, ...]:
    """`words` are those of --pad_ids, and `count` is how many ids there must be."""
    if words in ((), ("paper",)):
        pool = PAPER_PAD_IDS.get(spec.family, ()) if words else spec.tokens.free
        count = default if count is None else count
        require(
            count <= len(pool),
            f"--pad_num {count} needs more pad ids than the {len(pool)} "
            f"{'that the paper lists' if words else 'that are free'} for {spec.name}. "
            "Lower --pad_num, or list ids with --pad_ids.",
        )
        ids = pool[:count]
    else:
        ids = _parse_ids(words)
        require(count in (None, len(ids)), f"--pad_ids lists {len(ids)} ids, but --pad_num is {count}.")
    for pad in ids:
        require(0 <= pad < spec.rows, f"--pad_ids: {spec.name} has ids 0 to {spec.rows - 1}, not {pad}.")
        require(
            pad not in (spec.tokens.mask, *spec.tokens.stops),
            f"--pad_ids: {pad} is the mask or an end token of {spec.name}.",
        )
    return ids


def _parse_ids(words: tuple[str, ...]) -> tuple[int, ...]:
    text = " ".join(map(str, words))
    try:
        return tuple(int(word) for word in text.strip("[]()").replace(",", " ").split())
    except ValueError:
        raise UserError(f"--pad_ids takes token ids or the word paper, not {text!r}.") from None
