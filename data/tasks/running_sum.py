"""The embedded model's task is a running sum modulo 5, built to show <eos> overflow at a tiny scale.

    Sum mod 5: +3 +9 +4
    Well +3 =3 then +9 =2 and so +4 =1 answer 1

It has what makes real chat data overflow. The length of an answer is uncertain, since filler words come
and go. Some answers give the result alone. And a small model gets the result right only by writing the steps.
"""

import random
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal, NamedTuple

from rainbow_padding.data.tasks.reading import QUESTION_COLUMNS, read_items
from rainbow_padding.data.tasks.task import VALIDATION_SIZE, Grade, Item, Split, Task

MODULUS = 5
TEST_SIZE = 256
TRAINING_SIZE = 20_000
OPENERS = ("Well", "Okay", "So", "Right", "Now", "Sure", "Fine", "Good")
FILLERS = ("then", "and", "so", "next", "now", "well", "also", "plus")
SHARE_OF_GAPS_WITH_FILLERS = 0.3


class Style(NamedTuple):
    """A style says how answers are worded."""

    share_without_steps: float
    filler_counts: Mapping[int, float]
    """This maps the length of a run of fillers to its weight."""


TEXTBOOK = Style(0.05, {count: count**-1.5 for count in range(1, 101)})
"""Pre-training nearly always shows the steps, which teach the arithmetic, and fillers of every length."""
CHAT = Style(0.25, dict.fromkeys(range(8, 25), 1))
"""In tuning, the result alone is likelier than the shortest worked answer, so overflow ends there."""


class RunningSum(Task):
    name = "running_sum"
    gen_length = 64

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        if split == "test":
            return map(self.item, held_out_questions(split, TEST_SIZE))
        items = read_items(self.settings, split, [QUESTION_COLUMNS], self.item)
        return items or map(self.item, islice(questions(split, random.Random(0)), TRAINING_SIZE))

    def hold_out(self, pool: list[Item]) -> tuple[list[Item], list[Item]]:
        """Return the splits that the embedded model was trained with."""
        train = [item for item in pool if split_of(item.question) == "train"]
        return train, list(map(self.item, held_out_questions("validation", VALIDATION_SIZE)))

    def item(self, question: str, ground_truth: Any = None) -> Item:
        if not (isinstance(question, str) and re.search(r"\+\d", question)):
            raise ValueError(f"{question!r:.80} is not a running sum")
        return Item(question, solution(question))

    def solution(self, item: Item) -> str:
        return write_answer(item.question, random.Random(item.question))

    def grade(self, item: Item, text: str) -> Grade:
        stated = re.findall(r"answer (\d+)", text)
        return {"correct": is_correct(item.question, text), "extracted": stated[-1] if stated else None}


def split_of(question: str) -> Split:
    """A question belongs to one split, whatever seed drew it."""
    bucket = zlib.crc32(question.encode()) % 10
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"


def questions(split: Split, rng: random.Random) -> Iterator[str]:
    """Yield questions with four to six distinct digits, without end."""
    while True:
        digits = rng.sample(range(1, 10), rng.randint(4, 6))
        question = f"Sum mod {MODULUS}:" + "".join(f" +{digit}" for digit in digits)
        if split_of(question) == split:
            yield question


def held_out_questions(split: Split, count: int) -> list[str]:
    """Return the first `count` distinct questions of a split, which are always the same."""
    return list(dict.fromkeys(islice(questions(split, random.Random(0)), 4 * count)))[:count]


def write_answer(question: str, rng: random.Random, style: Style = CHAT) -> str:
    def filler() -> list[str]:
        if rng.random() >= SHARE_OF_GAPS_WITH_FILLERS:
            return []
        (count,) = rng.choices([*style.filler_counts], [*style.filler_counts.values()])
        return rng.choices(FILLERS, k=count)

    words = [rng.choice(OPENERS)]
    total = 0
    if rng.random() >= style.share_without_steps:
        for digit in _digits(question):
            total = (total + digit) % MODULUS
            words += [*filler(), f"+{digit}", f"={total}"]
    return " ".join([*words, *filler(), "answer", str(solution(question))])


def training_chats(count: int, seed: int, style: Style = CHAT) -> Iterator[list[dict[str, str]]]:
    rng = random.Random(seed)
    for question in islice(questions("train", rng), count):
        answer = write_answer(question, rng, style)
        yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def solution(question: str) -> int:
    return sum(_digits(question)) % MODULUS


def is_correct(question: str, text: str) -> bool:
    """The text's last stated answer must be the solution."""
    return re.findall(r"answer (\d+)", text)[-1:] == [str(solution(question))]


def _digits(question: str) -> list[int]:
    return [int(digit) for digit in re.findall(r"\+(\d)", question)]
