"""What a sweep or a study asks: a task, a file of prompts or a benchmark."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.settings import EMBEDDED_PROMPTS, EMBEDDED_TASK, QuestionSettings
from rainbow_padding.files import stamps
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl.objective import encode
from rainbow_padding.method.sampler.loop import Generation, Sampler, check_prompts, decode
from rainbow_padding.models.spec import ModelSpec

Item = dict[str, Any]
"""One answer as a cell stores it. `correct` is None with no grader, and `overlap` with no reference answer."""


@dataclass(frozen=True)
class PromptList:
    """Prompts as one model reads them. `grade` takes a prompt and its answer."""

    name: str
    texts: list[str]
    ids: list[list[int]]
    grade: Callable[[str, str], bool] | None = None
    references: Sequence[str] = ()
    """An answer to each prompt to compare the wording with, or none at all."""

    @classmethod
    def of_texts(
        cls, name: str, texts: Sequence[str], spec: ModelSpec, grade: Callable[[str, str], bool] | None = None
    ) -> "PromptList":
        ids = ChatEncoder(spec).prompts([[{"role": "user", "content": text}] for text in texts])
        return cls(name, list(texts), ids, grade)

    @classmethod
    def of_file(cls, path: Path, spec: ModelSpec, limit: int | None) -> "PromptList":
        ids, answers = zip(*read_exchanges(path.expanduser(), spec)[:limit], strict=True)
        encoder, references = ChatEncoder(spec), [answer for answer in answers if answer is not None]
        if 0 < len(references) < len(ids):
            warn(f"Only {len(references)} of {len(ids)} rows of {path} have an answer, so none is compared.")
        texts = [encoder.decode(prompt, keep_special=True) for prompt in ids]
        return cls(path.name, texts, list(ids), references=references if len(references) == len(ids) else ())

    @classmethod
    def of_task(cls, task: Task, split: Split, spec: ModelSpec, limit: int | None) -> "PromptList":
        """Asked and graded as in `eval-tasks`."""
        items, encoder = {item.question: item for item in task.items(split)[:limit]}, ChatEncoder(spec)
        ids = [encode(task, encoder, item, training=False) for item in items.values()]
        return cls(
            task.name, [*items], ids, lambda q, text: bool(task.checked_grade(items[q], text)["correct"])
        )

    @classmethod
    def embedded(cls, spec: ModelSpec, count: int, split: Split = "test") -> "PromptList":
        texts = running_sum.held_out_questions(split, count)
        require(
            len(texts) == count, f"--limit {count} is more than the {len(texts):,} {split} prompts on hand."
        )
        return cls.of_texts(EMBEDDED_TASK, texts, spec, running_sum.is_correct)

    @property
    def longest(self) -> int:
        return max(map(len, self.ids))

    def check_fits(self, spec: ModelSpec, gen_length: int) -> None:
        try:
            check_prompts(spec, self.ids, gen_length)
        except UserError as error:
            raise UserError(str(error).replace("--gen_length", "--gen_lengths")) from None

    def identity(self) -> object:
        """Changes whenever the items do."""
        return [self.ids, self.grade is not None, *self.references]

    def generate(self, sampler: Sampler, processes: Processes, label: str) -> list[Generation]:
        return decode(sampler, self.ids, processes, label)

    def answer(self, sampler: Sampler, processes: Processes, label: str) -> list[Item]:
        items = [
            as_item(text, self.grade(text, answer.text) if self.grade else None, answer)
            for text, answer in zip(self.texts, self.generate(sampler, processes, label), strict=True)
        ]
        for item, reference in zip(items, self.references, strict=False):
            item["overlap"] = overlap(item["text"], reference)
        return items


@dataclass(frozen=True)
class Benchmark:
    """Prompts and grades are lm-eval's, which takes seconds to import and so is imported late."""

    name: str
    settings: QuestionSettings
    longest: int
    """Tokens in the longest prompt, as one model reads it."""

    @classmethod
    def of(cls, settings: QuestionSettings, spec: ModelSpec) -> "Benchmark":
        from rainbow_padding.eval.harness.items import longest_prompt

        name = str(settings.task)
        return cls(name, settings, longest_prompt(spec, name, **_harness_options(settings)))

    def identity(self) -> object:
        folder = self.settings.data_dir and self.settings.data_dir.expanduser()
        files = stamps([*folder.glob("*"), *folder.glob(f"{self.name}/*")]) if folder else None
        return [self.name, self.settings.limit, self.settings.num_fewshot, files]

    def answer(self, sampler: Sampler, processes: Processes, label: str) -> list[Item]:
        from rainbow_padding.eval.harness.items import score_items

        options = _harness_options(self.settings)
        scored = score_items(sampler.model, sampler.settings, self.name, padding=sampler.padding, **options)
        return [as_item(item.prompt, bool(item.correct), item.generation) for item in scored]


Questions = PromptList | Benchmark


def read_questions(settings: QuestionSettings, spec: ModelSpec) -> Questions:
    require(
        settings.split == "test" or not (settings.input or settings.is_benchmark),
        "--split validation is for running_sum, and for a study of `rl`. Give held-out prompts as --input.",
    )
    if settings.input:
        return PromptList.of_file(settings.input, spec, settings.limit)
    if settings.is_benchmark:
        return Benchmark.of(settings, spec)
    require(
        settings.task or spec.is_embedded,
        f"Say what to ask {spec.name}: --task gsm8k, math500 or humaneval, or a file of prompts as --input.",
    )
    return PromptList.embedded(spec, settings.limit or EMBEDDED_PROMPTS, settings.split)


def check_fits(questions: Questions, spec: ModelSpec, gen_length: int) -> None:
    if isinstance(questions, PromptList):
        questions.check_fits(spec, gen_length)
    else:
        what = f"The longest prompt of {questions.name} ({questions.longest} tokens) plus the canvas ({gen_length})"
        spec.check_fits(questions.longest + gen_length, what, "Lower --gen_lengths or --num_fewshot.")


def overlap(text: str, reference: str) -> float:
    """The F1 score of the words in common: ROUGE-1, in any alphabet. Saying a word again earns nothing."""
    ours, theirs = (Counter(re.findall(r"\w+", one.casefold())) for one in (text, reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def as_item(prompt: str, correct: bool | None, answer: Generation) -> Item:
    return {
        "prompt": prompt,
        "text": answer.text,
        "correct": correct,
        "overlap": None,
        "length": answer.length,
        "ended": answer.ended,
        "forward_passes": answer.forward_passes,
        "tokens_processed": answer.tokens_processed,
        "canvas_length": len(answer.canvas),
    }


def _harness_options(settings: QuestionSettings) -> dict[str, Any]:
    return {
        name: getattr(settings, name)
        for name in ("limit", "data_dir", "num_fewshot", "confirm_run_unsafe_code")
    }
