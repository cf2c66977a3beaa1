"""Read rows that arrive as token ids: find the answer, take off old padding, and refuse another model's ids."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import IGNORED
from rainbow_padding.data.corpus.store import TokenRow
from rainbow_padding.data.readers.cells import as_bool, as_list, is_blank
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.spec import ModelSpec

AUTHORS_MAX_LENGTH = 1024
"""The authors cut their rows here without marking them, so a row of this length with no ending was cut."""
ANOTHER_MODEL = "It was tokenized for another model. Run `prepare` on the text with this one"
_ROWS_TO_TELL_ORIGIN = 64
_MARKER = re.compile(r"(<\|\w+\|>)")


def is_tokenized(fields: Mapping[str, Any]) -> bool:
    return not is_blank(fields.get("input_ids"))


def split_ids(row: Cells, spec: ModelSpec, *, trains: bool) -> tuple[list[int], list[int]]:
    """Return a row's prompt and what follows it, without what `attention_mask` hides at either end.

    Unless the row `trains`, it need not mark a prompt, and is then all prompt.
    """
    ids = _integers(row.take("input_ids"), "input_ids")
    if ids and not 0 <= min(ids) <= max(ids) < spec.rows:
        stray = min(ids) if min(ids) < 0 else max(ids)
        raise UserError(f"input_ids holds {stray}, which is no id of {spec.name}. {ANOTHER_MODEL}")
    start, stop = _attended_span(row, len(ids))
    prompt_length = _prompt_length(row, len(ids))
    if not trains and (prompt_length or 0) <= start:
        return ids[start:stop], []
    if prompt_length is None:
        needed = "prompt_length, prompt_lengths or labels with -100 on the prompt"
        raise UserError(f"input_ids needs {needed}, but the columns are ({row.listing()})")
    require(prompt_length >= 0, f"prompt_length is {prompt_length}, which is negative")
    return ids[start : min(stop, prompt_length)], ids[max(start, prompt_length) : stop]


class TurnMarkers:
    """LLaDA Instruct has tokens for the turn markers that Base spells in pieces. A corpus may have either."""

    def __init__(self, encoder: ChatEncoder) -> None:
        spec = encoder.spec
        self.encoder = encoder
        template = encoder.render([{"role": "user", "content": "a"}])
        ids = {marker: encoder.encode_rendered(marker) for marker in _MARKER.findall(template)}
        ids.pop(spec.tokenizer.bos_token, None)
        self._tokens = {marker: tokens[0] for marker, tokens in ids.items() if len(tokens) == 1}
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
        """Write the same text with the markers as this model's prompts have them."""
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
    """This reads pre-tokenized rows for one model."""

    def __init__(self, encoder: ChatEncoder, report: ReadReport) -> None:
        self.spec = encoder.spec
        self.encoder = encoder
        self.report = report
        self._markers = TurnMarkers(encoder)
        self._start_tokens = {self.spec.tokenizer.bos_token_id, self.spec.tokenizer.cls_token_id}
        self._never_in_text = frozenset([self.spec.tokens.mask, *self.spec.tokens.free])
        self._fillers = {self.spec.tokens.eos, self.spec.tokenizer.pad_token_id}

    def read(self, row: Cells, max_length: int) -> TokenRow:
        """Read the row up to the end of its answer's text."""
        prompt, padded = split_ids(row, self.spec, trains=True)
        is_full = len(prompt) + len(padded) in (max_length, AUTHORS_MAX_LENGTH)
        if self._markers.are_foreign(prompt):
            prompt = self._markers.respell(prompt)
            padded = self._markers.respell(padded)
            self.report.note(f"Turn markers are rewritten as the prompts of {self.spec.name} have them")
        # A template writes the start token, and a tokenizer that is then called on its text adds another.
        while len(prompt) > 1 and prompt[0] == prompt[1] in self._start_tokens:
            prompt = prompt[1:]
            self.report.note("A second start token is left out")
        answer = self._without_ending(padded)
        if strays := self._never_in_text.intersection(prompt + answer):
            raise UserError(f"input_ids holds {min(strays)}, a mask or a pad. {ANOTHER_MODEL}")
        marked = row.take("truncated")
        truncated = is_full and len(answer) == len(padded) if is_blank(marked) else bool(as_bool(marked))
        return TokenRow(prompt + answer, len(prompt), truncated)

    def check_origin(self, rows: Sequence[TokenRow], source: str) -> bool:
        """Refuse another tokenizer's ids by their template and spelling. Return whether the rows could tell."""
        rows = [row for row in rows if 0 < row.prompt_length < len(row.input_ids)][:_ROWS_TO_TELL_ORIGIN]
        prompts = list({tuple(row.input_ids[: row.prompt_length]) for row in rows})
        opening = _usual_start(prompts)
        header = _usual_start([prompt[::-1] for prompt in prompts])
        if len(prompts) < 2 or not (opening and header):
            return False
        expected = self.encoder.prompts([[{"role": "user", "content": text}] for text in ("a", "1")])
        # A tokenizer gives its own ids back from their text. Under another vocabulary they read as noise.
        answers = [row.input_ids[row.prompt_length :] for row in rows]
        readable = sum(self.encoder.text(self.encoder.decode(ids)) == ids for ids in answers)
        require(
            opening[0] == expected[0][0] or min(len(opening), len(header)) < 2 or 2 * readable >= len(rows),
            f"{source} does not read as text under the tokenizer of {self.spec.name}. {ANOTHER_MODEL}.",
        )
        expected_header = _usual_start([prompt[::-1] for prompt in expected])
        if header[: len(expected_header)] != expected_header:
            self.report.warn(
                f"The prompts do not end as the chat template of {self.spec.name} does, so "
                "generation will see other prompts than training did. `prepare` on the text avoids that",
                source,
            )
        return True

    def _without_ending(self, answer: list[int]) -> list[int]:
        """Drop the first <eos> and all after it, and what a chat template wrote after the text."""
        end = min((answer.index(token) for token in self._fillers if token in answer), default=len(answer))
        answer = answer[:end]
        closing = self.encoder.closing
        for ending in (closing, [self.spec.tokens.end_of_turn]):
            if ending and answer[-len(ending) :] == ending:
                return answer[: -len(ending)]
        # LLaDA Base spells its markers in ordinary pieces, and the first can merge with the answer's last.
        if closing and answer[-2:] == closing[-2:]:
            text = self.encoder.decode(answer, keep_special=True)
            closing_text = self.encoder.decode(closing, keep_special=True)
            if text.endswith(closing_text):
                return self.encoder.text(text.removesuffix(closing_text))
        return answer


def _usual_start(rows: Sequence[Sequence[int]]) -> list[int]:
    """Return the ids with which over half of the rows begin, so that a row that was cut hides no template."""
    start: list[int] = []
    alike = rows
    while counts := Counter(row[len(start)] for row in alike if len(row) > len(start)):
        token, count = counts.most_common(1)[0]
        if 2 * count <= len(rows):
            break
        alike = [row for row in alike if len(row) > len(start) and row[len(start)] == token]
        start.append(token)
    return start


def _integers(value: Any, what: str) -> list[int]:
    values = as_list(value, what)
    return values if set(map(type, values)) <= {int} else [_integer(item, what) for item in values]


def _integer(value: Any, what: str) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and float(value).is_integer():
            return int(float(value))
    raise UserError(f"{what} must hold whole numbers, not {value!r:.40}")


def _attended_span(row: Cells, length: int) -> tuple[int, int]:
    mask = as_list(row.take("attention_mask"), "attention_mask")
    if 0 not in mask:
        return 0, length
    require(len(mask) == length, f"attention_mask has {len(mask)} entries and input_ids {length}")
    return (mask.index(1), length - mask[::-1].index(1)) if 1 in mask else (0, 0)


def _prompt_length(row: Cells, length: int) -> int | None:
    if name := row.filled(("prompt_length", "prompt_lengths", "prompt_len")):
        value = row.take(name)
        return _integer(value[0] if isinstance(value, list) and len(value) == 1 else value, name)
    if not row.filled(["labels"]):
        return None
    labels = _integers(row.take("labels"), "labels")
    require(len(labels) == length, f"labels has {len(labels)} entries and input_ids {length}")
    # The answer is the last labelled stretch: a multi-turn row labels its earlier answers too.
    backwards = labels[::-1]
    last = next((index for index, label in enumerate(backwards) if label != IGNORED), 0)
    return length - backwards.index(IGNORED, last) if IGNORED in backwards[last:] else 0
