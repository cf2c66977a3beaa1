"""One evaluation by lm-eval: build and check every prompt, then let lm-eval ask the model and grade."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.evaluator import evaluate

from rainbow_padding.console import counted, inform, warn
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import Answer
from rainbow_padding.eval.core.results import length_statistics
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.other_harnesses import LENGTH_NAMES
from rainbow_padding.eval.harness.requests import Query, total_work
from rainbow_padding.eval.harness.settings import MODEL_NAMES, TASK_OPTIONS
from rainbow_padding.eval.harness.tasks import TaskLoader, build_requests, explained, protocol_of
from rainbow_padding.flags import flatten

FORMAT_VERSION = 1
_PROMPT_FLAGS = ("apply_chat_template", "fewshot_as_multiturn", "system_instruction", "gen_kwargs")
_USED_OPTIONS = {*TASK_OPTIONS, "temperature", "top_p", "top_k", *LENGTH_NAMES}

HarnessResults = dict[str, Any]
"""These are lm-eval's results and samples, with each task's `statistics`, `settings` and `protocol`."""


class Evaluation:
    """The tasks of `config`, ready to run. Creating it finds every mistake that can be found without the weights."""

    def __init__(
        self, model: HarnessModel, config: EvaluatorConfig, data_dir: Path | None, **likelihood_defaults: Any
    ) -> None:
        self.model = model
        self.config = config
        self.loaded = TaskLoader(config, data_dir).load()
        self.tasks = self.loaded["tasks"]
        self.groups = {
            name: [task.task_name for task in group.get_all_tasks()]
            for name, group in self.loaded["groups"].items()
        }
        unknown = (config.samples or {}).keys() - self.tasks.keys()
        require(not unknown, f"--samples names {', '.join(sorted(unknown))}, which is not among the tasks.")
        if config.gen_kwargs and all(task.OUTPUT_TYPE != "generate_until" for task in self.tasks.values()):
            warn("--gen_kwargs is for tasks that generate text, and none of these does.")
        self.requests = []
        for name, task in self.tasks.items():
            if config.predict_only:
                task.override_metric(metric_name="bypass")
            if task.OUTPUT_TYPE == "generate_until":
                _set_generation_options(task, config.gen_kwargs)
            defaults = likelihood_defaults | {"is_check_greedy": _reads_greedy(task)}
            model.query_maker.task_defaults[name] = defaults
            build_requests(task, config, model.apply_chat_template)
            task.build_all_requests = lambda **_: None  # what was checked is what runs
            self.requests += [request for request in task.instances for _ in range(request.repeats)]
        with explained(list(self.tasks)):
            self._queries_by_request = model.query_maker.queries_of(self.requests)
        self.queries = list(chain(*self._queries_by_request))

    def announce_work(self) -> None:
        """Print what each benchmark costs at most. A task counts under the largest group that has it."""
        largest_first = sorted(self.groups, key=lambda group: -len(self.groups[group]))
        benchmarks = {task: group for group in reversed(largest_first) for task in self.groups[group]}
        documents = defaultdict(set)
        queries = defaultdict[str, list[Query]](list)
        for request, request_queries in zip(self.requests, self._queries_by_request, strict=True):
            name = benchmarks.get(request.task_name, request.task_name)
            documents[name].add((request.task_name, request.doc_id))
            queries[name] += request_queries
        for name in documents:
            inform(f"{name}, {counted(len(documents[name]), 'item')}: {total_work(queries[name])}.")

    def run(self) -> HarnessResults:
        """Get the answers, while any other processes call `model.answer(queries)` too, and grade them."""
        by_document = defaultdict[tuple[str, int], list[Answer]](list)
        by_task = defaultdict[str, list[Answer]](list)
        for request, answers in zip(self.requests, self.model.answers_to(self.requests), strict=True):
            chosen = (self.config.samples or {}).get(request.task_name)
            by_document[request.task_name, chosen[request.doc_id] if chosen else request.doc_id] += answers
            by_task[request.task_name] += answers
        for name, members in self.groups.items():
            by_task[name] = [answer for task in members for answer in by_task[task]]
        with explained(
            list(self.tasks), ImportError
        ):  # a grader may import its package only when it is called
            results: HarnessResults = evaluate(
                lm=self.model,
                task_dict=self.loaded,
                limit=self.config.limit,
                samples=self.config.samples or None,
                write_out=self.config.write_out,
                confirm_run_unsafe_code=True,  # the loader has refused what was not confirmed
            )
        results["protocol"] = {}
        results["settings"] = {}
        for name, task in self.tasks.items():
            protocol = protocol_of(task, self.config, metric_names(results["results"][name]))
            results["protocol"][name] = protocol
            results["settings"][name] = flatten(self.model.query_maker.settings_of(task.instances[0]))
            for sample in results["samples"][name]:
                sample.update(protocol=protocol, statistics=statistics(by_document[name, sample["doc_id"]]))
        flags = {name: getattr(self.config, name) for name in ("limit", "samples", *_PROMPT_FLAGS)}
        flags.update(model=MODEL_NAMES[0], model_args=self.model.given, fewshot_seed=self.config.seed[3])
        return results | {
            "statistics": {name: statistics(answers) for name, answers in by_task.items()},
            "format_version": FORMAT_VERSION,
            "date": time.time(),
            "config": flags | self.model.get_model_info(),
            **{f"{name}_version": version(name) for name in ("lm_eval", "torch", "transformers")},
            "subjects_left_out": self.loaded["left_out"],
        }


def statistics(answers: Sequence[Answer]) -> dict[str, float]:
    """Return means over requests. An answer is empty if nothing is left before the task's stop strings."""
    passes = {"forward_passes": fmean(answer["forward_passes"] for answer in answers)} if answers else {}
    written = [answer for answer in answers if "text" in answer]
    return passes | length_statistics(written) if written else passes


def metric_names(scores: Mapping[str, Any]) -> list[str]:
    """Return those keys of a task's scores that are `metric,filter`."""
    return [name for name in scores if "," in name and "_stderr," not in name]


def _set_generation_options(task: Any, gen_kwargs: Mapping[str, Any]) -> None:
    """Hand the task those of --gen_kwargs that are no settings of the model, and check what it then has."""
    overrides = {name: gen_kwargs[name] for name in TASK_OPTIONS if name in gen_kwargs}
    options = (task.get_config("generation_kwargs") or {}) | overrides
    task.set_config("generation_kwargs", options)
    until = [] if options.get("until") is None else options["until"]
    require(
        all(isinstance(stop, str) for stop in (until if isinstance(until, list | tuple) else [until])),
        f"until takes a string or a list of strings, not {until!r}. For a number, write --gen_kwargs 'until=[\"5\"]'.",
    )
    for option in sorted(options.keys() - _USED_OPTIONS):
        warn(f"{option} in a task's generation_kwargs is not used. Sampler settings go in --model_args.")


def _reads_greedy(task: Any) -> bool:
    is_choice = task.OUTPUT_TYPE == "multiple_choice"
    return task.OUTPUT_TYPE == "loglikelihood" or (is_choice and "exact_match" in task.aggregation())
