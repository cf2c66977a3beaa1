"""What a sweep asks: the embedded task, a file of prompts or a benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import progress
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.prompts import read_prompts
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.arms import stamps
from rainbow_padding.eval.settings import EMBEDDED_PROMPTS, EMBEDDED_TASK, QuestionSettings
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.loop import Generation, Sampler, check_prompts
from rainbow_padding.models.spec import ModelSpec

Item = dict[str, Any]
"""One answer as a cell stores it. `correct` is None where there is no grader."""


@dataclass(frozen=True)
class PromptList:
    """Prompts as one model reads them. `grade` takes a prompt and its answer."""

    name: str
    texts: list[str]
    ids: list[list[int]]
    grade: Callable[[str, str], bool] | None = None

    @classmethod
    def of_texts(
        cls, name: str, texts: Sequence[str], spec: ModelSpec, grade: Callable[[str, str], bool] | None = None
    ) -> "PromptList":
        ids = ChatEncoder(spec).prompts([[{"role": "user", "content": text}] for text in texts])
        return cls(name, list(texts), ids, grade)

    @classmethod
    def of_file(cls, path: Path, spec: ModelSpec, limit: int | None) -> "PromptList":
        ids, encoder = read_prompts(path.expanduser(), spec)[:limit], ChatEncoder(spec)
        return cls(path.name, [encoder.decode(prompt, keep_special=True) for prompt in ids], ids)

    @classmethod
    def embedded(cls, spec: ModelSpec, count: int) -> "PromptList":
        texts = running_sum.held_out_questions("test", count)
        require(len(texts) == count, f"--limit {count} is more than the {len(texts):,} test prompts on hand.")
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
        return [self.ids, self.grade is not None]

    def generate(self, sampler: Sampler, processes: Processes, label: str) -> list[Generation]:
        keys, mine = processes.share(range(len(self.ids))), {}
        with progress(label, len(keys)) as advance:

            def watch(batch: Batch) -> None:  # a few prompts all finish together, after many steps
                advance(0, f"step {int(batch.step.max()) + 1}")

            for index, answer in sampler.stream([self.ids[key] for key in keys], keys, watch):
                mine[keys[index]] = answer
                advance()
        found = {key: answer for some in processes.gather(mine) for key, answer in some.items()}
        return [found[key] for key in range(len(self.ids))]

    def answer(self, sampler: Sampler, processes: Processes, label: str) -> list[Item]:
        return [
            as_item(text, self.grade(text, answer.text) if self.grade else None, answer)
            for text, answer in zip(self.texts, self.generate(sampler, processes, label), strict=True)
        ]


@dataclass(frozen=True)
class Benchmark:
    """Prompts and grades are lm-eval's, which takes seconds to import and so is imported late."""

    name: str
    settings: QuestionSettings
    longest = 1
    """A lower bound. The harness checks every prompt when a cell starts."""

    def __post_init__(self) -> None:
        from rainbow_padding.eval.harness.items import check_task

        flags = self.settings
        check_task(self.name, flags.data_dir, flags.confirm_run_unsafe_code, flags.num_fewshot)

    def identity(self) -> object:
        folder = self.settings.data_dir and self.settings.data_dir.expanduser()
        files = stamps([*folder.glob("*"), *folder.glob(f"{self.name}/*")]) if folder else None
        return [self.name, self.settings.limit, self.settings.num_fewshot, files]

    def answer(self, sampler: Sampler, processes: Processes, label: str) -> list[Item]:
        from rainbow_padding.eval.harness.items import score_items

        scored = score_items(
            sampler.model,
            sampler.settings,
            self.name,
            padding=sampler.padding,
            limit=self.settings.limit,
            data_dir=self.settings.data_dir,
            num_fewshot=self.settings.num_fewshot,
            confirm_run_unsafe_code=self.settings.confirm_run_unsafe_code,
        )
        return [as_item(item.prompt, bool(item.correct), item.generation) for item in scored]


Questions = PromptList | Benchmark


def read_questions(settings: QuestionSettings, spec: ModelSpec) -> Questions:
    if settings.input:
        return PromptList.of_file(settings.input, spec, settings.limit)
    if settings.is_benchmark:
        return Benchmark(str(settings.task), settings)
    require(
        settings.task or spec.model_type == "tiny_base",
        f"Say what to ask {spec.name}: --task gsm8k, math500 or humaneval, or a file of prompts as --input.",
    )
    return PromptList.embedded(spec, settings.limit or EMBEDDED_PROMPTS)


def as_item(prompt: str, correct: bool | None, answer: Generation) -> Item:
    return {
        "prompt": prompt,
        "text": answer.text,
        "correct": correct,
        "length": answer.length,
        "ended": answer.ended,
        "forward_passes": answer.forward_passes,
        "tokens_processed": answer.tokens_processed,
        "canvas_length": len(answer.canvas),
    }
