"""GSM8K has word problems whose answer is a number.

This is the task of `rl`, `eval-tasks` and `score`. `sweep` asks lm-eval's version instead: see eval/task_names.py.

Departures from d2: the last box counts, not the first; signs and thousands separators are read, in answers and
in the gold; both format rewards accept the requested skeleton, with reasoning of any number of lines.
"""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from rainbow_padding.data.readers.cells import WrittenFloat, as_text
from rainbow_padding.data.tasks.answers import MathsTask, answer_section, last_box, rewrite, unwrap
from rainbow_padding.data.tasks.reading import QUESTION_COLUMNS, read_items
from rainbow_padding.data.tasks.task import Grade, Item, without_thinking

COLUMNS = [QUESTION_COLUMNS, ("answer", "ground_truth", "reward_model", "solution")]
MAX_DIGITS = 40
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
_TAG_LINES = ("<reasoning>\n", "\n</reasoning>\n", "\n<answer>\n", "\n</answer>")
_SEPARATOR = re.compile(r"(?<=[0-9])(?:,\\!\s?|\{,\}|\\,|,)(?=[0-9]{3}(?![0-9]))")
_DECIMAL = r"(?:[0-9]+(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
_SPELLINGS = (
    (r"(?<=[a-zA-Z]) ?[_^](?:[0-9]|\{ ?-?[0-9] ?\})|\^ ?\{?\\circ\}?", ""),  # no numbers: cm^2, x_1
    (r"^ ?- ", "-"),
    (rf"\\frac ?\{{ ?(-?{_DECIMAL}) ?\}} ?\{{ ?({_DECIMAL}) ?\}}", r" \1/\2"),
    (r"- (?=[0-9.]{1,40}/)", "-"),
    (r"(?<=[0-9]) ?(?:\\times|\\cdot|\*) ?10\^\{?(-?[0-9]{1,2})(?![0-9])\}?", r"e\1"),
)
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?(?:(?P<whole>[0-9]{{1,{MAX_DIGITS}}}) +(?=[0-9]+/[0-9]))?"
    rf"(?P<top>{_DECIMAL}(?:[eE][-+]?[0-9]{{1,2}}(?![0-9]))?)(?:/(?P<bottom>{_DECIMAL}))?"
)
_OPERATOR_BEFORE = re.compile(r"\\(?:sqrt|frac)|[<>^]|\\(?:[lgn]eq?|pm)\b")
_OPERATOR_AFTER = re.compile(r" ?(?:\^|\\(?:pi|sqrt)|(?:[-+*/]|\\(?:times|cdot|div|pm)|or) ?[0-9(\\])")
_RESULT_LINE = re.compile(r"^A:(.*)", re.MULTILINE)
_HASH_LINE = re.compile(r"(?<!#)####(?!#)(?=(.{0,200}))")
_RESULT_LABEL = re.compile(r"(?i)^[ *:]*(?:[a-z, ]*(?:answer|result|total)(?: is)?|[a-z] ?=)?[ *:=€£]*")
_NUMBERED_HEADING = re.compile(r"[ *]*[0-9]+[.):][ *]+[a-zA-Z].*[^.!\s]\s*")


class GSM8K(MathsTask):
    name = "gsm8k"

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        return read_items(self.settings, split, COLUMNS, self.item, "gsm8k", "openai/gsm8k:main")

    def item(self, question: str, ground_truth: Any) -> Item:
        """The ground truth is a number, or a solution that ends in `#### number`."""
        reasoning, marker, result = str(ground_truth).rpartition("####")
        result = result if marker else "".join(_RESULT_LINE.findall(result)[-1:]) or result
        try:  # the whole cell, or a spreadsheet's (3) and #DIV/0! would pass for 3 and 0
            gold: float = WrittenFloat(_plain(result))
        except ValueError:
            gold = math.nan
        if not math.isfinite(gold):
            raise ValueError(f"the answer {result!r:.60} is not a number, or a solution ending in `#### 42`")
        return Item(as_text(question, "the question"), gold, re.sub(r"<<[^<>]*>>", "", reasoning).strip())

    def grade(self, item: Item, text: str) -> Grade:
        answer = parse(text)
        gold = item.ground_truth
        exact = Decimal(gold.spelling if isinstance(gold, WrittenFloat) else str(gold))
        return {"correct": answer == exact, "extracted": None if answer is None else float(answer)}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        text = without_thinking(text)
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


def parse(text: str) -> Fraction | None:
    """Return the number of the last box, the answer section, the last `####` result or the last `A:` line."""
    box = _spelled_plainly((last_box(text) or "").rpartition("=")[2])
    if first := _NUMBER.search(box):
        return None if _is_part(first) else _value(first)
    for place in (answer_section(text) or "", _hash_result(text), *_RESULT_LINE.findall(text)[-1:]):
        if numbers := list(_NUMBER.finditer(_spelled_plainly(place))):
            return _value(numbers[-1])
    alone = _NUMBER.fullmatch(_spelled_plainly(text).strip()) if len(text) <= 2 * MAX_DIGITS else None
    return _value(alone) if alone else None


def _is_part(number: re.Match[str]) -> bool:
    """Say whether the number is part of a formula: 5 is not the value of 5^2, \\sqrt{5} or `5 or 6`."""
    text = number.string
    return bool(_OPERATOR_BEFORE.search(text, 0, number.start()) or _OPERATOR_AFTER.match(text, number.end()))


def _hash_result(text: str) -> str:
    """Return the number that follows the last `####`. Markdown's `#### Step 2` and `#### 2. Add` are passed over."""
    for line in reversed(_HASH_LINE.findall(text)[-100:]):
        result = _spelled_plainly(_RESULT_LABEL.sub("", line))
        number = _NUMBER.match(result)
        if number and _is_part(number):  # as in `5 + 8 = 13`
            number = _NUMBER.match(result.rpartition("=")[2].strip())
        if number and not _is_part(number) and not _NUMBERED_HEADING.fullmatch(line):
            return number[0]
    return ""


def _spelled_plainly(latex: str) -> str:
    return rewrite(_plain(unwrap(latex)), _SPELLINGS)


def _plain(text: str) -> str:
    return _SEPARATOR.sub("", text.replace("\N{MINUS SIGN}", "-").replace("\\$", "").replace("$", ""))


def _value(number: re.Match[str]) -> Fraction | None:
    """Return None for a number that is too long or divides by zero."""
    if len(number[0]) > MAX_DIGITS or not (bottom := Fraction(number["bottom"] or 1)):
        return None
    size = int(number["whole"] or 0) + Fraction(number["top"]) / bottom
    return -size if number["sign"] else size
