"""MATH: trained on its training split and tested on MATH-500.

Departures from d2: without a box the answer section counts; the reward for a box fires; and two answers that
differ as strings are still equal if math-verify finds them so, as 0.75 and \\frac{3}{4} are.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

from rainbow_padding.console import counted, say
from rainbow_padding.data.readers.cells import as_text
from rainbow_padding.data.tasks.answers import (
    REASONING_PREFILL,
    answer_section,
    boxed_solution,
    final_answer,
    last_box,
    maths_instruction,
)
from rainbow_padding.data.tasks.equivalence import is_equivalent
from rainbow_padding.data.tasks.reading import find_source, read_items
from rainbow_padding.data.tasks.task import Grade, Item, Task

SOURCES = {"train": ("math", "ankner/math-500"), "test": ("math500", "HuggingFaceH4/MATH-500")}
COLUMNS = (
    ("problem", "question"),
    ("solution", "answer", "ground_truth"),
    ("answer", "solution", "ground_truth"),
)
MAX_ANSWER_LENGTH = 300


class Math500(Task):
    name = "math500"
    gen_length = 512
    evaluation_prefill = REASONING_PREFILL

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        source = find_source(self.settings, split, *SOURCES[split])
        assert source

        def build(problem: Any, solution: Any, answer: Any) -> Item:
            return Item(as_text(problem, "the problem"), _gold(answer), as_text(solution, "the solution"))

        items = read_items(source, COLUMNS, build)
        answered = [item for item in items if item.ground_truth]
        if len(answered) < len(items):
            say(
                f"{source.name}: leaving out {counted(len(items) - len(answered), 'problem')} whose box is empty."
            )
        return answered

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


def _gold(answer: Any) -> str:
    """An answer as it stands, or the last box of a solution. A few solutions write `\\boxed 2`."""
    text = re.sub(r"\\boxed ([^${]+)", r"\\boxed{\1}", as_text(answer, "the answer"))
    return (last_box(text) or "") if re.search(r"\\(boxed|fbox)", text) else text.strip()
