"""These flags choose the training data. Importing this file does not import torch."""

from dataclasses import dataclass
from typing import Literal

from rainbow_padding.errors import UserError, require, require_at_least

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Choose what to train on."""

    data: tuple[str, ...] = ()
    """Train on these files, folders or hub ids (owner/name, or owner/name:config). Default: the model's own corpus."""
    max_length: int | None = None
    """Cut rows to this many tokens. Default: a prepared folder's own, else 1,024 or the context if shorter."""
    split: str = "train"
    """Read this split, where a hub data set or a folder has several."""
    prompt_column: str | None = None
    """Read the user's text from this column, if its name is not a usual one."""
    response_column: str | None = None
    """Read the answer from this column, if its name is not a usual one."""
    messages_column: str | None = None
    """Read a list of turns from this column, if its name is not a usual one."""
    turns: Literal["last", "each"] = "last"
    """Train on a chat's last assistant turn, or make a row of each."""
    tool_turns: Literal["render", "drop"] = "render"
    """Write tool calls and results as text, or drop the chats that have them."""
    reasoning: Literal["keep", "drop"] = "keep"
    """Train on an answer's reasoning trace, in <think> tags before it, or leave the trace out."""
    ignore_columns: tuple[str, ...] = ()
    """Read these columns, or keys of turns, as if they were absent: a `label` or `weight` that is no mark, say."""
    skip_broken: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""

    def __post_init__(self) -> None:
        require_at_least(2, max_length=self.max_length)
        require(all(self.data), "--data is empty. Give a file, a folder or a hub id, or leave the flag out.")
        if self.messages_column and self.prompt_column:
            raise UserError("Give either --messages_column or --prompt_column.")

    @property
    def named_columns(self) -> list[str]:
        return [name for name in (self.prompt_column, self.response_column, self.messages_column) if name]

    @property
    def has_text_flags(self) -> bool:
        """Tell whether a flag is set that applies to text and not to token ids."""
        return self.turns == "each" or "drop" in (self.tool_turns, self.reasoning)
