"""Read the prompts that `generate --input` answers."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, warn
from rainbow_padding.data.chat import MAX_CHARACTERS_PER_TOKEN, ChatEncoder
from rainbow_padding.data.readers import files
from rainbow_padding.data.readers.cells import as_list, is_blank
from rainbow_padding.data.readers.chats import ChatReader
from rainbow_padding.data.readers.report import Cells
from rainbow_padding.data.readers.tables import PassedOver
from rainbow_padding.data.readers.token_ids import is_tokenized, split_ids
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.spec import ModelSpec

ID_COLUMNS = (
    *("id", "custom_id", "prompt_id", "question_id", "task_id", "unique_id", "uid", "uuid"),
    *("qid", "idx", "index"),
)

PromptSource = Path | Sequence[Mapping[str, Any]]
"""Prompts come in a file, or as rows in memory, as JSON Lines would give them."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    given: Any
    """This is the prompt as the user wrote it: a text, a list of turns, or ids."""
    index: int = 0
    """The rows of the input are counted from 0, blank ones included."""
    id: Any = None
    answer: str | None = None
    """This is the answer that the row gives, if any."""

    @property
    def is_chat(self) -> bool:
        return bool(self.given != self.ids)

    def origin(self) -> dict[str, Any]:
        """Return the keys that join an output row to its input, as strict JSON holds them."""
        keys = {"index": self.index, **({} if is_blank(self.id) else {"id": self.id}), "prompt": self.given}
        return dict(json.loads(json.dumps(keys, default=str), parse_constant=lambda _: None))


def read_prompts(source: PromptSource, spec: ModelSpec) -> list[Prompt]:
    """Do as `read_exchanges` does, for a caller that has no use for the rows' answers."""
    prompts = read_exchanges(source, spec)
    if answered := sum(prompt.answer is not None for prompt in prompts):
        warn(f"The last assistant turn of {counted(answered, 'chat')} is left out, and answered anew.")
    return prompts


def read_exchanges(source: PromptSource, spec: ModelSpec) -> list[Prompt]:
    """Read a prompt from each row, in order. A row has `prompt`, `messages` or `input_ids`; .txt has lines."""
    encoder = ChatEncoder(spec)
    reader = ChatReader()
    prompts = []
    for record in _records(source, reader.columns):
        try:
            with reader.open(record) as row:
                prompt = _read(row, record.index, reader, encoder)
        except UserError as error:
            files.refuse(record.where, str(error))
        if prompt.ids:
            prompts.append(prompt)
        else:
            require(record.format == "csv", f"{record.where}: the prompt is empty.")
            reader.report.note("Passed over a row with a blank prompt")
    name = source if isinstance(source, Path) else "the list"
    require(prompts, f"{name} holds no prompts.")
    reader.report.show(name)
    return prompts


def _records(source: PromptSource, columns: Collection[str]) -> Iterator[files.Record]:
    if not isinstance(source, Path):
        return files.to_records(enumerate(map(dict, source), 1), "prompts, row", "json")
    if files.suffix_of(source) != ".txt":
        return files.read_records(source, columns)
    blank = PassedOver("a blank line", is_row=True)
    lines = (line.removesuffix("\n") for line in files.read_lines(source))
    rows = ({"prompt": line} if line.strip() else blank for line in lines)
    return files.to_records(enumerate(rows, 1), f"{source}, line", "json")


def _read(row: Cells, index: int, reader: ChatReader, encoder: ChatEncoder) -> Prompt:
    spec = encoder.spec
    too_long = f"the prompt is over the context of {spec.name} ({spec.context} tokens). Shorten it"
    if is_tokenized(row.fields):
        ids, answer_ids = split_ids(row, spec, trains=False)
        given: Any = ids
        answer = encoder.decode(answer_ids)
        if len(ids) < len(as_list(row.fields["input_ids"], "input_ids")):
            reader.report.note("Padding and answers are left out of input_ids, as the row marks them")
    else:
        chat = reader.read(row)
        given = chat.given
        messages = chat.prompt
        answer = "".join(turn.content for turn in chat.turns[len(messages) :] if not turn.marked_by)
        if any(turn.trace for turn in chat.turns):
            reader.report.note("Reasoning traces are left out of the prompts")
        characters = sum(len(message["content"].strip()) for message in messages)
        require(characters <= MAX_CHARACTERS_PER_TOKEN * spec.context, too_long)
        ids = encoder.prompt(messages) if characters else []
    require(len(ids) <= spec.context, too_long)
    return Prompt(ids, given, index, row.take(*ID_COLUMNS), None if is_blank(answer) else answer)
