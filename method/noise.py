"""The function of `--noise FILE.py:NAME` receives and returns a step's rows with their masks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rainbow_padding.errors import require
from rainbow_padding.extensions import look_up
from rainbow_padding.method.randomness import Stream, uniform


@dataclass(frozen=True)
class Noised:
    """Tensors are [B, T] unless marked. Change them with `dataclasses.replace`, and repeat rows by indexing."""

    x0: Tensor
    answer: Tensor
    """This is true from the prompt's end to the canvas's."""
    tail: Tensor
    """This is the slot's place in the tail: 0 at the first <eos>, negative before it."""
    masked: Tensor
    p: Tensor
    """The slot was masked with this probability."""
    visible: Tensor
    """A slot that is not visible is neither fed nor scored. The others keep their positions."""
    factor: Tensor
    """The factor multiplies the weight that --loss_weights gives."""
    any_pad: Tensor
    """Where this is true, every pad is a right prediction."""
    row: Tensor
    """`row` [B] is the row's number in the data."""
    group: Tensor
    """Rows of the same `group` [B] share a canvas."""
    keys: tuple[int, int]
    """The keys are the seed and the step."""

    def __len__(self) -> int:
        return len(self.x0)

    def __getitem__(self, rows: Tensor) -> "Noised":
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if name != "keys"})

    def row_uniform(self, key: int = 0) -> Tensor:
        """Return draws [B, 1] that depend on the seed, the step, the row and `key` alone."""
        return uniform(self.keys[0], Stream.USER_NOISE, self.keys[1], key, self.row[:, None]).float()

    def slot_uniform(self, key: int = 0) -> Tensor:
        """Return draws [B, T] that also depend on the slot."""
        columns = torch.arange(self.x0.shape[1])
        return uniform(self.keys[0], Stream.USER_NOISE, self.keys[1], key, self.row[:, None], columns).float()


NOISES: dict[str, Callable[[Noised], Noised]] = {"uniform": lambda rows: rows}


def change_noise(rows: Noised, name: str) -> Noised:
    """Apply --noise, check its result, and expand every tensor to its full shape."""
    changed = look_up(NOISES, name, "--noise")(rows)
    require(isinstance(changed, Noised), f"--noise {name} must return its argument, or a changed copy of it.")
    full = {}
    for field in ("answer", "masked", "p", "visible", "factor", "any_pad"):
        try:
            full[field] = torch.as_tensor(getattr(changed, field)).expand_as(changed.x0)
        except (RuntimeError, TypeError):
            require(False, f"--noise {name} must return `{field}` as a tensor that fits [B, T].")
        full[field] = full[field].to(getattr(rows, field).dtype)
    has_visible_slot = full["visible"].any(dim=1)
    require(has_visible_slot.all(), f"--noise {name} hides a whole row. To drop one, index the rows.")
    require(len(changed), f"--noise {name} returned no rows.")
    full["masked"] = full["masked"] & full["answer"]
    require((full["p"][full["masked"]] > 0).all(), f"--noise {name} masks a slot whose `p` is 0.")
    return replace(changed, **full | {"p": full["p"].masked_fill(full["p"] == 0, 1)})  # type: ignore[arg-type]
