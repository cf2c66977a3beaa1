"""From sources to a corpus folder: read, filter, tokenize, remove duplicates, cut and sample.

Everything streams, and every row read is either kept or counted under a reason.
"""

import glob
import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from rainbow_padding.console import progress
from rainbow_padding.data.chat import ChatEncoder, Messages
from rainbow_padding.data.corpus.store import ROWS_FILE, TokenRow, read_rows, write_manifest, write_rows
from rainbow_padding.data.readers.chats import ChatReader, Conversation
from rainbow_padding.data.readers.columns import known_columns
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.legacy import Fields, narrow_chat, narrow_tokens
from rainbow_padding.data.readers.prompts import MAX_CHARACTERS_PER_TOKEN
from rainbow_padding.data.readers.report import COLUMNS, Cells, ReadReport
from rainbow_padding.data.readers.sources import Source
from rainbow_padding.data.readers.token_ids import TokenizedRows, is_tokenized
from rainbow_padding.data.readers.turns import Turn, tagged
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, digest, remove
from rainbow_padding.models.spec import ModelSpec

_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 1_000_000
_ROWS_TO_TELL_ORIGIN = 64
_FIRST_PROBED_ANSWER = 8
_WRITTEN_TRACE = re.compile(r"\s*<(think|thinking)>.*?</\1>\s*", re.DOTALL)
_OPENED_BY_THE_PROMPT = re.compile(r"(?:(?!<think>).)*?</think>\s*", re.DOTALL)
"""A reasoning model's template writes `<think>` itself, so its saved answers only close the tag."""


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
    prompt: Messages
    answer: str
    truncated: bool


class Pipeline:
    """Builds one corpus. `legacy` gives the rows that release 0.1.0 gave."""

    def __init__(
        self,
        settings: DataSettings,
        spec: ModelSpec,
        encoder: ChatEncoder,
        max_length: int,
        keep: Selection,
        *,
        legacy: bool = False,
    ) -> None:
        self.settings, self.spec, self.encoder = settings, spec, encoder
        self.max_length, self.keep, self.legacy = max_length, keep, legacy
        self.counts, self.report = RowCounts(), ReadReport()
        self._chats = ChatReader(DataSettings() if legacy else settings, self.report)
        self._tokenized = TokenizedRows(spec, encoder, self.report, respell=not legacy)
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max(max_length, keep.drop_over or 0)
        self._too_long = f"prompt fills --max_length {max_length}"
        self._flags_for_text = settings.flags_for_text()
        self._seen: set[bytes] = set()
        self._marking_columns: set[str] = set()

    def write(self, sources: Sequence[Source], folder: Path) -> None:
        """Write the corpus. `folder` appears only once it is whole. The caller holds a lock on it."""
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
        for name in sorted(self._chats.turns.ignored.difference(*self.report.unused.values())):
            self.report.warn(f"--ignore_columns {name} matches no column or key", ", ".join(names))
        reasons = describe_drops(vars(self.counts))
        if not count:
            self.report.show(", ".join(names))
        require(count, "\n".join([f"There is no row to train on in {', '.join(names)}.", *reasons]))
        manifest = {
            "model": self.spec.name,
            "tokenizer": self.encoder.fingerprint,
            "template": digest(self.spec.tokenizer.chat_template),
            "max_length": self.max_length,
            "sources": names,
            "rows": count,
            "fingerprint": fingerprint,
            "ledger": asdict(replace(self.report, where="")),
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
                origin_known, given = bool(source.prepared) or self.legacy, list[TokenRow]()
                for batch in self._batches(source):
                    self._check_marks(source)
                    if not origin_known:
                        given += (row for _, row in batch if _has_whole_prompt(row))
                        origin_known = len(given) >= _ROWS_TO_TELL_ORIGIN
                        if origin_known:
                            self._tokenized.check_origin(given[:_ROWS_TO_TELL_ORIGIN], source.name)
                    for where, row in self._tokenize(batch):
                        if reason := self._reason_to_drop(row):
                            self.counts.drop(reason, where)
                        else:
                            is_cut = row.truncated or len(row.input_ids) > self.max_length
                            yield TokenRow(row.input_ids[: self.max_length], row.prompt_length, is_cut)
                    advance(len(batch), note=Path(source.name).name)
                if given and not origin_known:
                    self._tokenized.check_origin(given, source.name)

    def _check_marks(self, source: Source) -> None:
        """A `label` of 0 says "do not learn" only where the other labels are 1."""
        for name in self._marking_columns.intersection(self.report.unused.get(COLUMNS, ())):
            raise UserError(
                f"{source.name}: {name} reads as a yes or no in some rows and as something else in others, so "
                f"it may not mark which answers to learn. --ignore_columns {name} learns them all."
            )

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
        if is_tokenized(record.fields) and (source.prepared or not self.settings.names_columns):
            return self._read_tokens(record)
        with self._open(record, narrow_chat) as row:
            chat = self._chats.read(row)
        if reason := self._reason_to_drop_chat(chat):
            self.counts.drop(reason, record.where)
            return []
        return list(self._examples(chat, record.where))

    def _open(self, record: Record, narrow: Callable[[Fields, DataSettings], Fields]) -> Cells:
        if self.legacy:
            return self.report.row(record, narrow(record.fields, self.settings))
        return self._chats.open(record)

    def _read_tokens(self, record: Record) -> list[TokenRow]:
        with self._open(record, lambda fields, _: narrow_tokens(fields)) as cells:
            row = self._tokenized.read(cells, self.max_length)
            marked_by = self._chats.turns.take_marks(cells)
        if self._flags_for_text:
            self.report.warn(f"{' and '.join(self._flags_for_text)} cannot change rows that are token ids")
        overlap = self.keep.overlap
        if marked_by:
            self._marking_columns.add(marked_by)
            self.counts.drop(_marked(marked_by), record.where)
        elif overlap and (benchmark := overlap(self.encoder.decode(row.input_ids, keep_special=True))):
            self.counts.drop(f"overlaps {benchmark}", record.where)
        else:
            return [row]
        return []

    def _reason_to_drop_chat(self, chat: Conversation) -> str | None:
        keep, turns = self.keep, chat.turns
        if chat.marked_by:
            self._marking_columns.add(chat.marked_by)
            return _marked(chat.marked_by)
        if all(turn.role != "assistant" for turn in turns):
            return "no assistant turn"
        if self.settings.tool_turns == "drop" and any(turn.has_tools for turn in turns):
            return "tool turns"
        if keep.max_messages and len(turns) > keep.max_messages:
            return f"over {keep.max_messages} messages"
        if keep.overlap:
            texts = (text for turn in turns for text in (turn.trace, turn.content) if text)
            if benchmark := keep.overlap("\n".join(texts)):
                return f"overlaps {benchmark}"
        return None

    def _examples(self, chat: Conversation, where: str) -> Iterator[_Example]:
        if self.settings.reasoning == "drop":
            self._drop_traces(chat.turns)
        turns, messages = chat.turns, chat.messages
        targets = self._targets(turns)
        self.counts.extra_turns += len(targets) - 1
        too_late = self._first_too_late(messages, targets)
        for index in targets:
            turn = turns[index]
            if turn.marked_by:
                self.counts.drop(_marked(turn.marked_by), where)
            elif not turn.content.strip():
                self.counts.drop("empty answer", where)
            elif index >= too_late or _size(prompt := messages[:index]) > self._max_characters:
                self.counts.drop(self._too_long, where)
            elif not any(message["content"].strip() for message in prompt):
                self.counts.drop("empty prompt", where)
            else:
                answer = self._answer(turn, chat.verbatim)
                yield _Example(prompt, answer[: self._max_characters], len(answer) > self._max_characters)

    def _targets(self, turns: list[Turn]) -> list[int]:
        """The answers to make rows of. The marked ones among them are there to be counted."""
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
        """A turn from which on every prompt fills a row. Doubling finds it, at a cost in step with what is kept."""
        place = _FIRST_PROBED_ANSWER
        while place < len(targets):
            prompt = messages[: targets[place]]
            if _size(prompt) > self._max_characters or len(self.encoder.prompt(prompt)) >= self.max_length:
                return targets[place]
            place *= 2
        return len(messages)

    def _answer(self, turn: Turn, verbatim: bool) -> str:
        answer = turn.content.strip() if self.encoder.trims and not verbatim else turn.content
        trace, written = turn.trace.strip(), _WRITTEN_TRACE.match(answer)
        if trace or written:
            self.report.note(
                "Reasoning traces are kept, before their answers; --reasoning drop leaves them out"
            )
        if not trace or (written and trace in written[0]):
            return answer
        return f"{trace if _WRITTEN_TRACE.fullmatch(trace) else tagged('think', trace)}\n\n{answer}"

    def _drop_traces(self, turns: list[Turn]) -> None:
        for turn in turns:
            if turn.role != "assistant":
                continue
            written = _WRITTEN_TRACE.match(turn.content)
            if not written and "</think>" in turn.content:
                written = _OPENED_BY_THE_PROMPT.match(turn.content)
            if turn.trace or written:
                turn.trace, turn.content = "", turn.content[written.end() if written else 0 :]
                self.report.note("Reasoning traces are left out, as --reasoning drop asks")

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
            key = hashlib.blake2b(array("i", [row.prompt_length, *row.input_ids]), digest_size=16).digest()
            if key in self._seen:
                return "duplicate"
            self._seen.add(key)
        return None


def describe_drops(counts: dict[str, Any]) -> list[str]:
    """A line for each reason, with the first row that it applied to."""
    first = {reason: f" (first: {where})" for reason, where in counts["first_dropped"].items()}
    return [
        f"  Dropped {count:,}: {reason}{first.get(reason, '')}" for reason, count in counts["dropped"].items()
    ]


def report_reading(manifest: dict[str, Any]) -> None:
    """Say what reading left out or chose. The manifest keeps it, so that a stored corpus says it again."""
    ReadReport(**manifest.get("ledger", {})).show(", ".join(manifest["sources"]))


def _marked(name: str) -> str:
    return f"marked by {name} as not to be learned; --ignore_columns {name} overrules it"


def _has_whole_prompt(item: _Example | TokenRow) -> TypeGuard[TokenRow]:
    return isinstance(item, TokenRow) and 0 < item.prompt_length < len(item.input_ids)


def _weight(item: _Example | TokenRow) -> int:
    return len(item.input_ids) if isinstance(item, TokenRow) else _size(item.prompt) + len(item.answer)


def _size(messages: Messages) -> int:
    return sum(len(turn["content"]) for turn in messages)
