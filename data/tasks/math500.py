"""MATH is trained on its training split and tested on MATH-500.

Departures from d2: without a box the answer section counts; the reward for a box fires; and two answers that
differ as strings are still equal if math-verify finds them so, as 0.75 and \\frac{3}{4} are.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

from rainbow_padding.console import counted, say
from rainbow_padding.data.readers.cells import as_text
from rainbow_padding.data.tasks.answers import MathsTask, answer_section, final_answer, last_box
from rainbow_padding.data.tasks.equivalence import is_equivalent
from rainbow_padding.data.tasks.reading import QUESTION_COLUMNS, read_items
from rainbow_padding.data.tasks.task import Grade, Item, without_thinking

SOURCES = {"train": ("math", "ankner/math-500"), "test": ("math500", "HuggingFaceH4/MATH-500")}
GOLD_COLUMNS = ("answer", "solution", "ground_truth", "reward_model")
COLUMNS = [("problem", *QUESTION_COLUMNS), GOLD_COLUMNS, ("solution", *GOLD_COLUMNS)]
MAX_ANSWER_LENGTH = 300


class Math500(MathsTask):
    name = "math500"
    gen_length = 512

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        items = read_items(self.settings, split, COLUMNS, self.item, *SOURCES[split])
        if blank := sum(not item.ground_truth for item in items):
            say(f"Leaving out {counted(blank, 'problem')} of the {split} split whose box is empty.")
        return [item for item in items if item.ground_truth]

    def item(self, question: str, ground_truth: Any, solution: Any = "") -> Item:
        """The ground truth is an answer as it stands, or a solution whose last box holds the answer."""
        text = as_text(ground_truth, "the answer")
        text = re.sub(r"\\boxed ([^${]+)", r"\\boxed{\1}", text)  # a few solutions write `\boxed 2`
        gold = (last_box(text) or "") if re.search(r"\\(boxed|fbox)", text) else text.strip()
        return Item(as_text(question, "the problem"), gold, as_text(solution, "the solution"))

    def grade(self, item: Item, text: str) -> Grade:
        answer = final_answer(text)
        if answer is None or len(answer) > max(MAX_ANSWER_LENGTH, 2 * len(item.ground_truth)):
            return {"correct": False, "extracted": None}
        return {"correct": is_equivalent(answer, item.ground_truth), "extracted": answer}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        text = without_thinking(text)
        has_box = last_box(answer_section(text) or "") is not None
        return {
            "correct": 2.0 * self.grade(item, text)["correct"],
            "format": 0.5 * (("<answer>" in text) + (1.0 if has_box else 0.5)),
        }
