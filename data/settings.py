"""Flags that choose training data. Importing this file does not import torch."""

from dataclasses import dataclass
from typing import Literal

from rainbow_padding.errors import require, require_at_least

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What to train on."""

    data: tuple[str, ...] = ()
    """Files, folders or hub ids (owner/name, or owner/name:config). Default: the model's own corpus."""
    max_length: int | None = None
    """Longest row, in tokens. Default: a prepared folder's own, else 1,024 or the context if shorter."""
    split: str = "train"
    """The split to read, where a hub data set or a folder has several."""
    prompt_column: str | None = None
    """The column with the user's text, if its name is not a usual one."""
    response_column: str | None = None
    """The column with the answer, if its name is not a usual one."""
    messages_column: str | None = None
    """The column with a list of turns, if its name is not a usual one."""
    turns: Literal["last", "each"] = "last"
    """Train on a chat's last assistant turn, or make a row of each."""
    tool_turns: Literal["render", "drop"] = "render"
    """Write tool calls and results as text, or drop the chats that have them."""
    reasoning: Literal["keep", "drop"] = "keep"
    """Train on an answer's reasoning trace, in <think> tags before it, or leave the trace out."""
    ignore_columns: tuple[str, ...] = ()
    """Columns, or keys of turns, to read as if they were absent: a `label` or `weight` that is no mark, say."""
    skip_broken: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""

    def __post_init__(self) -> None:
        require_at_least(2, max_length=self.max_length)
        require(not isinstance(self.data, str), f"data must be a tuple of sources: ({self.data!r},).")
        require(all(self.data), "--data is empty. Give a file, a folder or a hub id, or leave the flag out.")
        require(self.turns in ("last", "each"), f"--turns must be last or each, not {self.turns}.")
        require(
            self.tool_turns in ("render", "drop"),
            f"--tool_turns must be render or drop, not {self.tool_turns}.",
        )
        require(
            self.reasoning in ("keep", "drop"), f"--reasoning must be keep or drop, not {self.reasoning}."
        )
        require(
            not (self.messages_column and self.prompt_column),
            "Give either --messages_column or --prompt_column.",
        )

    @property
    def names_columns(self) -> bool:
        return bool(self.prompt_column or self.response_column or self.messages_column)

    def flags_for_text(self) -> list[str]:
        """The flags that are set, among those that rows of token ids are past obeying."""
        names = ("turns", "tool_turns", "reasoning")
        return [f"--{name}" for name in names if getattr(self, name) != getattr(DataSettings, name)]
