"""The `eval` command, whose steps `eval-paper` shares: build and check every prompt, then let lm-eval ask and grade."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.evaluator import evaluate

from rainbow_padding.console import counted, inform, say, warn
from rainbow_padding.cost import Work, planned
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import ANSWERS, Answer, AnswerStore
from rainbow_padding.eval.core.results import length_statistics
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.config import LENGTH_NAMES, TASK_OPTIONS, read_config
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.requests import Query, total_work
from rainbow_padding.eval.harness.settings import EvalFlags
from rainbow_padding.eval.harness.tasks import TaskLoader, build_requests, explained, protocol_of
from rainbow_padding.eval.report.tables import Table
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.files import require_writable
from rainbow_padding.flags import flatten
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch
from rainbow_padding.models.settings import relative_at
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
_PROMPT_FLAGS = ("apply_chat_template", "fewshot_as_multiturn", "system_instruction", "gen_kwargs")
_USED_OPTIONS = {*TASK_OPTIONS, "temperature", "top_p", "top_k", *LENGTH_NAMES}
_SHORTCUTS = ("--limit", "a lower --gen_length, --mc_num or --num_fewshot")


def run(flags: EvalFlags) -> None:
    config = read_config(flags)
    model = HarnessModel(**config.model_args)
    model.spec.announce()
    require(config.tasks or model.spec.embedded_task == EMBEDDED_TASK, "Give --tasks, such as --tasks gsm8k.")
    config.tasks = config.tasks or [EMBEDDED_TASK]
    if config.apply_chat_template is None and (is_chat_tuned(model.spec) or config.tasks == [EMBEDDED_TASK]):
        config.apply_chat_template = True
    for results in run_evaluations(model, [config], flags.data_dir):
        if config.show_config:
            say(json.dumps(results, indent=2, default=str))
        rows = [
            {"Task": name} | output.table_row(results, name, metric)
            for name, scores in results["results"].items()
            for metric in _metric_names(scores)
        ]
        Table.of(rows).show()
        output.show_settings([results])


def run_evaluations(
    model: HarnessModel, configs: Sequence[EvaluatorConfig], data_dir: Path | None
) -> list[output.Results]:
    """Build an evaluation for each config, then run and save each. They share the first one's output flags.

    Only the first process returns results. It alone loads tasks and grades: eight processes that each ask the hub
    for MMLU pass its limit on requests.
    """
    config = configs[0]
    evaluations: list[Evaluation] = []

    def build_all() -> list[list[Query]]:
        evaluations.extend(Evaluation(model, config, data_dir) for config in configs)
        return [list(chain(*evaluation.queries.values())) for evaluation in evaluations]

    with _keeping_answers(model, config), ExitStack() as stack:
        all_queries = model.processes.on_first(build_all)
        if model.processes.rank:
            for queries in all_queries:
                model.answer(queries)
            return []
        tracker = output.open_tracker(model, config)
        loggers = output.open_loggers(model, config, stack)
        shortcuts = decoding_shortcuts(model.settings.sampler, *_SHORTCUTS)
        stack.enter_context(planned(total_work(chain(*all_queries)), shortcuts))
        all_results = []
        for evaluation in evaluations:
            results = evaluation.run()
            samples = results.pop("samples")
            output.save(tracker, results, samples if config.log_samples else {})
            for logger in loggers:
                output.log(logger, results, samples, config.log_samples)
            all_results.append(results)
        return all_results


class Evaluation:
    """The tasks of `config`, ready to run. Creating it finds every mistake that can be found without the weights."""

    def __init__(self, model: HarnessModel, config: EvaluatorConfig, data_dir: Path | None) -> None:
        """Build every prompt, and print what each benchmark costs. `config.model_args` are defaults here."""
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
                requests = [request for task in members for request in self.tasks[task].instances]
                count = len({(request.task_name, request.doc_id) for request in requests})
                work = total_work(query for task in members for query in self.queries[task])
                inform(f"{name}, {counted(count, 'item')}: {work}.")

    def plan(self, label: str) -> None:
        """Do as `run`, in a dry run of a benchmark whose queries share their settings."""
        # Task by task: the rows that stand in for a download are alike in all subjects, and would share a pass.
        work = sum(map(total_work, self.queries.values()), Work())
        settings = next(chain(*self.queries.values())).settings
        pricer = self.model.model.pricer
        if isinstance(settings, SamplerSettings):
            pricer.add_decoding(label, work, settings)
        else:
            pricer.add(
                label,
                work,
                1,
                rows_per_batch(self.model.settings.sampler, work.tokens // work.passes, "cuda"),
            )

    def run(self) -> output.Results:
        """Get the answers, while any other processes call `model.answer` with the same queries, and grade them."""
        requests = [request for task in self.tasks.values() for request in _requests(task)]
        by_document = defaultdict[tuple[str, int], list[Answer]](list)
        by_task = defaultdict[str, list[Answer]](list)
        for request, answers in zip(requests, self.model.answers_to(requests), strict=True):
            chosen = (self.config.samples or {}).get(request.task_name)
            by_document[request.task_name, chosen[request.doc_id] if chosen else request.doc_id] += answers
            by_task[request.task_name] += answers
        with explained(list(self.tasks), ImportError):  # a grader may import its package as it is called
            results: output.Results = evaluate(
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
            protocol = protocol_of(task, self.config, _metric_names(results["results"][name]))
            results["protocol"][name] = protocol
            results["settings"][name] = flatten(self.model.query_maker.settings_of(task.instances[0]))
            for sample in results["samples"][name]:
                sample.update(protocol=protocol, statistics=_statistics(by_document[name, sample["doc_id"]]))
        flags = {name: getattr(self.config, name) for name in ("limit", "samples", *_PROMPT_FLAGS)}
        flags.update(model_args=self.model.given, fewshot_seed=self.config.seed[3])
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
        defaults = {"is_check_greedy": task.OUTPUT_TYPE == "loglikelihood" or has_exact_match}
        self.model.query_maker.task_defaults[name] = defaults | self.config.model_args
        build_requests(task, self.config, self.model.apply_chat_template)
        task.build_all_requests = lambda **_: None  # what was checked is what runs
        with explained([name]):
            return list(chain(*self.model.query_maker.queries_of(_requests(task))))


def is_chat_tuned(spec: ModelSpec) -> bool:
    """Tell by its adapter, its record, its name, or an end-of-turn token that only a family's tuned models have."""
    has_turns = spec.family.end_of_turn_means_instruct and spec.tokens.end_of_turn is not None
    return (
        bool(spec.adapter)
        or spec.run.get("command") in ("sft", "any-order-sft", "rl", "export")
        or (has_turns and not spec.is_embedded)
        or "instruct" in (relative_at(spec.model_path) or spec.name).lower()
    )


@contextmanager
def _keeping_answers(model: HarnessModel, config: EvaluatorConfig) -> Iterator[None]:
    """Lock any output folder. Keep the answers in use_cache, or else there, or else only until the work is done."""
    if config.output_path:
        folder = output.folder_of(Path(config.output_path))
        model.store.folder = model.store.folder or folder / ANSWERS
        model.processes.on_first(lambda: require_writable(folder, "--output_path"))
        with model.processes.owning(folder):
            yield
    elif model.settings.use_cache:
        yield
    else:
        job = [config.tasks, config.limit, config.samples, config.num_fewshot, config.apply_chat_template]
        model.store = AnswerStore.temporary(None, job, model.processes)
        yield
        if model.processes.rank == 0:
            model.store.discard()


def _requests(task: Any) -> list[Any]:
    return [request for request in task.instances for _ in range(request.repeats)]


def _statistics(answers: Sequence[Answer]) -> dict[str, float]:
    """Return means over requests. An answer is empty if nothing is left before the task's stop strings."""
    passes = {"forward_passes": fmean(answer["forward_passes"] for answer in answers)} if answers else {}
    written = [answer for answer in answers if "text" in answer]
    return passes | length_statistics(written) if written else passes


def _metric_names(scores: Mapping[str, Any]) -> list[str]:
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
