"""Turn sources into a corpus folder: read, filter, tokenize, remove duplicates, cut and sample.

Everything streams, and every row read is either kept or counted under a reason.
"""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rainbow_padding.console import progress
from rainbow_padding.data.chat import MAX_CHARACTERS_PER_TOKEN, WRITTEN_TRACE, ChatEncoder, Messages
from rainbow_padding.data.corpus import store
from rainbow_padding.data.corpus.store import TokenRow
from rainbow_padding.data.readers.chats import ChatReader, Conversation
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.report import COLUMNS
from rainbow_padding.data.readers.sources import Source
from rainbow_padding.data.readers.token_ids import TokenizedRows, is_tokenized
from rainbow_padding.data.readers.turns import Turn, tagged
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import atomic, digest

_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1_000_000
_FIRST_PROBED_ANSWER = 8
_MARKED = "marked by {0} as not to be learned; --ignore_columns {0} overrules it"
_OPENED_BY_THE_PROMPT = re.compile(r"(?:(?!<think>).)*?</think>\s*", re.DOTALL)
"""A reasoning model's template writes `<think>` itself, so its saved answers only close the tag."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """This says which of the usable rows to keep. The default keeps them all."""

    max_messages: int | None = None
    drop_over: int | None = None
    overlap: Callable[[str], str | None] | None = None
    """This gives the reason to drop a text that holds a test question."""
    unique: bool = False
    sample: int | None = None
    seed: int = 0


class _TextRow(NamedTuple):
    prompt: Messages
    text: str
    truncated: bool


_Batch = list[tuple[str, _TextRow | TokenRow]]
"""Each row comes with its place in the input."""


@dataclass
class CorpusBuilder:
    """This builds one corpus from `sources`."""

    sources: Sequence[Source]
    settings: DataSettings
    encoder: ChatEncoder
    max_length: int
    keep: Selection

    def __post_init__(self) -> None:
        self._chats = ChatReader(self.settings)
        self.report = self._chats.report
        self.manifest = store.Manifest(
            model=self.encoder.spec.name,
            tokenizer=self.encoder.fingerprint,
            template=digest(self.encoder.spec.tokenizer.chat_template),
            max_length=self.max_length,
            sources=[source.name for source in self.sources],
            rows=0,
            fingerprint="",
            ledger=self.report,
        )
        self._tokenized = TokenizedRows(self.encoder, self.report)
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max(self.max_length, self.keep.drop_over or 0)
        self._too_long = f"prompt fills --max_length {self.max_length}"
        self._seen: set[bytes] = set()
        self._marking_columns: set[str] = set()

    def write(self, folder: Path) -> None:
        """Write the corpus. `folder` appears only once it is whole. The caller holds a lock on it."""
        manifest = self.manifest
        names = ", ".join(manifest.sources)
        with atomic(folder) as scratch:
            scratch.mkdir()
            path = scratch / store.ROWS_FILE
            store.write_rows(self._rows(), path, manifest)
            if self.keep.sample and manifest.rows > self.keep.sample:
                chosen = np.random.default_rng(self.keep.seed).permutation(manifest.rows) < self.keep.sample
                manifest.dropped["not sampled"] = manifest.rows - self.keep.sample
                unsampled = path.rename(scratch / "unsampled.arrow")
                store.write_rows(compress(store.read_rows(unsampled), chosen), path, manifest)
                unsampled.unlink()
            for name in sorted(self._chats.turns.ignored.difference(*self.report.unused.values())):
                self.report.warn(f"--ignore_columns {name} matches no column or key", names)
            if not manifest.rows:
                self.report.show(names)
                raise UserError(f"There is no row to train on in {names}.{manifest.describe_drops()}")
            store.write_manifest(scratch, manifest)

    def _rows(self) -> Iterator[TokenRow]:
        with progress("Tokenizing", None) as advance:
            for source in self.sources:
                is_origin_known = bool(source.prepared)
                if any(store.read_manifest(folder).enable_thinking for folder in source.prepared):
                    self._enable_thinking()
                for batch in self._batches(source):
                    self._check_marks(source)
                    if not is_origin_known:
                        token_rows = [row for _, row in batch if isinstance(row, TokenRow)]
                        is_origin_known = self._tokenized.check_origin(token_rows, source.name)
                    for where, row in self._tokenize(batch):
                        if reason := self._reason_to_drop(row):
                            self.manifest.drop(reason, where)
                        else:
                            is_cut = row.truncated or len(row.input_ids) > self.max_length
                            yield TokenRow(row.input_ids[: self.max_length], row.prompt_length, is_cut)
                    advance(len(batch), note=Path(source.name).name)

    def _check_marks(self, source: Source) -> None:
        """Refuse a `label` of 0 unless the other labels are 1, since only then does it say "do not learn"."""
        for name in self._marking_columns.intersection(self.report.unused.get(COLUMNS, ())):
            raise UserError(
                f"{source.name}: {name} reads as a yes or no in some rows and as something else in others, so "
                f"it may not mark which answers to learn. --ignore_columns {name} learns them all."
            )

    def _batches(self, source: Source) -> Iterator[_Batch]:
        batch: _Batch = []
        size = 0
        takes_ids = bool(source.prepared) or not self.settings.named_columns
        for record in source.records(self._chats.columns, self._broken):
            try:
                rows = list(self._read(record, takes_ids))
            except UserError as error:
                self._broken(record.where, str(error))
                continue
            self.manifest.read += 1
            for row in rows:
                batch.append((record.where, row))
                size += len(row.input_ids) if isinstance(row, TokenRow) else _size(row.prompt) + len(row.text)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    size = 0
        yield batch

    def _broken(self, where: str, problem: str) -> None:
        # At the first row the fault is likelier the file's than the row's, and skipping would not help.
        hint = " To pass over such rows, add --skip_broken." if self.manifest.read else ""
        require(self.settings.skip_broken, f"{where}: {problem}.{hint}")
        self.manifest.read += 1
        self.manifest.drop("broken", f"{where}: {problem}")

    def _read(self, record: Record, takes_ids: bool) -> Iterator[_TextRow | TokenRow]:
        """Yield the rows that one record makes, and count those that are dropped."""
        with self._chats.open(record) as cells:
            content: TokenRow | Conversation
            if takes_ids and is_tokenized(cells.fields):
                content = self._tokenized.read(cells, self.max_length)
                if self.settings.has_text_flags:
                    self._check_text_flags(self.encoder.decode(content.input_ids))
            else:
                content = self._chats.read(cells)
            marked_by = self._chats.turns.take_marks(cells)
        if marked_by:
            self._marking_columns.add(marked_by)
            self.manifest.drop(_MARKED.format(marked_by), record.where)
        elif reason := self._reason_to_skip(content):
            self.manifest.drop(reason, record.where)
        elif isinstance(content, TokenRow):
            yield content
        else:
            yield from self._text_rows(content, record.where)

    def _check_text_flags(self, text: str) -> None:
        """Refuse a row of token ids that holds what a flag asks to drop."""
        advice = "cannot change rows that are token ids. Give the flag to `prepare`, with the text"
        if self.settings.reasoning == "drop":
            require(not re.search(r"<think>\s*+(?!</think>)", text), f"--reasoning drop {advice}")
        require(self.settings.tool_turns != "drop" or "<tool_call>" not in text, f"--tool_turns {advice}")
        if self.settings.turns == "each":
            self.report.note("A row of token ids stays one row under --turns each")

    def _reason_to_skip(self, content: TokenRow | Conversation) -> str | None:
        overlap = self.keep.overlap
        if isinstance(content, TokenRow):
            return overlap(self.encoder.decode(content.input_ids, keep_special=True)) if overlap else None
        turns = content.turns
        if all(turn.role != "assistant" for turn in turns):
            return "no assistant turn"
        if self.settings.tool_turns == "drop" and any(turn.has_tools for turn in turns):
            return "tool turns"
        if self.keep.max_messages and len(turns) > self.keep.max_messages:
            return f"over {self.keep.max_messages} messages"
        return overlap("\n".join(f"{turn.trace}\n{turn.content}" for turn in turns)) if overlap else None

    def _text_rows(self, chat: Conversation, where: str) -> Iterator[_TextRow]:
        if self.settings.reasoning == "drop":
            self._drop_traces(chat.turns)
        messages = chat.messages
        header = self.encoder.header.strip()
        if "<" in header and any(turn.content.rstrip().endswith(header) for turn in chat.turns):
            raise UserError("the prompt already carries the chat template. Give the user's words alone")
        targets = self._targets(chat.turns)
        self.manifest.extra_turns += len(targets) - 1
        too_late = self._first_too_late(messages, targets)
        for index in targets:
            turn = chat.turns[index]
            if turn.marked_by:
                self.manifest.drop(_MARKED.format(turn.marked_by), where)
            elif not turn.content.strip():
                self.manifest.drop("empty answer", where)
            elif index >= too_late or _size(prompt := messages[:index]) > self._max_characters:
                self.manifest.drop(self._too_long, where)
            elif not any(message["content"].strip() for message in prompt):
                self.manifest.drop("empty prompt", where)
            else:
                answer = self._answer(turn, chat.verbatim)
                yield _TextRow(prompt, answer[: self._max_characters], len(answer) > self._max_characters)

    def _targets(self, turns: list[Turn]) -> list[int]:
        """List the answers to make rows of. The marked ones among them are there to be counted."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if answers[-1] < len(turns) - 1:
            self.report.note("Turns after the last answer are left out")
        if any(turns[index].trace for index in answers[:-1]):
            self.report.note("Reasoning traces of earlier answers are left out of the prompts")
        if self.settings.turns == "each":
            return answers
        last = next((index for index in reversed(answers) if not turns[index].marked_by), answers[-1])
        if last > answers[0]:
            self.report.note("Earlier answers serve as context only; --turns each learns them too")
        return [index for index in answers if index >= last]

    def _first_too_late(self, messages: Messages, targets: list[int]) -> int:
        """Find a turn from which on every prompt fills a row. Doubling keeps the cost in step with what is kept."""
        place = _FIRST_PROBED_ANSWER
        while place < len(targets):
            prompt = messages[: targets[place]]
            if _size(prompt) > self._max_characters or len(self.encoder.prompt(prompt)) >= self.max_length:
                return targets[place]
            place *= 2
        return len(messages)

    def _answer(self, turn: Turn, verbatim: bool) -> str:
        answer = turn.content.strip() if self.encoder.trims and not verbatim else turn.content
        closes_trace = "</think>" in answer and _OPENED_BY_THE_PROMPT.match(answer)
        if closes_trace and ("<think>" in self.encoder.header or re.search("\n</think>|</think>\n", answer)):
            answer = f"<think>\n{answer}"
        trace = turn.trace.strip()
        written = WRITTEN_TRACE.match(answer)
        if trace or (written and written["trace"].strip()):
            if "</think>" in self.encoder.header and not self.manifest.enable_thinking:
                self._enable_thinking()
            if "</think>" in self.encoder.header:
                self.report.note("Reasoning traces are left out, since the chat template has no room for one")
            else:
                self.report.note("Reasoning traces are kept; --reasoning drop leaves them out")
        if not trace or (written and trace in written[0]):
            return answer
        return f"{trace if WRITTEN_TRACE.fullmatch(trace) else tagged('think', trace)}\n\n{answer}"

    def _enable_thinking(self) -> None:
        """Leave out the empty <think> block with which a template such as Qwen3's ends its prompts."""
        self.encoder = ChatEncoder(self.encoder.spec, enable_thinking=True)
        self.manifest.enable_thinking = True

    def _drop_traces(self, turns: list[Turn]) -> None:
        for turn in (turn for turn in turns if turn.role == "assistant"):
            written = WRITTEN_TRACE.match(turn.content)
            if not written and "</think>" in turn.content:
                written = _OPENED_BY_THE_PROMPT.match(turn.content)
            if turn.trace or written:
                turn.trace = ""
                turn.content = turn.content[written.end() if written else 0 :]
                self.report.note("Reasoning traces are left out, as --reasoning drop asks")

    def _tokenize(self, batch: _Batch) -> Iterator[tuple[str, TokenRow]]:
        """Tokenize prompt and answer apart, so that no token spans the place where generation starts."""
        text_rows = [row for _, row in batch if isinstance(row, _TextRow)]
        prompts = iter(self.encoder.prompts([row.prompt for row in text_rows]))
        answers = iter(self.encoder.texts(self.encoder.after_prompt(row.text) for row in text_rows))
        for where, row in batch:
            if isinstance(row, _TextRow):
                prompt = next(prompts)
                row = TokenRow(prompt + next(answers), len(prompt), row.truncated)
            yield where, row

    def _reason_to_drop(self, row: TokenRow) -> str | None:
        if self.keep.drop_over and len(row.input_ids) > self.keep.drop_over:
            return f"over {self.keep.drop_over} tokens"
        if row.prompt_length >= self.max_length:
            return self._too_long
        if row.prompt_length == len(row.input_ids):
            return "empty answer"
        if self.keep.unique:
            key = hashlib.blake2b(array("i", [row.prompt_length, *row.input_ids]), digest_size=16).digest()
            if key in self._seen:
                return "duplicate"
            self._seen.add(key)
        return None


def _size(messages: Messages) -> int:
    return sum(len(message["content"]) for message in messages)
