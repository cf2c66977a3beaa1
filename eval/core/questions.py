"""What a model is asked: the prompts of a task or a file as that model reads them, and how an answer is graded."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.chats import PROMPT
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Grade, Item, Split, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.core.protocol import ForeignTask, TaskProtocol, has_accuracy, protocol_of, zero_shot
from rainbow_padding.eval.settings import (
    EMBEDDED_CANVASES,
    EMBEDDED_PROMPTS,
    EMBEDDED_TASK,
    PAPER_CANVASES,
    QuestionSettings,
)
from rainbow_padding.eval.task_names import open_task
from rainbow_padding.flags import override
from rainbow_padding.method.sampler.loop import Prompts, check_prompts
from rainbow_padding.models.record import STARTING_ADAPTER, read_run, run_folder
from rainbow_padding.models.spec import ModelSpec

_SOURCE_FLAGS = ("data_dir", "train_data", "split_by_grid")


@dataclass(frozen=True)
class Question:
    """A question is one prompt, with whatever is known of its right answer."""

    id: Any
    """The id is the one that its source gives it, or else its place there, from 0."""
    text: str
    """Results show this text as the `prompt`."""
    rendered: str
    """The model reads this text, which has its chat template."""
    input_ids: list[int]
    item: Item | None = None
    """A task's grader takes this item."""
    reference: str | None = None
    """A file of prompts may give an answer to compare the wording with."""

    def facts(self) -> dict[str, Any]:
        """Return what a result's row says of the question, with any fields that a task adds to its items."""
        facts = {"id": self.id, "prompt": self.text, "gold": self.reference}
        if self.item:
            facts["gold"] = self.item.ground_truth
            for field in fields(self.item):
                value = getattr(self.item, field.name)
                if field.compare and field.name not in ("question", "ground_truth") and value != "":
                    facts.setdefault(field.name, value)
        return facts


@dataclass(frozen=True)
class Questions:
    """These are questions in one model's tokens, with the task that grades them, if there is one."""

    name: str
    entries: list[Question]
    task: Task | None = None
    left_out: int = 0
    """This many test items are missing, since a model was trained on them."""

    @classmethod
    def of_split(
        cls, task: Task, split: Split, limit: int | None, spec: ModelSpec, compared: Sequence[ModelSpec] = ()
    ) -> "Questions":
        """Return a split's first items. Test puzzles that this model or a `compared` one trained on are left out."""
        left_out = leave_out_trained(task, compared or [spec]) if split == "test" else 0
        return replace(cls.of_task(task, task.items(split)[:limit], spec), left_out=left_out)

    @classmethod
    def of_task(cls, task: Task, items: Sequence[Item], spec: ModelSpec) -> "Questions":
        encoder = ChatEncoder(spec)
        entries = []
        for place, item in enumerate(items):
            messages = task.messages(item, training=False)
            prefill = task.prefill(training=False)
            if isinstance(task, ForeignTask) and messages[-1]["role"] == "assistant":
                prefill = messages.pop()["content"]
            rendered = encoder.render(messages, prefill)
            input_ids = encoder.encode_rendered(rendered)
            entries.append(Question(getattr(item, "id", place), item.question, rendered, input_ids, item))
        return cls(task.name, entries, task)

    @classmethod
    def of_file(cls, path: Path, spec: ModelSpec, limit: int | None) -> "Questions":
        prompts = read_exchanges(path.expanduser(), spec)[:limit]
        answered = sum(prompt.answer is not None for prompt in prompts)
        if 0 < answered < len(prompts):
            warn(f"Only {answered} of {len(prompts)} rows of {path} have an answer, so overlap has no mean.")
        encoder = ChatEncoder(spec)
        entries = []
        for prompt in prompts:
            text = encoder.decode(prompt.ids, keep_special=True)
            question_id = prompt.origin().get("id", prompt.index)
            entries.append(Question(question_id, text, text, prompt.ids, reference=prompt.answer))
        return cls(path.name, entries)

    @classmethod
    def of_tokens(cls, name: str, prompts: Prompts, spec: ModelSpec) -> "Questions":
        encoder = ChatEncoder(spec)
        texts = [encoder.decode(prompt, keep_special=True) for prompt in prompts]
        return cls(name, [Question(place, text, text, [*prompts[place]]) for place, text in enumerate(texts)])

    @property
    def prompts(self) -> list[list[int]]:
        return [question.input_ids for question in self.entries]

    @property
    def lengths(self) -> list[int]:
        return [len(question.input_ids) for question in self.entries]

    @property
    def protocol(self) -> TaskProtocol:
        return protocol_of(self.task) if self.task else zero_shot("as given", None)

    @property
    def has_accuracy(self) -> bool:
        return bool(self.task and has_accuracy(self.task))

    def check_fits(self, spec: ModelSpec, gen_length: int) -> None:
        """Refuse a canvas of --gen_lengths for which a prompt leaves no room."""
        try:
            check_prompts(spec, self.prompts, gen_length)
        except UserError as error:
            message = str(error).replace("--gen_length", "--gen_lengths")
            if self.protocol["shots"]:
                message += " A lower --num_fewshot shortens it."
            raise UserError(f"{self.name}: {message}") from None

    def wordings(self, spec: ModelSpec) -> list[str]:
        """Return the texts by which a row of data may ask these questions: bare, or with a task's instruction."""
        chat = [{"role": role, "content": "TEXT"} for role in ("user", "assistant", "user")]
        opening, _, between, closing = ChatEncoder(spec).render(chat).rsplit("TEXT", 3)
        # What opens the first user's turn and a later one alike is their common ending.
        user_header = commonprefix([opening[::-1], between[::-1]])[::-1] or "\0"  # noqa: RUF071
        texts = []
        for question in self.entries:
            if request := getattr(question.item, "request", None):  # a document of lm-eval's
                bare_question = next((str(request.doc[name]) for name in PROMPT if name in request.doc), "")
                texts += [question.text, bare_question]
            elif self.task and question.item:
                turns = [self.task.messages(question.item, training=flag)[-1] for flag in (True, False)]
                texts += [question.text, *(turn["content"] for turn in turns)]
            else:
                texts.append(question.text.removesuffix(closing).rpartition(user_header)[2])
        return texts

    def grade(self, question: Question, text: str) -> Grade:
        """Judge one answer: by the task's grader, or else by its overlap with the reference answer."""
        if self.task and question.item:
            return self.task.checked_grade(question.item, text)
        return {} if question.reference is None else {"overlap": overlap(text, question.reference)}


def read_questions(
    settings: QuestionSettings, spec: ModelSpec, compared: Sequence[ModelSpec] = ()
) -> Questions:
    """Return what the flags ask this model. `task_names.py` says what each task's name means."""
    if settings.input:
        require(settings.split == "test", "--split is for a --task. Give held-out prompts as --input.")
        return Questions.of_file(settings.input, spec, settings.limit)
    name = settings.task or spec.embedded_task or ""
    require(name, f"Say what to ask {spec.name}: a --task such as gsm8k, or a file of prompts as --input.")
    if settings.asks_lm_eval_version:
        hint = " `eval-tasks` and a study of `rl` have one, with d2's prompt." if name in BUILT_IN else ""
        require(settings.split == "test", f"As a benchmark, {name} has no validation split.{hint}")
    task = open_task(
        name,
        settings.data_dir,
        settings,
        prefer_lm_eval=settings.asks_lm_eval_version,
        limit=settings.limit,
        num_fewshot=settings.num_fewshot,
        fewshot_as_multiturn=settings.fewshot_as_multiturn,
    )
    if name != EMBEDDED_TASK:
        return Questions.of_split(task, settings.split, settings.limit, spec, compared)
    # The embedded task is generated, so --limit may ask for more than the task's own split holds.
    count = settings.limit or EMBEDDED_PROMPTS
    texts = running_sum.held_out_questions(settings.split, count)
    require(len(texts) == count, f"--limit {count} is more than the {len(texts):,} {settings.split} prompts.")
    return Questions.of_task(task, [task.item(text, None) for text in texts], spec)


def leave_out_trained(task: Task, specs: Sequence[ModelSpec]) -> int:
    """Drop and count the test puzzles that these RL runs or their parents met. `rl` keeps out only those it has."""
    name = task.settings.task
    if name not in ("countdown", "sudoku") or not task.settings.data_dir:
        return 0
    trained_on = set()
    runs = [spec.run for spec in specs]
    runs += [read_run(run_folder(spec.adapter) / STARTING_ADAPTER) for spec in specs if spec.adapter]
    for recorded in (run.get("settings", {}) for run in runs):
        if recorded.get("task") == name and "data_dir" in recorded:  # an export records no folder
            flags = {flag: recorded[flag] for flag in _SOURCE_FLAGS if flag in recorded}
            trained = override(TaskSettings(task=name), flags)
            folder = trained.data_dir
            if not folder or (folder.is_dir() and folder.resolve() != task.settings.data_dir.resolve()):
                trained_on.add(trained)
    try:
        return sum(task.leave_out_of_test(load_task(settings)) for settings in trained_on)
    except UserError as error:
        raise UserError(
            f"A run was trained without this --data_dir, so its training data is needed to leave out the test "
            f"puzzles that it has seen. {error} Without --data_dir, it is scored on generated puzzles."
        ) from None


def choose_canvases(
    given: Sequence[int], specs: Sequence[ModelSpec], all_questions: Sequence[Questions]
) -> list[int]:
    """Return the given canvas lengths, or else the usual ones that fit every model, in rising order."""
    tasks = sorted({questions.name for questions in all_questions})
    require(len(tasks) == 1, f"These models were made for {' and '.join(tasks)}. Give one --task or --input.")
    lengths = sorted(set(given))
    if not lengths:
        usual = EMBEDDED_CANVASES if all(spec.is_embedded for spec in specs) else PAPER_CANVASES
        longest_prompt = max(max(questions.lengths) for questions in all_questions)
        room = min(spec.context for spec in specs) - longest_prompt
        lengths = [length for length in usual if length <= room]
        if len(lengths) < 2:
            lengths = sorted({max(2, room // 4), max(2, room // 2), max(2, room)})
        if lengths != list(usual):
            listed = ", ".join(map(str, lengths))
            say(f"The context leaves room for {room} slots, so the canvases are {listed}.")
    for spec, questions in zip(specs, all_questions, strict=True):
        questions.check_fits(spec, lengths[-1])
    return lengths


def overlap(text: str, reference: str) -> float:
    """Return the F1 score of the words in common: ROUGE-1, in any alphabet. Saying a word again earns nothing."""
    words = Counter(re.findall(r"\w+", text.casefold()))
    reference_words = Counter(re.findall(r"\w+", reference.casefold()))
    return 2 * (words & reference_words).total() / max(1, words.total() + reference_words.total())
