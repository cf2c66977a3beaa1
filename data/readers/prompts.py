"""Read the prompts that `generate --input` answers."""

from contextlib import suppress
from pathlib import Path

from rainbow_padding.console import warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.chats import known_columns, to_chat
from rainbow_padding.data.readers.files import Record, read_lines, read_records, suffix_of
from rainbow_padding.data.readers.token_ids import is_tokenized, read_ids
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.spec import ModelSpec

MAX_CHARACTERS_PER_TOKEN = 128
"""Text with more characters than this for each slot it may fill is too long, and is not tokenized."""


def read_prompts(path: Path, spec: ModelSpec) -> list[list[int]]:
    """One prompt for each row, in order. A row has `prompt`, `messages` or `input_ids`; .txt has lines."""
    prompts, answers = zip(*read_exchanges(path, spec), strict=True)
    if answered := sum(answer is not None for answer in answers):
        warn(f"{answered} chats in {path} end with an assistant turn. It is left out, and answered anew.")
    return list(prompts)


def read_exchanges(path: Path, spec: ModelSpec) -> list[tuple[list[int], str | None]]:
    """Each row's prompt, and the answer that the row gives to it, if any."""
    encoder, settings = ChatEncoder(spec), DataSettings()
    if suffix_of(path) == ".txt":
        lines = enumerate(read_lines(path), 1)
        records = (
            Record({"prompt": text.removesuffix("\n")}, str(path), n) for n, text in lines if text.strip()
        )
    else:
        records = (record for record in read_records(path, known_columns(settings)))
    exchanges = []
    too_long = f"the prompt is over the context of {spec.name} ({spec.context} tokens). Shorten it"
    for record in records:
        answer = None
        try:
            if is_tokenized(record.fields):
                ids = read_ids(record.fields, spec)
            else:
                messages = to_chat(record.fields, settings, needs_answer=False).messages
                with suppress(UserError):  # a prompt alone will do
                    messages = to_chat(record.fields, settings).messages
                if messages and messages[-1]["role"] == "assistant":
                    messages, answer = messages[:-1], messages[-1]["content"]
                characters = sum(len(turn["content"].strip()) for turn in messages)
                require(characters <= MAX_CHARACTERS_PER_TOKEN * spec.context, too_long)
                ids = encoder.prompt(messages) if characters else []
            require(ids, "the prompt is empty")
            require(len(ids) <= spec.context, too_long)
        except UserError as error:
            raise UserError(f"{record.where}: {str(error).removesuffix('.')}.") from None
        exchanges.append((ids, answer))
    require(exchanges, f"{path} holds no prompts.")
    return exchanges
