"""Rows that arrive as token ids: find the answer, take off old padding, and refuse another model's ids."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import IGNORED
from rainbow_padding.data.corpus.store import TokenRow
from rainbow_padding.data.readers.cells import as_list, as_switch, is_blank
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.spec import ModelSpec

AUTHORS_MAX_LENGTH = 1024
"""The authors cut their rows here without marking them, so a row of this length with no ending was cut."""
ANOTHER_MODEL = "It was tokenized for another model. Run `prepare` on the text with this one"
_LENGTH_COLUMNS = ("prompt_length", "prompt_lengths", "prompt_len")
_MARKER = re.compile(r"(<\|\w+\|>)")


def is_tokenized(fields: Mapping[str, Any]) -> bool:
    return not is_blank(fields.get("input_ids"))


def read_ids(row: Cells, spec: ModelSpec) -> list[int]:
    """A row's `input_ids`, each of them a row of the model's embedding."""
    ids = _integers(row.take("input_ids"), "input_ids")
    if ids and not 0 <= min(ids) <= max(ids) < spec.rows:
        stray = min(ids) if min(ids) < 0 else max(ids)
        raise UserError(
            f"input_ids holds {stray}, but {spec.name} has ids 0 to {spec.rows - 1}. {ANOTHER_MODEL}"
        )
    return ids


def read_exchange_ids(row: Cells, spec: ModelSpec) -> tuple[list[int], list[int]]:
    """The prompt and, in a row that was made for training, the answer. A batch's padding is left out."""
    ids = read_ids(row, spec)
    start, stop = _attended_span(row, len(ids))
    if row.filled((*_LENGTH_COLUMNS, "labels")) and (length := _prompt_length(row, len(ids))) > start:
        return ids[start : min(stop, length)], ids[length:stop]
    return ids[start:stop], []


class TurnMarkers:
    """LLaDA Instruct has tokens for the turn markers that Base spells in pieces. A corpus may have either."""

    def __init__(self, spec: ModelSpec, encoder: ChatEncoder) -> None:
        self.encoder = encoder
        template = encoder.render([{"role": "user", "content": "a"}])
        ids = {marker: encoder.encode_rendered(marker) for marker in _MARKER.findall(template)}
        ids.pop(spec.tokenizer.bos_token, None)
        self._tokens = {marker: one[0] for marker, one in ids.items() if len(one) == 1}
        # The tokenizer that has them added them after the last id, in the order in which a chat has them.
        spelled = [marker for marker in ids if marker not in self._tokens]
        added = enumerate(spelled, len(spec.tokenizer))
        self._spellings = {token: marker for token, marker in added if token not in spec.tokens.free}

    def are_foreign(self, prompt: list[int]) -> bool:
        if self._spellings:
            return not self._spellings.keys().isdisjoint(prompt)
        if not self._tokens or any(token in prompt for token in self._tokens.values()):
            return False
        text = self.encoder.decode(prompt)
        return all(marker in text for marker in self._tokens)

    def respell(self, ids: list[int]) -> list[int]:
        """The same text, with the markers as this model's own prompts have them."""
        respelled = []
        for is_special, group in groupby(ids, self.encoder.special_ids.__contains__):
            run = list(group)
            pieces = [] if is_special else _MARKER.split(self._text(run))
            if self._tokens.keys().isdisjoint(pieces) and self._spellings.keys().isdisjoint(run):
                respelled += run
            else:
                escaped = (piece if piece in self._tokens else self.encoder.escape(piece) for piece in pieces)
                respelled += self.encoder.encode_rendered("".join(escaped))
        return respelled

    def _text(self, ids: list[int]) -> str:
        return "".join(
            "".join(self._spellings[token] for token in run) if is_marker else self.encoder.decode(run)
            for is_marker, run in groupby(ids, self._spellings.__contains__)
        )


class TokenizedRows:
    """Reads pre-tokenized rows for one model."""

    def __init__(self, spec: ModelSpec, encoder: ChatEncoder, report: ReadReport, *, respell: bool) -> None:
        self.spec, self.encoder, self.report = spec, encoder, report
        self._markers = TurnMarkers(spec, encoder) if respell else None
        self._never_in_text = frozenset([spec.tokens.mask, *spec.tokens.free])
        self._fillers = {spec.tokens.eos, spec.tokenizer.pad_token_id}
        self._end_of_turn = [] if spec.tokens.end_of_turn is None else [spec.tokens.end_of_turn]

    def read(self, row: Cells, max_length: int) -> TokenRow:
        """The row up to the end of its answer's text."""
        ids = read_ids(row, self.spec)
        start, stop = _attended_span(row, len(ids))
        prompt_length = _prompt_length(row, len(ids))
        require(prompt_length >= 0, f"prompt_length is {prompt_length}, which is negative")
        prompt, padded = ids[start:prompt_length], ids[max(start, prompt_length) : stop]
        if self._markers and self._markers.are_foreign(prompt):
            prompt, padded = self._markers.respell(prompt), self._markers.respell(padded)
            self.report.note(f"Turn markers are rewritten as the prompts of {self.spec.name} have them")
        answer = self._without_ending(padded)
        for part in (prompt, answer):
            if not self._never_in_text.isdisjoint(part):
                stray = min(self._never_in_text.intersection(part))
                raise UserError(
                    f"input_ids holds {stray}, a mask or a pad of {self.spec.name}. {ANOTHER_MODEL}"
                )
        if is_blank(cut := row.take("truncated")):
            truncated = len(answer) == len(padded) and stop - start in (max_length, AUTHORS_MAX_LENGTH)
        else:
            truncated = bool(as_switch(cut))
        return TokenRow(prompt + answer, len(prompt), truncated)

    def check_origin(self, rows: Sequence[TokenRow], source: str) -> None:
        """Ids in range can still be another tokenizer's. Their template and their spelling give them away."""
        prompts = {tuple(row.input_ids[: row.prompt_length]) for row in rows}
        ours = self.encoder.prompts([[{"role": "user", "content": text}] for text in ("a", "1")])
        opening, header = _usual_start(list(prompts)), _usual_start([prompt[::-1] for prompt in prompts])
        if len(prompts) < 2 or not (opening and header):
            return
        # A tokenizer gives its own ids back from their text. Under another vocabulary they read as noise.
        answers = [row.input_ids[row.prompt_length :] for row in rows]
        spelled_alike = sum(self.encoder.text(self.encoder.decode(ids)) == ids for ids in answers)
        require(
            opening[0] == ours[0][0] or min(len(opening), len(header)) < 2 or 2 * spelled_alike >= len(rows),
            f"{source} does not read as text under the tokenizer of {self.spec.name}. {ANOTHER_MODEL}.",
        )
        our_header = _usual_start([prompt[::-1] for prompt in ours])
        if header[: len(our_header)] != our_header:
            self.report.warn(
                f"The prompts do not end as the chat template of {self.spec.name} does, so "
                "generation will see other prompts than training did. `prepare` on the text avoids that",
                source,
            )

    def _without_ending(self, answer: list[int]) -> list[int]:
        """Drop the first <eos> and all after it, and what a chat template wrote after the text."""
        end = min((answer.index(token) for token in self._fillers if token in answer), default=len(answer))
        for ending in (self.encoder.closing, self._end_of_turn):
            if ending and answer[:end][-len(ending) :] == ending:
                return answer[: end - len(ending)]
        # LLaDA Base spells its markers in ordinary pieces, and the first can merge with the answer's last.
        if self.encoder.closing and answer[:end][-2:] == self.encoder.closing[-2:]:
            text, closing = (
                self.encoder.decode(ids, keep_special=True) for ids in (answer[:end], self.encoder.closing)
            )
            if text.endswith(closing):
                return self.encoder.text(text.removesuffix(closing))
        return answer[:end]


def _usual_start(rows: Sequence[Sequence[int]]) -> list[int]:
    """The ids with which over half of the rows begin, so that a row that was cut hides no template."""
    start, alike = list[int](), rows
    while counts := Counter(row[len(start)] for row in alike if len(row) > len(start)):
        token, count = counts.most_common(1)[0]
        if 2 * count <= len(rows):
            break
        alike = [row for row in alike if len(row) > len(start) and row[len(start)] == token]
        start.append(token)
    return start


def _integers(value: Any, what: str) -> list[int]:
    values = as_list(value, what)
    if not set(map(type, values)) <= {int}:
        values = [_integer(item, what) for item in values]
    return values


def _integer(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool) and float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{what} must hold whole numbers, not {value!r:.40}")


def _attended_span(row: Cells, length: int) -> tuple[int, int]:
    mask = as_list(row.take("attention_mask"), "attention_mask")
    if 0 not in mask:
        return 0, length
    require(len(mask) == length, f"attention_mask has {len(mask)} entries and input_ids {length}")
    return (mask.index(1), length - mask[::-1].index(1)) if 1 in mask else (0, 0)


def _prompt_length(row: Cells, length: int) -> int:
    if name := row.filled(_LENGTH_COLUMNS):
        value = row.take(name)
        return _integer(value[0] if isinstance(value, list) and len(value) == 1 else value, name)
    require(
        not is_blank(row.fields.get("labels")),
        "input_ids needs prompt_length, prompt_lengths or labels with -100 on the prompt, "
        f"but the columns are ({row.listing()})",
    )
    labels = _integers(row.take("labels"), "labels")
    require(len(labels) == length, f"labels has {len(labels)} entries and input_ids {length}")
    # The answer is the last labelled stretch: a multi-turn row labels its earlier answers too.
    backwards = labels[::-1]
    last = next((i for i, label in enumerate(backwards) if label != IGNORED), None)
    if last is None:
        return length
    return length - backwards.index(IGNORED, last) if IGNORED in backwards[last:] else 0
