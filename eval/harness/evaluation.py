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
from rainbow_padding.eval.harness.config import LENGTH_NAMES, TASK_OPTIONS
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.output import Results
from rainbow_padding.eval.harness.requests import Query, total_work
from rainbow_padding.eval.harness.settings import MODEL_NAMES
from rainbow_padding.eval.harness.tasks import TaskLoader, build_requests, explained, protocol_of
from rainbow_padding.flags import flatten

FORMAT_VERSION = 1
_PROMPT_FLAGS = ("apply_chat_template", "fewshot_as_multiturn", "system_instruction", "gen_kwargs")
_USED_OPTIONS = {*TASK_OPTIONS, "temperature", "top_p", "top_k", *LENGTH_NAMES}


class Evaluation:
    """The tasks of `config`, ready to run. Creating it finds every mistake that can be found without the weights."""

    def __init__(self, model: HarnessModel, config: EvaluatorConfig, data_dir: Path | None) -> None:
        """Build every prompt, and print what each benchmark costs. `config.model_args` yield to the model's."""
        self.model = model
        self.config = config
        self.loaded = TaskLoader(config, data_dir).load()
        self.tasks = self.loaded["tasks"]
        self.members = {name: [name] for name in self.tasks}
        """Each task and each group stands for these tasks."""
        for name, group in self.loaded["groups"].items():
            self.members[name] = [task.task_name for task in group.get_all_tasks()]
        unknown = (config.samples or {}).keys() - self.tasks.keys()
        require(not unknown, f"--samples names {', '.join(sorted(unknown))}, which is not among the tasks.")
        if config.gen_kwargs and all(task.OUTPUT_TYPE != "generate_until" for task in self.tasks.values()):
            warn("--gen_kwargs is for tasks that generate text, and none of these does.")
        self.queries = {name: self._build(name, task) for name, task in self.tasks.items()}
        in_groups = set(chain(*self.loaded["group_map"].values()))
        for name, members in self.members.items():
            if name not in in_groups:
                count = sum(
                    len({request.doc_id for request in self.tasks[task].instances}) for task in members
                )
                work = total_work(query for task in members for query in self.queries[task])
                inform(f"{name}, {counted(count, 'item')}: {work}.")

    def run(self) -> Results:
        """Get the answers, while any other processes call `model.answer` with the same queries, and grade them."""
        requests = [request for task in self.tasks.values() for request in _requests(task)]
        by_document = defaultdict[tuple[str, int], list[Answer]](list)
        by_task = defaultdict[str, list[Answer]](list)
        for request, answers in zip(requests, self.model.answers_to(requests), strict=True):
            chosen = (self.config.samples or {}).get(request.task_name)
            by_document[request.task_name, chosen[request.doc_id] if chosen else request.doc_id] += answers
            by_task[request.task_name] += answers
        with explained(list(self.tasks), ImportError):  # a grader may import its package as it is called
            results: Results = evaluate(
                lm=self.model,
                task_dict=self.loaded,
                limit=self.config.limit,
                samples=self.config.samples or None,
                write_out=self.config.write_out,
                confirm_run_unsafe_code=True,  # the loader has refused what was not confirmed
            )
        results["statistics"] = {
            name: _statistics([answer for task in members for answer in by_task[task]])
            for name, members in self.members.items()
        }
        results["protocol"] = {}
        results["settings"] = {}
        for name, task in self.tasks.items():
            protocol = protocol_of(task, self.config, metric_names(results["results"][name]))
            results["protocol"][name] = protocol
            results["settings"][name] = flatten(self.model.query_maker.settings_of(task.instances[0]))
            for sample in results["samples"][name]:
                sample.update(protocol=protocol, statistics=_statistics(by_document[name, sample["doc_id"]]))
        flags = {name: getattr(self.config, name) for name in ("limit", "samples", *_PROMPT_FLAGS)}
        flags.update(model=MODEL_NAMES[0], model_args=self.model.given, fewshot_seed=self.config.seed[3])
        return results | {
            "format_version": FORMAT_VERSION,
            "date": time.time(),
            "config": flags | self.model.get_model_info(),
            **{f"{name}_version": version(name) for name in ("lm_eval", "torch", "transformers")},
            "subjects_left_out": self.loaded["left_out"],
        }

    def _build(self, name: str, task: Any) -> list[Query]:
        """Apply the flags to a task, build its prompts, and return its queries."""
        if self.config.predict_only:
            task.override_metric(metric_name="bypass")
        if task.OUTPUT_TYPE == "generate_until":
            _set_generation_options(task, self.config.gen_kwargs)
        has_exact_match = task.OUTPUT_TYPE == "multiple_choice" and "exact_match" in task.aggregation()
        reads_greedy = task.OUTPUT_TYPE == "loglikelihood" or has_exact_match
        self.model.query_maker.task_defaults[name] = {
            "is_check_greedy": reads_greedy
        } | self.config.model_args
        build_requests(task, self.config, self.model.apply_chat_template)
        task.build_all_requests = lambda **_: None  # what was checked is what runs
        with explained([name]):
            return list(chain(*self.model.query_maker.queries_of(_requests(task))))


def _requests(task: Any) -> list[Any]:
    return [request for request in task.instances for _ in range(request.repeats)]


def _statistics(answers: Sequence[Answer]) -> dict[str, float]:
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
