"""Padding schemes: what follows an answer on the canvas.

    prompt  answer  <eos> <pad_0> <pad_1> ... <pad_K-1> <pad_0> ...

With K = 0 the tail is all <eos>, which is ordinary instruction tuning. Importing this file does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Literal

from rainbow_padding.errors import UserError, require, require_at_least

if TYPE_CHECKING:
    from rainbow_padding.models.spec import ModelSpec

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

    pad_num: int | None = None
    """Length K of the pad cycle; 0 pads with <eos>. Default: the run's own, and 7 for a new run."""
    pad_ids: tuple[str, ...] = ()
    """Token ids of the cycle, or `paper` for the authors' ids. Default: the model's first unused ids."""

    def __post_init__(self) -> None:
        require_at_least(0, pad_num=self.pad_num)


@dataclass(frozen=True)
class Padding:
    """One `eos`, then `pad_ids` over and over. With no `pad_ids`, `eos` fills the whole tail."""

    eos: int
    pad_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "pad_ids", tuple(self.pad_ids))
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

    def tail(self, length: int) -> list[int]:
        """The first `length` tokens after an answer."""
        return list(islice(chain([self.eos], cycle(self.filler)), length))

    @classmethod
    def for_model(cls, spec: ModelSpec, settings: PaddingSettings, pad_num: int = PAPER_PAD_NUM) -> Padding:
        """The padding that `settings` ask for; failing that the run's own; failing that `pad_num` pads."""
        recorded = spec.run.get("padding", {}).get("pad_ids")
        if recorded is not None and not settings.pad_ids and settings.pad_num in (None, len(recorded)):
            return cls(spec.tokens.eos, recorded)
        count = pad_num if settings.pad_num is None else settings.pad_num
        if settings.pad_ids in ((), ("paper",)):
            pool = PAPER_PAD_IDS.get(spec.family, ()) if settings.pad_ids else spec.tokens.free
            require(
                count <= len(pool),
                f"--pad_num {count} needs more pad ids than the {len(pool)} "
                f"{'that the paper lists' if settings.pad_ids else 'that are free'} for {spec.name}. "
                "Lower --pad_num, or list ids with --pad_ids.",
            )
            ids = pool[:count]
        else:
            ids = _parse_ids(settings.pad_ids)
            require(
                settings.pad_num in (None, len(ids)),
                f"--pad_ids lists {len(ids)} ids, but --pad_num is {settings.pad_num}.",
            )
        for pad in ids:
            require(0 <= pad < spec.rows, f"--pad_ids: {spec.name} has ids 0 to {spec.rows - 1}, not {pad}.")
            require(
                pad not in (spec.tokens.mask, *spec.tokens.stops),
                f"--pad_ids: {pad} is the mask or an end token of {spec.name}.",
            )
        return cls(spec.tokens.eos, ids)

    @classmethod
    def for_decoding(cls, spec: ModelSpec, settings: PaddingSettings | None = None) -> Padding:
        """As `for_model`, but a model with no record is taken to pad with <eos>."""
        return cls.for_model(
            spec, settings or PaddingSettings(), PAPER_PAD_NUM if spec.has_published_adapter else 0
        )


def _parse_ids(words: tuple[str, ...]) -> tuple[int, ...]:
    text = " ".join(map(str, words))
    try:
        return tuple(int(word) for word in text.strip("[]()").replace(",", " ").split())
    except ValueError:
        raise UserError(f"--pad_ids takes token ids or the word paper, not {text!r}.") from None
