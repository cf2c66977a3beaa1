"""Flags that choose training data. Importing this file does not import torch."""

from dataclasses import dataclass

from rainbow_padding.errors import require_at_least


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What to train on."""

    data: tuple[str, ...] = ()
    """Files, folders or hub ids. Default: the model's own corpus."""
    max_length: int | None = None
    """Longest row, in tokens. Default: 1,024, or the model's context if that is shorter."""

    def __post_init__(self) -> None:
        require_at_least(2, max_length=self.max_length)
