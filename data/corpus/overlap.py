"""Find training rows that hold a benchmark's test question.

A row overlaps a question when it has over half of the question's runs of 8 words, ignoring letter case and
punctuation. One shared run would not do: many problems share a stock phrase. A question of under 8 words
must make up a whole line of the row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rainbow_padding.data.readers.chats import ChatReader
from rainbow_padding.data.readers.files import refuse
from rainbow_padding.data.readers.sources import local_files, open_source
from rainbow_padding.errors import UserError, require

RUN_WORDS = 8
LONG_PROMPT_WORDS = 12
BENCHMARKS = {
    "gsm8k": ("openai/gsm8k:main", "test"),
    "math500": ("HuggingFaceH4/MATH-500", "test"),
    "humaneval": ("openai/openai_humaneval", "test"),
    "mmlu": ("cais/mmlu:all", "test"),
    "hellaswag": ("Rowan/hellaswag", "validation"),
}
TEST_PROMPT = "holds a test prompt"
_FLAG = "--decontaminate"
_WORD = re.compile(r"\w+")


def check_benchmarks(names: Sequence[str]) -> None:
    """Fail on a name that is neither a known benchmark, a file nor a hub id. Nothing is fetched."""
    for name in names:
        try:
            local_files(*BENCHMARKS.get(name, (name, "test")), _FLAG)
        except UserError as error:
            raise UserError(f"{error} Known benchmarks are {', '.join(BENCHMARKS)}.") from None


class Overlap:
    """This is an index of test questions. Called on a text, it says which benchmark the text overlaps."""

    def __init__(self, names: Sequence[str]) -> None:
        self._questions: list[tuple[str, int]] = []  # the benchmark, and the number of distinct runs
        self._questions_with: dict[int, list[int]] = {}
        self._short: dict[tuple[str, ...], str] = {}
        for name in names:
            questions = [words for question in _read_questions(name) if (words := _words(question))]
            require(questions, f"{_FLAG} {name} holds no questions.")
            for words in questions:
                runs = _runs(words)
                if not runs:
                    self._short[words] = f"overlaps {name}"
                for run in runs:
                    self._questions_with.setdefault(run, []).append(len(self._questions))
                self._questions.append((name, len(runs)))

    def __call__(self, text: str) -> str | None:
        shared = Counter(index for run in _runs(_words(text)) for index in self._questions_with.get(run, ()))
        for index, count in sorted(shared.items()):
            name, total = self._questions[index]
            if 2 * count > total:
                return f"overlaps {name}"
        lines = map(_words, re.split(r"\n|<\|", text)) if self._short else ()  # `<|` opens a turn marker
        return next((self._short[line] for line in lines if line in self._short), None)


def exact_overlap(prompts: Sequence[str]) -> Callable[[str], str | None]:
    """Make a filter for texts that hold the whole of one of `prompts`, since puzzles share too many runs of words.

    A short prompt must make up whole lines. A long one may have other words around it, such as `Question:`.
    """
    by_opening = defaultdict(list)
    for words in map(_words, prompts):
        if len(words) >= LONG_PROMPT_WORDS:
            by_opening[words[:LONG_PROMPT_WORDS]].append(words)
    wanted = {_lines(prompt) for prompt in prompts} - {()}
    sizes = {len(lines) for lines in wanted}

    def reason_to_drop(text: str) -> str | None:
        words = _words(text)
        for start in range(len(words)):
            for prompt in by_opening.get(words[start : start + LONG_PROMPT_WORDS], ()):
                if words[start : start + len(prompt)] == prompt:
                    return TEST_PROMPT
        lines = _lines(text)
        windows = (lines[start : start + size] for size in sizes for start in range(len(lines)))
        return None if wanted.isdisjoint(windows) else TEST_PROMPT

    return reason_to_drop


def _lines(text: str) -> tuple[str, ...]:
    lines = re.split(r"\n|<\|\w+\|>", text.casefold())
    return tuple(" ".join(line.split()) for line in lines if line.strip())


def _read_questions(name: str) -> Iterator[str]:
    reader = ChatReader()  # its report is never shown
    source = open_source(*BENCHMARKS.get(name, (name, "test")), _FLAG)
    for record in source.records(reader.columns | {"ctx"}):
        fields = {"prompt": record.fields["ctx"]} if "ctx" in record.fields else record.fields  # HellaSwag
        try:
            chat = reader.read(reader.open(replace(record, fields=fields)))
        except UserError as error:
            refuse(record.where, str(error))
        yield "\n".join(turn.content for turn in chat.turns if turn.role == "user")


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.casefold()))


def _runs(words: tuple[str, ...]) -> set[int]:
    return {hash(words[start : start + RUN_WORDS]) for start in range(len(words) - RUN_WORDS + 1)}
