"""Define a task. RL, evaluation and `score` all go through this interface, so they share one grader."""

import hashlib
import heapq
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from rainbow_padding.console import counted, say
from rainbow_padding.data.tasks.settings import PLACEHOLDER, TaskSettings
from rainbow_padding.errors import UserError, require

Split = Literal["train", "validation", "test"]
Grade = dict[str, Any]
"""A grade holds `correct` (a bool, or a share from 0 to 1), and may hold `extracted` and other measures."""

VALIDATION_SIZE = 256
_END_MARKER = re.compile(r"<\|(?:eot_id|endoftext|im_end)\|>")
_MARKER = re.compile(r"<\|\w{1,40}\|>")


@dataclass(frozen=True, slots=True)
class Item:
    question: str
    ground_truth: Any
    """The ground truth is a JSON value, as in d2's generation files."""
    reasoning: str = ""
    """This is the data set's worked solution, if it has one."""


Reward = Callable[[Item, str], float]


class Task(ABC):
    """A subclass supplies `read` and `grade`; the rest has defaults. `text` never holds special tokens."""

    name = ""
    gen_length = 256
    """Rollouts and evaluation use a canvas of this length."""
    evaluation_prefill = ""

    def __init__(self, settings: TaskSettings | None = None) -> None:
        self.settings = settings or TaskSettings()
        self.extra_rewards: dict[str, Reward] = {}

    @abstractmethod
    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        """Return the items as their source has them. `items` takes out the overlap and the validation split."""

    @abstractmethod
    def grade(self, item: Item, text: str) -> Grade:
        """Judge one answer."""

    def instruction(self, item: Item, *, training: bool) -> str:
        """Return the user's turn."""
        return self.bare_question(item)

    def bare_question(self, item: Item) -> str:
        """Return the user's turn under --bare_prompt."""
        return item.question

    def placeholders(self, item: Item) -> dict[str, str]:
        """Return the text that replaces `{question}` and the like in the text of --instruction."""
        return {"question": item.question}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        """Return the task's reward components. Every call gives the same names."""
        return {"correct": float(self.checked_grade(item, text)["correct"])}

    def solution(self, item: Item) -> str:
        """Return the target for SFT: a right answer, in the form that the training prompt asks for."""
        return item.reasoning or str(item.ground_truth)

    def key(self, item: Item) -> str:
        """Return a text that is equal for two items that pose the same problem."""
        return " ".join(item.question.casefold().split())

    def item(self, question: str, ground_truth: Any) -> Item:
        """Build an item from a file's cells, or raise a ValueError that says why they are not this task's."""
        return Item(question, ground_truth)

    def summarize(self, grades: Sequence[Grade]) -> dict[str, float]:
        """Return shares from 0 to 1. The first is `accuracy`, the mean of `correct`."""
        summary = {"accuracy": sum(float(grade["correct"]) for grade in grades) / len(grades)}
        if all("extracted" in grade for grade in grades):
            summary["parsed"] = sum(grade["extracted"] is not None for grade in grades) / len(grades)
        return summary

    def items(self, split: Split) -> list[Item]:
        """Return the same items in the same order on every call. No problem is in two splits."""
        items = self._test if split == "test" else self._train_and_validation[split == "validation"]
        require(items, f"The {split} split of {self.name} is empty. Give more items outside the test set.")
        return items

    def messages(self, item: Item, *, training: bool) -> list[dict[str, str]]:
        if wording := self.settings.wording(training=training):
            values = self.placeholders(item)
            content = PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), wording)
        elif self.settings.bare_prompt:
            content = self.bare_question(item)
        else:
            content = self.instruction(item, training=training)
        return [{"role": "user", "content": content}]

    def prefill(self, *, training: bool) -> str:
        """Return the start of the assistant's turn. It belongs to the prompt, and is not graded."""
        wording = self.settings.wording(training=training)
        is_asked_for = self.evaluation_prefill in wording if wording else not self.settings.bare_prompt
        return self.evaluation_prefill if is_asked_for and not training else ""

    def solved_chat(self, item: Item) -> list[dict[str, str]]:
        """Return a row of SFT data."""
        return [*self.messages(item, training=True), {"role": "assistant", "content": self.solution(item)}]

    def checked_grade(self, item: Item, text: str) -> Grade:
        """Cut the answer and grade it. Raise a UserError if `grade` raises or returns no grade."""
        text = cut_answer(text)
        try:
            grade = self.grade(item, text)
        except Exception as error:  # users' code may raise anything
            raise UserError(f"`grade` of {self.name} raised {error!r} {_context(item, text)}.") from error
        require(
            isinstance(grade, Mapping) and _is_finite(grade.get("correct")) and 0 <= grade["correct"] <= 1,
            f"`grade` of {self.name} returned {grade!r:.80} {_context(item, text)}. "
            'It must return a dict such as {"correct": True}, where `correct` is a bool or a number from 0 to 1.',
        )
        return dict(grade)

    def rewards(self, item: Item, text: str) -> dict[str, float]:
        """Return the components whose sum RL maximises. Raise a UserError if any raises or is not finite."""
        text = cut_answer(text, keep_thinking=True)  # a user's reward may judge the trace's form or length
        context = _context(item, text)
        source = self.name
        try:
            parts = dict(self.reward_parts(item, text))
            for source, reward in self.extra_rewards.items():
                # Two components of one name both count.
                parts[f"extra_{source}" if source in parts else source] = reward(item, text)
        except UserError:
            raise
        except Exception as error:  # users' code may raise anything
            raise UserError(f"The reward {source} raised {error!r} {context}. Fix it and resume.") from error
        for name, value in parts.items():
            if not _is_finite(value):
                raise UserError(f"The reward {name} returned {value!r:.80} {context}. It must be finite.")
        return {name: float(value) for name, value in parts.items()}

    def hold_out(self, pool: list[Item]) -> tuple[list[Item], list[Item]]:
        """Split `pool` into training and validation items by a hash, so neither seed nor row order matters."""
        keys = [self.key(item) for item in pool]
        distinct = dict(zip(keys, pool, strict=True))
        size = min(VALIDATION_SIZE, math.ceil(len(distinct) / 10))
        chosen = heapq.nsmallest(size, distinct, key=stable_hash)
        test = self.test_keys()
        if leaked := sum(key in test for key in keys):
            say(f"Leaving {counted(leaked, 'test item')} out of the training data of {self.name}.")
        held_out = test.union(chosen)
        train = [item for key, item in zip(keys, pool, strict=True) if key not in held_out]
        return train, [distinct[key] for key in chosen if key not in test]

    def test_keys(self) -> set[str]:
        """Return the keys of the problems that training and validation must not hold."""
        return {self.key(item) for item in self._test}

    def leave_out_of_test(self, trained: "Task") -> int:
        """Drop the test items that a run on `trained` may have learned or been chosen on, and count them."""
        seen = {trained.key(item) for split in trained._train_and_validation for item in split}
        total = len(self._test)
        self._test[:] = [item for item in self._test if self.key(item) not in seen]
        say(f"Scoring the {len(self._test):,} of {total:,} test items that were not in the run's data.")
        return total - len(self._test)

    @cached_property
    def _test(self) -> list[Item]:
        return list(self.read("test"))

    @cached_property
    def _train_and_validation(self) -> tuple[list[Item], list[Item]]:
        return self.hold_out(list(self.read("train")))


def cut_answer(text: str, *, keep_thinking: bool = False) -> str:
    """Return what every grader sees of an answer: the text before the first end marker, without its thinking.

    The sampler stops at an end token. But d2's files spell such tokens out, and so may a model.
    """
    text = _MARKER.sub("", _END_MARKER.split(text, maxsplit=1)[0])
    return text if keep_thinking else without_thinking(text)


def without_thinking(text: str, end: str = "</think>") -> str:
    """Remove each thinking trace. The prompt may have opened it, and the canvas may have cut it off."""
    text = re.sub(rf"(?s)<think>.*?(?:{re.escape(end)}\s*|\Z)", "", text)
    return text.rpartition(end)[2].lstrip() if end in text else text


def stable_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _context(item: Item, text: str) -> str:
    return f"on the question {item.question[:80]!r} and the text {text[:80]!r}"


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # not one number: text, an array, a tensor
        return False
