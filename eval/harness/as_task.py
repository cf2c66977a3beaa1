"""A generative task of lm-eval's as a `Task`: its documents, prompts, stop strings, filter and main metric."""

import io
import json
import logging
import re
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.tasks._yaml_loader import load_yaml

from rainbow_padding.console import warn
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Grade, Item, Split, cut_answer
from rainbow_padding.errors import require
from rainbow_padding.eval.core.protocol import ForeignTask, TaskProtocol
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS
from rainbow_padding.eval.harness.other_harnesses import LENGTH_NAMES
from rainbow_padding.eval.harness.tasks import FEWSHOT_SEED, TaskLoader, before_stop, explained
from rainbow_padding.eval.task_names import PAPER_BENCHMARKS, HarnessTaskSettings
from rainbow_padding.files import checksum

_RIGHT_OR_WRONG = re.compile(r"(^|_)(acc|accuracy|em|exact|exact_match|math_verify|pass@1|pass_at_1)($|_)")
_FOR_CHAT_MODELS = "flexible-extract"
"""The filter to prefer, as for the paper's benchmarks: a chat model seldom keeps to a strict format."""


@dataclass(frozen=True, slots=True)
class Document(Item):
    request: Any = field(default=None, compare=False)
    """lm-eval's `Instance`. Its context is the chat, as JSON."""


class HarnessTask(ForeignTask):
    """Its grades have the metric's value as `score`."""

    def __init__(
        self,
        name: str,
        data_dir: Path | None,
        harness: HarnessTaskSettings,
        *,
        limit: int | None = None,
        num_fewshot: int | None = None,
        fewshot_as_multiturn: bool = False,
    ) -> None:
        super().__init__(TaskSettings(data_dir=data_dir))
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self.name, self._limit, self._multiturn = name, limit, fewshot_as_multiturn
        self._lm_eval_name = BENCHMARKS[name].task if name in PAPER_BENCHMARKS else name
        self._yaml = None if name in PAPER_BENCHMARKS else harness.find_yaml(name)
        with explained([name]):
            self._config = load_yaml(self._yaml, resolve_func=False) if self._yaml else {}
        self._require_generative(self._config.get("output_type", "generate_until"))  # before any download
        loader = TaskLoader(
            data_dir=data_dir,
            num_fewshot=num_fewshot,
            confirm_run_unsafe_code=harness.confirm_run_unsafe_code,
            folder=self._yaml and self._yaml.parent,
        )
        self._task = task = loader.load([self._lm_eval_name])["tasks"][self._lm_eval_name]
        self._require_generative(task.OUTPUT_TYPE)
        self._documents: dict[Split, list[Item]] = {}
        self._splits = {"test": task.config.test_split, "validation": task.config.validation_split}
        self._has_two_splits = len(set(self._splits.values()) - {None}) == 2
        options = task.get_config("generation_kwargs") or {}
        self.gen_length = next((int(options[key]) for key in LENGTH_NAMES if key in options), self.gen_length)
        filters = {one.name: one for one in task._filters}
        self._filter = filters.get(_FOR_CHAT_MODELS) or task._filters[0]
        self._metric = self._main_metric()
        self.has_accuracy = bool(self._metric and _RIGHT_OR_WRONG.search(self._metric) and self._is_mean)
        if not self._metric:
            warn(f"{name} has no metric, so its answers are not graded.")
        elif not self.has_accuracy:
            warn(f"{name} is scored by {self._metric}, which is not right or wrong, so there is no accuracy.")

    @property
    def protocol(self) -> TaskProtocol:
        shots = self._task.get_config("num_fewshot")
        return TaskProtocol(
            prompt=f"lm-eval {self._lm_eval_name}",
            grader=self._metric and f"lm-eval {version('lm_eval')} {self._metric},{self._filter.name}",
            shots=shots,
            fewshot_as_multiturn=bool(shots and self._multiturn),
            chat_template=True,
        )

    def grading_key(self, items: Sequence[Item]) -> list[object]:
        code = [checksum(path) for path in sorted(self._yaml.parent.glob("*.py"))] if self._yaml else []
        return [self.protocol["grader"], self._config, code, [_request(item).doc for item in items]]

    def read(self, split: Split) -> list[Item]:
        task, source = self._task, self._splits.get(split)
        require(
            split == "test" or source,
            f"{self.name} has no {split} split. Name one as validation_split in a YAML of your own.",
        )
        if split == "validation":
            if not self._has_two_splits:
                warn(f"The validation split of {self.name} is also its test set.")
                return self.items("test")
            if not (task.fewshot_cfg.split or task.fewshot_cfg.samples or task.has_training_docs()):
                # The examples come from this split. Told so, lm-eval keeps a question out of its own examples.
                task.fewshot_cfg.split = source
        task.set_config("test_split", source)
        with explained([self.name]), redirect_stderr(io.StringIO()):  # lm-eval's progress bar
            task.set_fewshot_seed(FEWSHOT_SEED)
            task.build_all_requests(
                limit=self._limit,
                apply_chat_template=True,
                fewshot_as_multiturn=self._multiturn,
                chat_template=lambda chat, **_: json.dumps(chat),
            )
            require(
                not getattr(task, "MULTIMODAL", False)
                and all((one.idx, one.repeats) == (0, 1) for one in task.instances),
                f"{self.name} is not one answer in text to each question. Use `eval --tasks {self.name}`.",
            )
            return [
                Document(str(task.doc_to_text(one.doc)), task.doc_to_target(one.doc), request=one)
                for one in task.instances
            ]

    def items(self, split: Split) -> list[Item]:
        if split not in self._documents:
            self._documents[split] = self.read(split)
        return self._documents[split]

    def item(self, question: str, ground_truth: Any) -> Item:
        """The grader needs the whole document. The ground truth tells apart those that ask the same."""
        found = self._by_question.get(question.strip())
        if not found:
            raise ValueError(f"{self.name} does not ask {question!r:.80}")
        same = [item for item in found if str(item.ground_truth).strip() == str(ground_truth).strip()]
        if not same and len({str(item.ground_truth) for item in found}) > 1:
            raise ValueError(f"{self.name} asks this with several answers, and the row has none of them")
        if not same and ground_truth is not None:
            warn(f"Where a row's ground truth is not that of {self.name}, the task's own counts.")
        return (same or found)[0]

    def messages(self, item: Item, *, training: bool) -> list[dict[str, str]]:
        """If the task starts the answer, the last turn is the assistant's."""
        return list(json.loads(_request(item).args[0]))

    def grade(self, item: Item, text: str) -> Grade:
        extracted, metrics = self._measure(item, text)
        value = metrics.get(self._metric)
        score = float(value) if isinstance(value, Real | np.bool_) else value
        if self.has_accuracy and score not in (0, 1):
            warn(f"{self._metric} of {self.name} is not always 0 or 1. Only 1 counts as correct.")
        return {"correct": score == 1 if self.has_accuracy else None, "extracted": extracted, "score": score}

    def checked_grade(self, item: Item, text: str) -> Grade:
        return self.grade(item, cut_answer(text))

    def score_of(self, grade: Grade) -> float | None:
        if self._is_mean and isinstance(grade["score"], float):
            return grade["score"]
        if self._metric:
            warn(f"{self._metric} is no mean over all answers. `eval-tasks` and `eval` report it.")
        return None

    def summarize(self, grades: Sequence[Grade]) -> dict[str, float]:
        """The metric goes by lm-eval's name, `metric,filter`, and keeps its own scale."""
        summary = {"accuracy": super().summarize(grades)["accuracy"]} if self.has_accuracy else {}
        scores = [grade["score"] for grade in grades if grade["score"] is not None]
        if scores and not (self.has_accuracy and all(grade["score"] in (0, 1) for grade in grades)):
            with explained([self.name]):
                summary[f"{self._metric},{self._filter.name}"] = float(self._aggregation(scores))
        return summary

    def _require_generative(self, kind: str) -> None:
        require(
            kind == "generate_until",
            f"{self.name} is scored by likelihood ({kind}), and writes no answer. Use `eval --tasks {self.name}`.",
        )

    def _main_metric(self) -> str | None:
        """The first that the task both lists and computes. The trial also shows a broken grader before decoding."""
        _, metrics = self._measure(self.items("test")[0], "0")
        listed = [
            "math_verify",
            *self._task.aggregation(),
            *metrics,
        ]  # MATH's exact_match fails right answers
        return next((name for name in listed if metrics.get(name) is not None), None)

    def _measure(self, item: Item, text: str) -> tuple[Any, dict[str | None, Any]]:
        request = _request(item)
        answered = replace(request, resps=[before_stop(text, request.args[1])], filtered_resps={})
        with explained([self.name]):
            self._filter.apply([answered])
            extracted = answered.filtered_resps[self._filter.name]
            return extracted, self._task.process_results(request.doc, [extracted])

    @property
    def _aggregation(self) -> Any:
        return self._task.aggregation().get(self._metric, mean)

    @property
    def _is_mean(self) -> bool:
        return self._aggregation is mean

    @cached_property
    def _by_question(self) -> dict[str, list[Item]]:
        found: dict[str, list[Item]] = {}
        for item in (*self.items("test"), *(self.items("validation") if self._has_two_splits else ())):
            found.setdefault(item.question.strip(), []).append(item)
        return found


def _request(item: Item) -> Any:
    assert isinstance(item, Document)
    return item.request
