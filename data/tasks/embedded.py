"""The embedded model's running sum, as a task."""

import random
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal

from rainbow_padding.data.tasks import running_sum
from rainbow_padding.data.tasks.reading import read_items
from rainbow_padding.data.tasks.task import VALIDATION_SIZE, Grade, Item, Task

TEST_SIZE, TRAINING_SIZE = 256, 20_000


class RunningSum(Task):
    name = "running_sum"
    gen_length = 64

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        if split == "test":
            return map(self.item, running_sum.held_out_questions(split, TEST_SIZE))
        if self.settings.train_data:
            return read_items(self.settings.train_data, split, [("question", "prompt")], self.item)
        return map(self.item, islice(running_sum.questions(split, random.Random(0)), TRAINING_SIZE))

    def hold_out(self, pool: list[Item]) -> tuple[list[Item], list[Item]]:
        """The splits that the embedded model was trained with."""
        train = [item for item in pool if running_sum.split_of(item.question) == "train"]
        return train, list(map(self.item, running_sum.held_out_questions("validation", VALIDATION_SIZE)))

    def item(self, question: str, ground_truth: Any = None) -> Item:
        if not (isinstance(question, str) and re.search(r"\+\d", question)):
            raise ValueError(f"{question!r:.80} is not a running sum")
        return Item(question, running_sum.solution(question))

    def solution(self, item: Item) -> str:
        return running_sum.write_answer(item.question, random.Random(item.question))

    def grade(self, item: Item, text: str) -> Grade:
        stated = re.findall(r"answer (\d+)", text)
        return {
            "correct": running_sum.is_correct(item.question, text),
            "extracted": stated[-1] if stated else None,
        }
