"""GSM8K: word problems whose answer is a number.

Departures from d2: the last box counts, not the first; signs and thousands separators are read, in answers and
in the gold; both format rewards accept the requested skeleton, with reasoning of any number of lines.
"""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal

from rainbow_padding.data.readers.cells import as_text
from rainbow_padding.data.tasks.answers import (
    REASONING_PREFILL,
    answer_section,
    boxed_solution,
    last_box,
    maths_instruction,
)
from rainbow_padding.data.tasks.reading import find_source, read_items
from rainbow_padding.data.tasks.task import Grade, Item, Task

COLUMNS = ("question", "problem", "prompt"), ("answer", "ground_truth")
MAX_DIGITS = 40
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
_TAG_LINES = ("<reasoning>\n", "\n</reasoning>\n", "\n<answer>\n", "\n</answer>")
_SEPARATOR = re.compile(r"(?<=[0-9])(?:,\\!\s?|\{,\}|\\,|,)(?=[0-9]{3}(?![0-9]))")
_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:[0-9]+(?:\.[0-9]+|/[0-9]+)?|(?<![\w.])\.[0-9]+)")
_RESULT_LINE = re.compile(r"^(?:####|A:)(.*)", re.MULTILINE)


class GSM8K(Task):
    name = "gsm8k"
    evaluation_prefill = REASONING_PREFILL

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        source = find_source(self.settings, split, "gsm8k", "openai/gsm8k:main")
        assert source
        return read_items(source, COLUMNS, self.item)

    def item(self, question: str, ground_truth: Any) -> Item:
        """The ground truth is a number, or a solution that ends in `#### number`."""
        reasoning, marker, result = str(ground_truth).rpartition("####")
        result = result if marker else "".join(_RESULT_LINE.findall(result)[-1:]) or result
        try:  # the whole cell, or a spreadsheet's (3) and #DIV/0! would pass for 3 and 0
            gold = float(_plain(result))
        except ValueError:
            gold = math.nan
        if not math.isfinite(gold):
            raise ValueError(f"the answer {result!r:.60} is not a number, or a solution ending in `#### 42`")
        return Item(as_text(question, "the question"), gold, re.sub(r"<<[^<>]*>>", "", reasoning).strip())

    def instruction(self, item: Item, *, training: bool) -> str:
        return maths_instruction(item.question)

    def solution(self, item: Item) -> str:
        return boxed_solution(
            item.reasoning, str(item.ground_truth).removesuffix(".0"), bare=self.settings.bare_prompt
        )

    def grade(self, item: Item, text: str) -> Grade:
        answer = parse(text)
        return {"correct": answer == item.ground_truth, "extracted": answer}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        section = answer_section(text) or ""
        stated = _SEPARATOR.sub("", section.removeprefix("\\boxed{").removesuffix("}"))
        places = [text.find(tag) for tag in TAGS]
        in_order = text.lstrip().startswith(TAGS[0]) and places == sorted(places)
        tags = [text.count(line) == 1 for line in _TAG_LINES]
        trailing = len(text.partition(TAGS[-1])[2].removeprefix("\n"))
        one_line_answer = "\n" not in section and text.removesuffix("\n").endswith(TAGS[-1]) and not trailing
        return {
            "correct": 2.0 * self.grade(item, text)["correct"],
            "integer": 0.5 * bool(re.fullmatch(rf"-?[0-9]{{1,{MAX_DIGITS}}}", stated)),
            "strict_format": 0.5 * (in_order and all(tags) and one_line_answer),
            "soft_format": 0.5 * in_order,
            "tags": max(0.0, 0.125 * sum(tags) - 0.001 * trailing * sum(tags[2:])),
        }


def parse(text: str) -> float | None:
    """The last box's first number; else the last number of the answer section or of a `####` or `A:` line."""
    if values := numbers((last_box(text) or "").rpartition("=")[2]):
        return values[0]
    for place in (answer_section(text) or "", *_RESULT_LINE.findall(text)[-1:]):
        if values := numbers(place):
            return values[-1]
    return _value(text.strip()) if _NUMBER.fullmatch(text.strip()) else None


def numbers(text: str) -> list[float | None]:
    """Every number in the text. None stands for one that is too long or divides by zero."""
    return [_value(number) for number in _NUMBER.findall(_FRACTION.sub(r"\1/\2", _plain(text)))]


def _plain(text: str) -> str:
    return _SEPARATOR.sub("", text.replace("\N{MINUS SIGN}", "-").replace("\\$", "").replace("$", ""))


def _value(number: str) -> float | None:
    try:
        return float(Fraction(number)) if len(number) <= MAX_DIGITS else None
    except ZeroDivisionError:
        return None
