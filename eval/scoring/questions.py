"""What a sweep or a study asks: a task, a file of prompts or a benchmark."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rainbow_padding.console import warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Item, Split, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.core.protocol import (
    ForeignTask,
    TaskProtocol,
    has_accuracy,
    protocol_of,
    zero_shot,
)
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS
from rainbow_padding.eval.scoring.answers import Answer, answer_row
from rainbow_padding.eval.settings import EMBEDDED_PROMPTS, EMBEDDED_TASK, QuestionSettings
from rainbow_padding.eval.task_names import open_task
from rainbow_padding.extensions import code_digests
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten
from rainbow_padding.method.sampler.loop import Generation, check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.spec import ModelSpec

if TYPE_CHECKING:
    from rainbow_padding.eval.harness.evaluation import Evaluation
    from rainbow_padding.eval.scoring.decoder import Decoder


@dataclass(frozen=True)
class PromptList:
    """Prompts as one model reads them. `grade` takes a prompt's place and its answer, and adds to the row."""

    name: str
    texts: list[str]
    ids: list[list[int]]
    grade: Callable[[int, str], Answer] | None = None
    references: Sequence[str] = ()
    """An answer to each prompt to compare the wording with, or none at all."""
    protocol: TaskProtocol = field(default_factory=lambda: zero_shot("as given", None))
    grading_key: Sequence[object] = ()
    """What decides the grades of a task that is not built in."""
    has_accuracy: bool = False

    @classmethod
    def of_texts(cls, name: str, texts: Sequence[str], spec: ModelSpec) -> "PromptList":
        ids = ChatEncoder(spec).prompts([[{"role": "user", "content": text}] for text in texts])
        return cls(name, list(texts), ids)

    @classmethod
    def of_file(cls, path: Path, spec: ModelSpec, limit: int | None) -> "PromptList":
        prompts = read_exchanges(path.expanduser(), spec)[:limit]
        ids, answers = [prompt.ids for prompt in prompts], [prompt.answer for prompt in prompts]
        encoder, references = ChatEncoder(spec), [answer for answer in answers if answer is not None]
        if 0 < len(references) < len(ids):
            warn(f"Only {len(references)} of {len(ids)} rows of {path} have an answer, so none is compared.")
            references = []
        texts = [encoder.decode(prompt, keep_special=True) for prompt in ids]
        return cls(path.name, texts, ids, references=references)

    @classmethod
    def of_task(cls, task: Task, split: Split, spec: ModelSpec, limit: int | None) -> "PromptList":
        """Asked and graded as in `eval-tasks`."""
        items, encoder = task.items(split)[:limit], ChatEncoder(spec)
        ids = [encoder.encode_rendered(render_prompt(task, item, encoder)) for item in items]

        def grade(place: int, text: str) -> Answer:
            found = task.checked_grade(items[place], text)
            if isinstance(task, ForeignTask):
                return {"correct": found["correct"], "score": task.score_of(found)}
            if found["correct"] not in (0, 1):
                warn(f"`grade` of {task.name} gives partial credit. All but 0 counts as correct.")
            return {"correct": bool(found["correct"])}

        return cls(
            task.name,
            [item.question for item in items],
            ids,
            grade,
            protocol=protocol_of(task),
            grading_key=_grading_key(task, items),
            has_accuracy=has_accuracy(task),
        )

    @classmethod
    def embedded(cls, spec: ModelSpec, count: int, split: Split = "test") -> "PromptList":
        texts = running_sum.held_out_questions(split, count)
        require(
            len(texts) == count, f"--limit {count} is more than the {len(texts):,} {split} prompts on hand."
        )
        protocol = protocol_of(load_task(TaskSettings(task=EMBEDDED_TASK)))
        return replace(
            cls.of_texts(EMBEDDED_TASK, texts, spec),
            protocol=protocol,
            grade=lambda place, text: {"correct": running_sum.is_correct(texts[place], text)},
            has_accuracy=True,
        )

    @property
    def lengths(self) -> list[int]:
        return [*map(len, self.ids)]

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def check_fits(self, spec: ModelSpec, gen_length: int) -> None:
        try:
            check_prompts(spec, self.ids, gen_length)
        except UserError as error:
            raise UserError(str(error).replace("--gen_length", "--gen_lengths")) from None

    @property
    def key(self) -> object:
        """Changes whenever the items do."""
        return [self.ids, self.grade is not None, *self.references, *self.grading_key]

    def answer(self, decoder: "Decoder", settings: SamplerSettings, label: str) -> list[Answer]:
        rows = [
            graded_row(self.texts[place], None, answer)
            | (self.grade(place, answer.text) if self.grade else {})
            for place, answer in enumerate(decoder.decode(settings, self.ids, label))
        ]
        for row, reference in zip(rows, self.references, strict=False):
            row["overlap"] = overlap(row["text"], reference)
        return rows


class HarnessQuestions:
    """A benchmark, asked and graded as by `eval-paper` on a chat model, in one process. Making it needs no weights."""

    has_accuracy = True

    def __init__(self, settings: QuestionSettings, spec: ModelSpec) -> None:
        self.name, self.settings = str(settings.task), settings
        self.benchmark = BENCHMARKS[self.name]
        evaluation = self._evaluation(skeleton(spec), gen_length=1)
        task = evaluation.tasks[self.benchmark.task]
        self.ids = ids = [evaluation.model.queries(request)[0].prompt for request in task.instances]
        self.lengths = [*map(len, ids)]
        self.longest = max(self.lengths)
        self.protocol = evaluation.protocol(self.benchmark.task, self.benchmark.metrics[:1])
        self.key = digest([self.name, ids, [request.doc for request in task.instances]])

    def check_fits(self, spec: ModelSpec, gen_length: int) -> None:
        what = f"The longest prompt of {self.name} ({self.longest} tokens) plus the canvas ({gen_length})"
        spec.check_fits(self.longest + gen_length, what, "Lower --gen_lengths or --num_fewshot.")

    def answer(self, decoder: "Decoder", settings: SamplerSettings, label: str) -> list[Answer]:
        sampler, store = decoder.sampler(settings), decoder.store(settings, self.key)
        flags = flatten(sampler.settings) | {"use_cache": store and str(store.folder)}
        evaluation = self._evaluation(sampler.model, sampler.padding, **flags)
        name, (metric, _, reading) = self.benchmark.task, self.benchmark.metrics[0].partition(",")
        return [
            graded_row(
                evaluation.tasks[name].doc_to_text(sample["doc"]),
                bool(sample[metric]),
                Generation(**evaluation.model.replies[name][sample["doc_id"]][0]["generation"]),
            )
            for sample in evaluation.run()["samples"][name]
            if sample["filter"] == reading
        ]

    def _evaluation(self, *model: Any, **model_args: Any) -> "Evaluation":
        # lm-eval takes seconds to import.
        from rainbow_padding.eval.harness.evaluation import Evaluation, Prompting
        from rainbow_padding.eval.harness.model import HarnessModel
        from rainbow_padding.eval.harness.tasks import TaskLoader

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        names = ("data_dir", "num_fewshot", "confirm_run_unsafe_code")
        loaded = TaskLoader(**{name: getattr(self.settings, name) for name in names}).load(
            [self.benchmark.task]
        )
        prompting = Prompting(
            limit=self.settings.limit, fewshot_as_multiturn=self.settings.fewshot_as_multiturn
        )
        return Evaluation(HarnessModel(*model, **model_args), loaded, prompting)


Questions = PromptList | HarnessQuestions


def read_questions(settings: QuestionSettings, spec: ModelSpec) -> Questions:
    """`task_names.py` says what each name means."""
    name, split, limit = settings.task, settings.split, settings.limit
    if settings.input:
        require(split == "test", "--split validation is for a --task. Give held-out prompts as --input.")
        return PromptList.of_file(settings.input, spec, limit)
    if settings.is_benchmark:
        hint = " `eval-tasks` and a study of `rl` have one, with d2's prompt." if name in BUILT_IN else ""
        require(split == "test", f"As a benchmark, {name} has no validation split.{hint}")
        return HarnessQuestions(settings, spec)
    if not (name := name or spec.own_task):
        raise UserError(
            f"Say what to ask {spec.name}: a --task such as gsm8k, or a file of prompts as --input."
        )
    if name == EMBEDDED_TASK:
        return PromptList.embedded(spec, limit or EMBEDDED_PROMPTS, split)
    examples = {flag: getattr(settings, flag) for flag in ("num_fewshot", "fewshot_as_multiturn")}
    task = open_task(name, settings.data_dir, settings, limit=limit, **examples)
    return PromptList.of_task(task, split, spec, limit)


def render_prompt(task: Task, item: Item, encoder: ChatEncoder) -> str:
    """As a model is asked in evaluation."""
    messages = task.messages(item, training=False)
    if isinstance(task, ForeignTask) and messages[-1]["role"] == "assistant":
        return encoder.render(messages[:-1], messages[-1]["content"])
    return encoder.render(messages, task.prefill(training=False))


def _grading_key(task: Task, items: Sequence[Item]) -> list[object]:
    if isinstance(task, ForeignTask):
        return task.grading_key(items)
    code = code_digests({"task": task.settings.task})
    return [code, [item.ground_truth for item in items]] if code else []


def overlap(text: str, reference: str) -> float:
    """The F1 score of the words in common: ROUGE-1, in any alphabet. Saying a word again earns nothing."""
    ours, theirs = (Counter(re.findall(r"\w+", one.casefold())) for one in (text, reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def graded_row(prompt: str, correct: bool | None, answer: Generation) -> Answer:
    """As a cell stores it. `correct` is None with no grader, and `overlap` with no reference answer."""
    return {"prompt": prompt, **answer_row(answer), "correct": correct, "overlap": None}
