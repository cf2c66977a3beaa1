"""From sources to a corpus folder: read, filter, tokenize, remove duplicates, cut and sample.

Everything streams, and every row read is either kept or counted under a reason.
"""

import glob
import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rainbow_padding.console import progress, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.store import ROWS_FILE, TokenRow, read_rows, write_manifest, write_rows
from rainbow_padding.data.readers.chats import Turn, doubts, known_columns, to_chat
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.prompts import MAX_CHARACTERS_PER_TOKEN
from rainbow_padding.data.readers.sources import Source
from rainbow_padding.data.readers.token_ids import TokenizedRows, is_tokenized
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, remove
from rainbow_padding.models.spec import ModelSpec

_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 1_000_000
_ROWS_TO_TELL_ORIGIN = 64


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of the usable rows to keep. The default keeps them all."""

    max_messages: int | None = None
    drop_over: int | None = None
    overlap: Callable[[str], str | None] | None = None
    """Gives the name of the benchmark whose test question a text holds."""
    unique: bool = False
    sample: int | None = None
    seed: int = 0


@dataclass
class RowCounts:
    """read + extra_turns = kept + dropped."""

    read: int = 0
    extra_turns: int = 0
    cut: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, str] = field(default_factory=dict)

    def drop(self, reason: str, where: str) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, where)


class _Example(NamedTuple):
    prompt: list[Turn]
    answer: str
    truncated: bool


class Pipeline:
    """Builds one corpus."""

    def __init__(
        self, settings: DataSettings, spec: ModelSpec, encoder: ChatEncoder, max_length: int, keep: Selection
    ) -> None:
        self.settings, self.spec, self.encoder = settings, spec, encoder
        self.max_length, self.keep = max_length, keep
        self.counts = RowCounts()
        self._tokenized = TokenizedRows(spec, encoder)
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max(max_length, keep.drop_over or 0)
        self._too_long = f"prompt fills --max_length {max_length}"
        self._seen: set[bytes] = set()
        self._files_read: set[str] = set()

    def write(self, sources: Sequence[Source], folder: Path) -> None:
        """Write the corpus. `folder` appears only once it is whole."""
        folder = folder.resolve()
        for leftover in folder.parent.glob(f".{glob.escape(folder.name)}.*{PARTIAL_SUFFIX}"):
            remove(leftover)  # left by a process that was killed
        with atomic(folder) as scratch:
            self._fill(sources, scratch)

    def _fill(self, sources: Sequence[Source], folder: Path) -> None:
        folder.mkdir()
        path = folder / ROWS_FILE
        count, fingerprint = write_rows(self._counting_cuts(self._rows(sources)), path)
        if self.keep.sample and count > self.keep.sample:
            chosen = np.random.default_rng(self.keep.seed).permutation(count) < self.keep.sample
            self.counts.dropped["not sampled"] = count - self.keep.sample
            whole = path.rename(folder / "unsampled.arrow")
            count, fingerprint = write_rows(self._counting_cuts(compress(read_rows(whole), chosen)), path)
            whole.unlink()
        names = [source.name for source in sources]
        reasons = describe_drops(vars(self.counts))
        require(count, "\n".join([f"There is no row to train on in {', '.join(names)}.", *reasons]))
        manifest = {
            "model": self.spec.name,
            "tokenizer": self.encoder.fingerprint,
            "max_length": self.max_length,
            "sources": names,
            "rows": count,
            "fingerprint": fingerprint,
        }
        write_manifest(folder, manifest | vars(self.counts))

    def _counting_cuts(self, rows: Iterable[TokenRow]) -> Iterator[TokenRow]:
        self.counts.cut = 0
        for row in rows:
            self.counts.cut += row.truncated
            yield row

    def _rows(self, sources: Sequence[Source]) -> Iterator[TokenRow]:
        with progress("Tokenizing", None) as advance:
            for source in sources:
                origin_known = bool(source.prepared)
                for batch in self._batches(source):
                    given = [item for _, item in batch if isinstance(item, TokenRow)]
                    if given and not origin_known:
                        self._tokenized.check_origin(given[:_ROWS_TO_TELL_ORIGIN], source.name)
                        origin_known = True
                    for where, row in self._tokenize(batch):
                        if reason := self._reason_to_drop(row):
                            self.counts.drop(reason, where)
                        else:
                            is_cut = row.truncated or len(row.input_ids) > self.max_length
                            yield TokenRow(row.input_ids[: self.max_length], row.prompt_length, is_cut)
                    advance(len(batch), note=Path(source.name).name)

    def _batches(self, source: Source) -> Iterator[list[tuple[str, _Example | TokenRow]]]:
        batch: list[tuple[str, _Example | TokenRow]] = []
        size = 0
        for record in source.records(known_columns(self.settings), self._broken):
            try:
                items = self._read(record, source)
            except UserError as error:
                self._broken(record.where, str(error))
                continue
            self.counts.read += 1
            if record.source not in self._files_read:
                self._files_read.add(record.source)
                for doubt in doubts(record.fields, self.settings):
                    warn(f"{record.source}: {doubt}")
            for item in items:
                batch.append((record.where, item))
                size += _weight(item)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _broken(self, where: str, problem: str) -> None:
        # At the first row the fault is likelier the file's than the row's, and skipping would not help.
        hint = " To pass over such rows, add --skip_broken." if self.counts.read else ""
        require(self.settings.skip_broken, f"{where}: {problem}.{hint}")
        self.counts.read += 1
        self.counts.drop("broken", f"{where}: {problem}")

    def _read(self, record: Record, source: Source) -> Sequence[_Example | TokenRow]:
        settings, keep = self.settings, self.keep
        named = settings.prompt_column or settings.response_column or settings.messages_column
        if is_tokenized(record.fields) and (source.prepared or not named):
            row = self._tokenized.read(record.fields, self.max_length)
            benchmark = keep.overlap and keep.overlap(self.encoder.decode(row.input_ids, keep_special=True))
            if not benchmark:
                return [row]
            reason = f"overlaps {benchmark}"
        else:
            chat = to_chat(record.fields, settings)
            targets = [index for index, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
            if not targets:
                reason = "no assistant turn"
            elif chat.has_tools and settings.tool_turns == "drop":
                reason = "tool turns"
            elif keep.max_messages and len(chat.messages) > keep.max_messages:
                reason = f"over {keep.max_messages} messages"
            elif keep.overlap and (benchmark := keep.overlap("\n".join(m["content"] for m in chat.messages))):
                reason = f"overlaps {benchmark}"
            else:
                targets = targets if settings.turns == "each" else targets[-1:]
                self.counts.extra_turns += len(targets) - 1
                examples = (self._example(chat.messages[: i + 1], chat.verbatim, record) for i in targets)
                return [example for example in examples if example]
        self.counts.drop(reason, record.where)
        return []

    def _example(self, messages: list[Turn], verbatim: bool, record: Record) -> _Example | None:
        prompt, answer = messages[:-1], messages[-1]["content"]
        if not answer.strip():
            self.counts.drop("empty answer", record.where)
        elif not any(turn["content"].strip() for turn in prompt):
            self.counts.drop("empty prompt", record.where)
        elif _size(prompt) > self._max_characters:
            self.counts.drop(self._too_long, record.where)
        else:
            answer = answer.strip() if self.encoder.trims and not verbatim else answer
            return _Example(prompt, answer[: self._max_characters], len(answer) > self._max_characters)
        return None

    def _tokenize(self, batch: list[tuple[str, _Example | TokenRow]]) -> Iterator[tuple[str, TokenRow]]:
        """Prompt and answer are tokenized apart, so that no token spans the place where generation starts."""
        examples = [item for _, item in batch if isinstance(item, _Example)]
        prompts = iter(self.encoder.prompts([example.prompt for example in examples]))
        answers = iter(self.encoder.texts(example.answer for example in examples))
        for where, item in batch:
            if isinstance(item, TokenRow):
                yield where, item
            else:
                prompt = next(prompts)
                yield where, TokenRow(prompt + next(answers), len(prompt), item.truncated)

    def _reason_to_drop(self, row: TokenRow) -> str | None:
        if self.keep.drop_over and len(row.input_ids) > self.keep.drop_over:
            return f"over {self.keep.drop_over} tokens"
        if row.prompt_length >= self.max_length:
            return self._too_long
        if row.prompt_length == len(row.input_ids):
            return "empty answer"
        if self.keep.unique:
            digest = hashlib.blake2b(array("i", [row.prompt_length, *row.input_ids]), digest_size=16).digest()
            if digest in self._seen:
                return "duplicate"
            self._seen.add(digest)
        return None


def describe_drops(counts: dict[str, Any]) -> list[str]:
    """A line for each reason, with the first row that it applied to."""
    first = {reason: f" (first: {where})" for reason, where in counts["first_dropped"].items()}
    return [
        f"  Dropped {count:,}: {reason}{first.get(reason, '')}" for reason, count in counts["dropped"].items()
    ]


def _weight(item: _Example | TokenRow) -> int:
    return len(item.input_ids) if isinstance(item, TokenRow) else _size(item.prompt) + len(item.answer)


def _size(messages: list[Turn]) -> int:
    return sum(len(turn["content"]) for turn in messages)
