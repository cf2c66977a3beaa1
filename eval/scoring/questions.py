"""What a sweep or a study asks: a task, a file of prompts or a benchmark."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from rainbow_padding.console import warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS
from rainbow_padding.eval.scoring.answers import Answer, answer_row
from rainbow_padding.eval.settings import D2_TASKS, EMBEDDED_PROMPTS, EMBEDDED_TASK, QuestionSettings
from rainbow_padding.extensions import identity
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten
from rainbow_padding.method.rl.objective import encode
from rainbow_padding.method.sampler.loop import Generation, check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.spec import ModelSpec

if TYPE_CHECKING:
    from rainbow_padding.eval.harness.evaluation import Evaluation
    from rainbow_padding.eval.scoring.decoder import Decoder


class TaskProtocol(TypedDict):
    """What stands behind a task's name. Scores under different protocols do not compare."""

    prompt: str
    grader: str | None
    shots: int
    fewshot_as_multiturn: bool
    """Whether each example has its own turns of the chat."""
    chat_template: bool


def zero_shot(prompt: str, grader: str | None) -> TaskProtocol:
    return TaskProtocol(prompt=prompt, grader=grader, shots=0, fewshot_as_multiturn=False, chat_template=True)


def protocol_of(task: Task) -> TaskProtocol:
    """As `rl` and `eval-tasks` ask and grade it."""
    name, is_bare = task.settings.task, task.settings.bare_prompt
    owner = f"rainbow-padding {name}" if name in BUILT_IN else identity(name).removesuffix(":")
    prompt = "bare question" if is_bare else f"d2-style {name}" if name in D2_TASKS else owner
    if wording := task.settings.wording(training=False):
        prompt = f"own wording {digest(wording, 8)}"
    return zero_shot(prompt, owner)


def describe_prompt(protocol: TaskProtocol) -> str:
    shots = f"{protocol['shots']}-shot"
    if not protocol["chat_template"]:
        return f"{shots}, no chat template"
    turns = "a turn for each example" if protocol["fewshot_as_multiturn"] else "one user turn"
    return f"{shots}, {turns}, chat template"


def describe_protocol(protocol: TaskProtocol) -> str:
    return (
        f"Prompt: {protocol['prompt']}, {describe_prompt(protocol)}. Grader: {protocol['grader'] or 'none'}."
    )


@dataclass(frozen=True)
class PromptList:
    """Prompts as one model reads them. `grade` takes a prompt and its answer."""

    name: str
    texts: list[str]
    ids: list[list[int]]
    grade: Callable[[str, str], bool] | None = None
    references: Sequence[str] = ()
    """An answer to each prompt to compare the wording with, or none at all."""
    protocol: TaskProtocol = field(default_factory=lambda: zero_shot("as given", None))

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
        items, encoder = {item.question: item for item in task.items(split)[:limit]}, ChatEncoder(spec)
        ids = [encode(task, encoder, item, training=False) for item in items.values()]

        def grade(question: str, text: str) -> bool:
            return bool(task.checked_grade(items[question], text)["correct"])

        return cls(task.name, [*items], ids, grade, protocol=protocol_of(task))

    @classmethod
    def embedded(cls, spec: ModelSpec, count: int, split: Split = "test") -> "PromptList":
        texts = running_sum.held_out_questions(split, count)
        require(
            len(texts) == count, f"--limit {count} is more than the {len(texts):,} {split} prompts on hand."
        )
        protocol = protocol_of(load_task(TaskSettings(task=EMBEDDED_TASK)))
        return replace(
            cls.of_texts(EMBEDDED_TASK, texts, spec), protocol=protocol, grade=running_sum.is_correct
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
        return [self.ids, self.grade is not None, *self.references]

    def answer(self, decoder: "Decoder", settings: SamplerSettings, label: str) -> list[Answer]:
        rows = [
            graded_row(text, self.grade(text, answer.text) if self.grade else None, answer)
            for text, answer in zip(self.texts, decoder.decode(settings, self.ids, label), strict=True)
        ]
        for row, reference in zip(rows, self.references, strict=False):
            row["overlap"] = overlap(row["text"], reference)
        return rows


class HarnessQuestions:
    """A benchmark, asked and graded as by `eval-paper` on a chat model, in one process. Making it needs no weights."""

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
    require(
        settings.split == "test" or not (settings.input or settings.is_benchmark),
        "--split validation is for running_sum, and for a study of `rl`. Give held-out prompts as --input.",
    )
    if settings.input:
        return PromptList.of_file(settings.input, spec, settings.limit)
    if settings.is_benchmark:
        return HarnessQuestions(settings, spec)
    require(
        settings.task or spec.is_embedded,
        f"Say what to ask {spec.name}: --task gsm8k, math500 or humaneval, or a file of prompts as --input.",
    )
    return PromptList.embedded(spec, settings.limit or EMBEDDED_PROMPTS, settings.split)


def overlap(text: str, reference: str) -> float:
    """The F1 score of the words in common: ROUGE-1, in any alphabet. Saying a word again earns nothing."""
    ours, theirs = (Counter(re.findall(r"\w+", one.casefold())) for one in (text, reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def graded_row(prompt: str, correct: bool | None, answer: Generation) -> Answer:
    """As a cell stores it. `correct` is None with no grader, and `overlap` with no reference answer."""
    return {"prompt": prompt, **answer_row(answer), "correct": correct, "overlap": None}
