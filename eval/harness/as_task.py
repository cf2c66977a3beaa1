"""Make a `Task` of a generative lm-eval task, with its documents, prompts, stop strings, filter and main metric."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks._yaml_loader import load_yaml

from rainbow_padding.console import say, warn
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Grade, Item, Split, cut_answer
from rainbow_padding.errors import require
from rainbow_padding.eval.core.protocol import ForeignTask, TaskProtocol
from rainbow_padding.eval.harness.config import LENGTH_NAMES
from rainbow_padding.eval.harness.tasks import TaskLoader, before_stop, build_requests, explained, protocol_of
from rainbow_padding.eval.task_names import PAPER_BENCHMARKS, HarnessTaskSettings, find_yaml

_ACCURACY = re.compile(r"(^|_)(acc|accuracy|em|exact|exact_match|math_verify|pass@1|pass_at_1)($|_)")
_ID_COLUMNS = ("id", "task_id", "unique_id")


@dataclass(frozen=True, slots=True)
class Document(Item):
    id: Any = None
    request: Any = field(default=None, compare=False)
    """This is lm-eval's `Instance`. Its context is the chat, as JSON."""


class HarnessTask(ForeignTask):
    """A grade has each of the task's metrics. If the main one is a mean, its value is also the `score`."""

    def __init__(self, name: str, data_dir: Path | None, settings: HarnessTaskSettings, **flags: Any) -> None:
        """`flags` are lm-eval's `limit`, `num_fewshot` and `fewshot_as_multiturn`."""
        super().__init__(TaskSettings(data_dir=data_dir))
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self.name = name
        lm_eval_name = PAPER_BENCHMARKS.get(name, name)
        with explained([name]):  # before any download
            stated = load_yaml(find_yaml(lm_eval_name, settings.include_path), resolve_func=False)
        self._require_generative(stated.get("output_type"))
        self._config = EvaluatorConfig(tasks=[lm_eval_name], apply_chat_template=True, **flags)
        self._config.include_path = settings.include_path
        self._config.confirm_run_unsafe_code = settings.confirm_run_unsafe_code
        self._task = TaskLoader(self._config, data_dir).load()["tasks"][lm_eval_name]
        self._require_generative(self._task.OUTPUT_TYPE)
        self._documents: dict[Split, list[Item]] = {}
        self._splits = {split: self._task.get_config(f"{split}_split") for split in ("test", "validation")}
        self._has_two_splits = len(set(self._splits.values()) - {None}) == 2
        options = self._task.get_config("generation_kwargs") or {}
        self.gen_length = next((int(options[key]) for key in LENGTH_NAMES if key in options), self.gen_length)

        # A chat model seldom keeps to a strict format, so the flexible filter and metric come first.
        filters = {ensemble.name: ensemble for ensemble in self._task._filters}
        self._filter = filters.get("flexible-extract", self._task._filters[0])
        # This trial also shows a broken grader before decoding.
        _, computed = self._measure(self.items("test")[0], "0")
        candidates = ["math_verify", *self._task.aggregation(), *computed]
        self._metric = next((key for key in candidates if computed.get(key) is not None), "")
        self._aggregation = self._task.aggregation().get(self._metric, mean)
        self.has_accuracy = bool(_ACCURACY.search(self._metric)) and self._aggregation is mean
        if not self.has_accuracy:
            say(f"{name} has no accuracy. It is scored by {self._metric or 'no metric'}.")

    @property
    def protocol(self) -> TaskProtocol:
        metrics = [f"{self._metric},{self._filter.name}"] if self._metric else []
        return protocol_of(self._task, self._config, metrics)

    def read(self, split: Split) -> list[Item]:
        task = self._task
        source = self._splits.get(split)
        require(
            split == "test" or (source and self._has_two_splits),
            f"{self.name} has no {split} split beside its test set. Name one as validation_split in your YAML.",
        )
        has_examples = task.fewshot_cfg.split or task.fewshot_cfg.samples or task.has_training_docs()
        if split == "validation" and not has_examples:
            # The examples come from this split. Told so, lm-eval keeps a question out of its own examples.
            task.fewshot_cfg.split = source
        task.set_config("test_split", source)
        build_requests(task, self._config, lambda chat, **_: json.dumps(chat))
        require(
            all(request.idx == 0 and request.repeats == 1 for request in task.instances),
            f"{self.name} is not one answer to each question. Use `eval --tasks {self.name}`.",
        )
        documents: list[Item] = []
        for request in task.instances:
            doc = request.doc
            doc_id = next((doc[column] for column in _ID_COLUMNS if column in doc), request.doc_id)
            question = str(task.doc_to_text(doc))
            documents.append(Document(question, task.doc_to_target(doc), id=doc_id, request=request))
        return documents

    def items(self, split: Split) -> list[Item]:
        if split not in self._documents:
            self._documents[split] = self.read(split)
        return self._documents[split]

    def item(self, question: str, ground_truth: Any) -> Item:
        """Find the whole document, which the grader needs. The ground truth tells apart those that ask the same."""
        documents = self._by_question[question.strip()]
        if not documents:
            raise ValueError(f"{self.name} does not ask {question!r:.80}")
        matches = [item for item in documents if str(item.ground_truth).strip() == str(ground_truth).strip()]
        if not matches and len({str(item.ground_truth) for item in documents}) > 1:
            raise ValueError(f"{self.name} asks this with several answers, and the row has none of them")
        if not matches and ground_truth not in (None, ""):
            warn(f"Where a row's ground truth is not that of {self.name}, the task's own counts.")
        return (matches or documents)[0]

    def messages(self, item: Item, *, training: bool) -> list[dict[str, str]]:
        """Return the chat. If the task starts the answer, the last turn is the assistant's."""
        assert isinstance(item, Document)
        return list(json.loads(item.request.args[0]))

    def grade(self, item: Item, text: str) -> Grade:
        extracted, metrics = self._measure(item, text)
        value = metrics.get(self._metric)
        score = float(value) if self._aggregation is mean and isinstance(value, Real | np.bool_) else None
        grade = metrics | {"correct": None, "extracted": extracted, "score": score}
        if self.has_accuracy:
            grade["correct"] = score == 1 if score in (0, 1, None) else score
        return grade

    def checked_grade(self, item: Item, text: str) -> Grade:
        return super().checked_grade(item, text) if self.has_accuracy else self.grade(item, cut_answer(text))

    def summarize(self, grades: Sequence[Grade]) -> dict[str, float]:
        """Return the accuracy, or else the main metric on its own scale and under lm-eval's name for it."""
        if self.has_accuracy:
            return {"accuracy": super().summarize(grades)["accuracy"]}
        values = [grade[self._metric] for grade in grades if grade.get(self._metric) is not None]
        with explained([self.name]):
            return {f"{self._metric},{self._filter.name}": float(self._aggregation(values))} if values else {}

    def _require_generative(self, output_type: str | None) -> None:
        require(
            output_type in (None, "generate_until"),
            f"{self.name} is scored by likelihood, and writes no answer. Use `eval --tasks {self.name}`.",
        )

    def _measure(self, item: Item, text: str) -> tuple[Any, dict[str, Any]]:
        """Return what the filter extracts from an answer, and the metrics of that."""
        assert isinstance(item, Document)
        request = replace(item.request, resps=[before_stop(text, item.request.args[1])], filtered_resps={})
        with explained([self.name]):
            self._filter.apply([request])
            extracted = request.filtered_resps[self._filter.name]
            return extracted, self._task.process_results(request.doc, [extracted])

    @cached_property
    def _by_question(self) -> dict[str, list[Item]]:
        documents = defaultdict(list)
        for item in (*self.items("test"), *(self.items("validation") if self._has_two_splits else ())):
            documents[item.question.strip()].append(item)
        return documents
