"""MATH: trained on its training split and tested on MATH-500.

Departures from d2: without a box the answer section counts; the reward for a box fires; and two answers that
differ as strings are still equal if math-verify finds them so, as 0.75 and \\frac{3}{4} are.
"""

import math
import re
import threading
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal

from rainbow_padding.data.readers.cells import as_text
from rainbow_padding.data.tasks.answers import (
    REASONING_PREFILL,
    answer_section,
    boxed_solution,
    final_answer,
    last_box,
    maths_instruction,
)
from rainbow_padding.data.tasks.reading import find_source, read_items
from rainbow_padding.data.tasks.task import Grade, Item, Task

SOURCES = {"train": ("math", "ankner/math-500"), "test": ("math500", "HuggingFaceH4/MATH-500")}
COLUMNS = (
    ("problem", "question"),
    ("solution", "answer", "ground_truth"),
    ("answer", "solution", "ground_truth"),
)
MAX_ANSWER_LENGTH = 300

_CLEAN_UP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=[0-9])(?:,\\!\s*|\{,\})(?=[0-9]{3})", ""),
        (r"\\\\", "\0"),  # a matrix's row break, set aside so that it is not read as the start of a command
        (r"\\(?:left|right|displaystyle)(?![a-z])|\\[!,;: ()\[\]]|\\?[$%]|\^\s*\{?\\circ\}?|°", ""),
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<=[0-9}])\s*\\(?:text|mbox)\{\s[^{}]*\}(?:\^\{?[23]\}?)?\s*$", ""),  # units
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r"\1"),
        (r"(\\[a-zA-Z]+)\s+(?=[a-zA-Z])", "\\1\1"),  # the one space that carries meaning
        (r"\s+|\.\s*$", ""),
        (r"^[a-zA-Z]{1,2}=(?=[^=]*$)", ""),
        (r"(?<![0-9])\.(?=[0-9])", "0."),
        (r"\\sqrt(\w)", r"\\sqrt{\1}"),
        (r"\\frac(\w|\\pi)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\})(\w)", r"\1{\2}"),
        (r"([_^])\{(\w)\}", r"\1\2"),
        (r"^(-?)([0-9]+)/([0-9]+)$", r"\1\\frac{\2}{\3}"),
        (r"^\(([A-E])\)$", r"\1"),
        ("\0", r"\\\\"),
        ("\1", " "),
    )
]
_HARMLESS_COMMAND = re.compile(r"\\(?:frac|sqrt|pi|cdot|times|infty|cup|pm|(?:begin|end)\{[pb]matrix\}|\\)")
_SMALL_POWER = re.compile(r"\^(?:([0-9])(?![0-9])|\{-?([0-9]{1,2})\})(?!\^)")
_PLAIN_ALGEBRA = re.compile(r"[-+*/=<>,.()\[\]{}&0-9a-z ]+")
_NOT_ALGEBRA = re.compile(r"[a-z]{3}|\* *\*|[0-9.]e[-+]?[0-9]")  # a word, or a power written as in code
_HIGH_ROOT = re.compile(r"\\sqrt\[(?![0-9]\])")


class Math500(Task):
    name = "math500"
    gen_length = 512
    evaluation_prefill = REASONING_PREFILL

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        source = find_source(self.settings, split, *SOURCES[split])
        assert source

        def build(problem: Any, solution: Any, answer: Any) -> Item:
            return Item(as_text(problem, "the problem"), _gold(answer), as_text(solution, "the solution"))

        # A solution with an empty box has no answer to reward.
        return [item for item in read_items(source, COLUMNS, build) if item.ground_truth]

    def item(self, question: str, ground_truth: Any) -> Item:
        return Item(as_text(question, "the problem"), _gold(ground_truth))

    def instruction(self, item: Item, *, training: bool) -> str:
        return maths_instruction(item.question)

    def solution(self, item: Item) -> str:
        return boxed_solution(item.reasoning, item.ground_truth, bare=self.settings.bare_prompt)

    def grade(self, item: Item, text: str) -> Grade:
        answer = final_answer(text)
        if answer is None or len(answer) > max(MAX_ANSWER_LENGTH, 2 * len(item.ground_truth)):
            return {"correct": False, "extracted": None}
        return {"correct": is_equivalent(answer, item.ground_truth), "extracted": answer}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        has_box = last_box(answer_section(text) or "") is not None
        return {
            "correct": 2.0 * self.grade(item, text)["correct"],
            "format": 0.5 * (("<answer>" in text) + (1.0 if has_box else 0.5)),
        }


def is_equivalent(answer: str, gold: str) -> bool:
    answer, gold = normalize(answer), normalize(gold)
    if answer == gold:
        return bool(gold)
    if re.fullmatch(r"-?[1-9][0-9]* -?[1-9][0-9]*", f"{answer} {gold}"):
        return False
    return _is_tame(answer) and _is_tame(gold) and _equal_as_maths(answer, gold)


def normalize(answer: str) -> str:
    """One spelling for LaTeX that prints alike, without units or a leading `x =`."""
    for pattern, replacement in _CLEAN_UP:
        answer = pattern.sub(replacement, answer)
    return answer


def _gold(answer: Any) -> str:
    """An answer as it stands, or the last box of a solution. A few solutions write `\\boxed 2`."""
    text = re.sub(r"\\boxed ([^${]+)", r"\\boxed{\1}", as_text(answer, "the answer"))
    return (last_box(text) or "") if re.search(r"\\(boxed|fbox)", text) else text.strip()


def _is_tame(latex: str) -> bool:
    """Whether SymPy can take it at once: short, shallow algebra with small powers and no words."""
    depth = max(accumulate((char in "({[") - (char in ")}]") for char in latex), default=0)
    growth = math.prod(max(int(short or long), 1) for short, long in _SMALL_POWER.findall(latex))
    most_growth = 8 if re.search(r"[)}\]]\^", latex) else 120  # a bracket's power may be multiplied out
    rest = _HARMLESS_COMMAND.sub(" ", _SMALL_POWER.sub(" ", latex))
    is_algebra = _PLAIN_ALGEBRA.fullmatch(rest) and not _NOT_ALGEBRA.search(rest)
    is_small = len(latex) <= 100 and depth <= 3 and growth <= most_growth and not _HIGH_ROOT.search(latex)
    return bool(is_algebra and is_small)


@lru_cache(maxsize=65_536)
def _equal_as_maths(answer: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is a signal, which only the main thread can take.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    expected, given = (
        parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", parsing_timeout=seconds)
        for latex in (gold, answer)
    )
    return bool(verify(expected, given, float_rounding=12, timeout_seconds=seconds))
