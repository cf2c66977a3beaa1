"""Read the prompts that `generate --input` answers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.cells import as_list, is_blank
from rainbow_padding.data.readers.chats import ChatReader
from rainbow_padding.data.readers.columns import known_columns
from rainbow_padding.data.readers.files import Record, read_lines, read_records, suffix_of, to_records
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.data.readers.tables import PassedOver
from rainbow_padding.data.readers.token_ids import is_tokenized, read_exchange_ids
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.spec import ModelSpec

MAX_CHARACTERS_PER_TOKEN = 128
"""Text with more characters than this for each slot it may fill is too long, and is not tokenized."""
ID_COLUMNS = (
    *("id", "custom_id", "prompt_id", "question_id", "task_id", "unique_id", "uid", "uuid"),
    *("qid", "idx", "index"),
)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    given: Any
    """As the user wrote it: a text, a list of turns, or ids."""
    index: int = 0
    """Its row's place in the input, from 0. A blank row keeps its place."""
    id: Any = None
    answer: str | None = None
    """The row's own answer to it, if any."""

    def origin(self) -> dict[str, Any]:
        """The keys that join an output row to its input, as strict JSON holds them."""
        keys = {"index": self.index, **({} if is_blank(self.id) else {"id": self.id}), "prompt": self.given}
        return dict(json.loads(json.dumps(keys, default=str), parse_constant=lambda _: None))


def read_prompts(path: Path, spec: ModelSpec) -> list[Prompt]:
    """As `read_exchanges`, for a caller that has no use for the file's answers."""
    prompts = read_exchanges(path, spec)
    if answered := sum(prompt.answer is not None for prompt in prompts):
        warn(
            f"The last assistant turn of {counted(answered, 'chat')} in {path} is left out, and answered anew."
        )
    return prompts


def read_exchanges(path: Path, spec: ModelSpec) -> list[Prompt]:
    """A prompt for each row, in order. A row has `prompt`, `messages` or `input_ids`; .txt has lines."""
    encoder, report = ChatEncoder(spec), ReadReport()
    reader, prompts = ChatReader(DataSettings(), report, trains=False), []
    for record in _records(path):
        try:
            with reader.open(record) as row:
                prompt = _read(row, record.index, reader, encoder, spec)
            require(prompt.ids or record.is_table, "the prompt is empty")
        except UserError as error:
            raise UserError(f"{record.where}: {str(error).removesuffix('.')}.") from None
        if prompt.ids:
            prompts.append(prompt)
        else:
            report.note("Passed over a row with a blank prompt")
    require(prompts, f"{path} holds no prompts.")
    report.show(path)
    return prompts


def _records(path: Path) -> Iterator[Record]:
    if suffix_of(path) != ".txt":
        return read_records(path, known_columns(DataSettings()))
    blank = PassedOver("a blank line", is_row=True)
    rows = ({"prompt": text.removesuffix("\n")} if text.strip() else blank for text in read_lines(path))
    return to_records(enumerate(rows, 1), str(path), "line")


def _read(row: Cells, index: int, reader: ChatReader, encoder: ChatEncoder, spec: ModelSpec) -> Prompt:
    too_long = f"the prompt is over the context of {spec.name} ({spec.context} tokens). Shorten it"
    answer = None
    if is_tokenized(row.fields):
        ids, rest = read_exchange_ids(row, spec)
        given, answer = ids, encoder.decode(rest) or None
        if len(ids) < len(as_list(row.fields["input_ids"], "input_ids")):
            reader.report.note("Padding and answers are left out of input_ids, as the row marks them")
    else:
        chat = reader.read(row)
        given, messages = chat.given, chat.messages
        if messages and messages[-1]["role"] == "assistant":
            last = messages.pop()["content"]
            answer = None if chat.turns[-1].marked_by or is_blank(last) else last
        if any(turn.trace for turn in chat.turns):
            reader.report.note("Reasoning traces are left out of the prompts")
        characters = sum(len(turn["content"].strip()) for turn in messages)
        require(characters <= MAX_CHARACTERS_PER_TOKEN * spec.context, too_long)
        ids = encoder.prompt(messages) if characters else []
    require(len(ids) <= spec.context, too_long)
    return Prompt(ids, given, index, row.take(*ID_COLUMNS), answer)
