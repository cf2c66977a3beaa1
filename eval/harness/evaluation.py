"""One evaluation: build and check every prompt, let lm-eval ask the model and grade, then show and save it."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.evaluator import evaluate
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.loggers import EvaluationTracker, WandbLogger

from rainbow_padding.console import say, show_table, warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.eval.core.protocol import TaskProtocol, describe_prompt
from rainbow_padding.eval.harness import saving
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.other_harnesses import LENGTH_NAMES
from rainbow_padding.eval.harness.settings import MODEL_NAMES
from rainbow_padding.eval.harness.tasks import FEWSHOT_SEED, explained
from rainbow_padding.eval.scoring.answers import answer_row, length_statistics
from rainbow_padding.eval.scoring.store import Reply
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.train.metrics import wandb_run

FORMAT_VERSION = 1
Results = dict[str, Any]
COLUMNS = ("Shots", "Items", "Metric", "Score", "Length", "Empty", "Out of canvas", "Passes")
_TASK_OPTIONS = {"until", "do_sample", "temperature", "top_p", "top_k", *LENGTH_NAMES}
_PERCENTAGES = ("acc", "exact_match", "math_verify", "pass@")


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """Which documents are asked, and how. The names are those of lm-eval's flags."""

    limit: float | None = None
    samples: Mapping[str, Sequence[int]] | None = None
    apply_chat_template: bool = True
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    fewshot_seed: int | None = FEWSHOT_SEED

    def __post_init__(self) -> None:
        require(
            self.limit is None or 0 < self.limit < sys.maxsize,
            f"--limit must be above 0 and below 2**63, not {self.limit}.",
        )


class Evaluation:
    """Creating one finds every mistake that can be found without the weights."""

    def __init__(self, model: HarnessModel, loaded: Mapping[str, Any], prompting: Prompting) -> None:
        self.loaded, self.tasks, self.prompting = loaded, loaded["tasks"], prompting
        self.model = model.with_defaults(is_check_greedy=any(map(_reads_greedy, self.tasks.values())))
        self.samples = {name: sorted(set(chosen)) for name, chosen in (prompting.samples or {}).items()}
        unknown = self.samples.keys() - self.tasks.keys()
        require(not unknown, f"--samples names {', '.join(sorted(unknown))}, which is not among the tasks.")
        for name, task in self.tasks.items():
            with explained([name]):
                self._build(name, task)
        self._check_generation_options()
        with explained(list(self.tasks)):
            self.model.check(self.requests)

    @property
    def requests(self) -> list[Instance]:
        """As lm-eval makes them: one that wants several samples comes several times."""
        return [one for task in self.tasks.values() for one in task.instances for _ in range(one.repeats)]

    @property
    def members(self) -> dict[str, list[str]]:
        """The tasks of each task and group."""
        groups = self.loaded["groups"]
        return {name: [name] for name in self.tasks} | {
            name: [task.task_name for task in group.get_all_tasks()] for name, group in groups.items()
        }

    def protocol(self, name: str, metrics: Sequence[str]) -> TaskProtocol:
        shots, is_chat = self.tasks[name].get_config("num_fewshot"), self.prompting.apply_chat_template
        return TaskProtocol(
            prompt=f"lm-eval {name}",
            grader=f"lm-eval {version('lm_eval')} {' and '.join(metrics)}",
            shots=shots,
            fewshot_as_multiturn=bool(shots and is_chat and self.prompting.fewshot_as_multiturn),
            chat_template=is_chat,
        )

    def run(self, *, write_out: bool = False) -> Results:
        """lm-eval's results and samples, each task's `statistics`, `settings` and `protocol`, and the `config`."""
        model, replies = self.model, self.model.replies
        # A grader may import its package only when it is called.
        with explained(list(self.tasks), ImportError):
            results: Results = evaluate(
                lm=model,
                task_dict=self.loaded,
                limit=self.prompting.limit,
                samples=self.samples or None,
                write_out=write_out,
                confirm_run_unsafe_code=True,  # the loader has refused what was not confirmed
            )
        protocols = {name: self.protocol(name, _metrics(results["results"][name])) for name in self.tasks}
        for name, samples in results["samples"].items():
            place = {doc_id: index for index, doc_id in enumerate(self.samples.get(name, ()))}
            for sample in samples:
                sample["protocol"] = protocols[name]
                sample["statistics"] = statistics(
                    replies[name][place.get(sample["doc_id"], sample["doc_id"])]
                )
        config = {"model": MODEL_NAMES[0], "model_args": dict(model.given)} | model.get_model_info()
        return results | {
            "statistics": {
                name: statistics(
                    [reply for task in tasks for some in replies[task].values() for reply in some]
                )
                for name, tasks in self.members.items()
            },
            "settings": {name: model.resolved(task.instances[0]) for name, task in self.tasks.items()},
            "protocol": protocols,
            "format_version": FORMAT_VERSION,
            "date": time.time(),
            "config": config | vars(self.prompting),
            **{f"{name}_version": version(name) for name in ("lm_eval", "torch", "transformers")},
            "subjects_left_out": self.loaded["left_out"],
        }

    def _build(self, name: str, task: Any) -> None:
        options, chosen, shots = self.prompting, self.samples.get(name), task.get_config("num_fewshot")
        require(
            not getattr(task, "MULTIMODAL", False),
            f"{name} has images or sound, which the model cannot read.",
        )
        count = len(task.eval_docs)
        require(
            all(isinstance(index, int) and 0 <= index < count for index in chosen or ()),
            f"--samples: {name} has documents 0 to {count - 1}.",
        )
        examples = len(task.sampler.df) if hasattr(task, "sampler") else shots
        require(shots <= examples, f"{name} has {examples} examples, too few for --num_fewshot {shots}.")
        if options.gen_kwargs and task.OUTPUT_TYPE == "generate_until":
            task.set_config("generation_kwargs", dict(options.gen_kwargs), update=True)
        task.set_fewshot_seed(options.fewshot_seed)
        with redirect_stderr(io.StringIO()):  # a progress bar for each of MMLU's 57 subjects
            task.build_all_requests(
                limit=get_sample_size(task, options.limit),
                samples=chosen,
                system_instruction=options.system_instruction,
                apply_chat_template=options.apply_chat_template,
                fewshot_as_multiturn=options.fewshot_as_multiturn and options.apply_chat_template,
                chat_template=self.model.apply_chat_template if options.apply_chat_template else None,
            )
        task.build_all_requests = lambda **_: None  # what was checked is what runs

    def _check_generation_options(self) -> None:
        writing = {name: task for name, task in self.tasks.items() if task.OUTPUT_TYPE == "generate_until"}
        unused: dict[str, str] = {}
        for name, task in writing.items():
            options = task.get_config("generation_kwargs") or {}
            until = [] if options.get("until") is None else options["until"]
            require(
                all(
                    isinstance(stop, str) for stop in (until if isinstance(until, list | tuple) else [until])
                ),
                f"{name}: until takes a string or a list of strings, not {until!r}. "
                "For a number, write --gen_kwargs 'until=[\"5\"]'.",
            )
            unused |= dict.fromkeys(options.keys() - _TASK_OPTIONS, name)
        for option, name in sorted(unused.items()):
            warn(
                f"{name}: {option} in its generation_kwargs is not used. Sampler settings go in --model_args."
            )


@dataclass(frozen=True)
class Assistant:
    """A process other than the first. It loads no task and grades nothing, but answers its share of the requests."""

    model: HarnessModel
    requests: list[Instance]

    def run(self) -> Results:
        for kind in dict.fromkeys(request.request_type for request in self.requests):
            getattr(self.model, kind)([one for one in self.requests if one.request_type == kind])
        return {}


def on_every_process(model: HarnessModel, build: Callable[[], Evaluation]) -> Evaluation | Assistant:
    """Only the first process calls `build`: eight that each ask the hub for MMLU pass its limit on requests."""
    built: list[Evaluation] = []

    def build_for_all() -> tuple[Mapping[str, Any], list[Instance]]:
        built.append(evaluation := build())
        # A document may hold anything, and what is sent must pickle. Repeats must stay the same object.
        bare = {id(one): replace(one, doc={}) for one in evaluation.requests}
        return evaluation.model.given, [bare[id(one)] for one in evaluation.requests]

    given, requests = model.on_first(build_for_all)
    return built[0] if built else Assistant(model.with_only(given), requests)


def statistics(replies: Sequence[Reply]) -> dict[str, float]:
    """Means over requests. An answer is empty if nothing is left before the task's stop strings."""
    found = {"forward_passes": fmean(reply["forward_passes"] for reply in replies)} if replies else {}
    written = [reply for reply in replies if "generation" in reply]
    rows = [answer_row(Generation(**reply["generation"])) | {"text": reply["text"]} for reply in written]
    return found | length_statistics(rows) if rows else found


def _reads_greedy(task: Any) -> bool:
    is_choice = task.OUTPUT_TYPE == "multiple_choice"
    return task.OUTPUT_TYPE == "loglikelihood" or (is_choice and "exact_match" in task.aggregation())


def _metrics(scores: Mapping[str, Any]) -> list[str]:
    return [name for name in scores if "," in name and "_stderr," not in name]


def save(results: Results, evaluation: Evaluation, tracker: EvaluationTracker, log_samples: bool) -> None:
    spec, prompting = evaluation.model.spec, evaluation.prompting
    tracker.general_config_tracker.log_experiment_args(
        model_source=MODEL_NAMES[0],
        model_args={"model": _short_name(evaluation.model)},
        system_instruction=prompting.system_instruction,
        chat_template=spec.tokenizer.chat_template if prompting.apply_chat_template else None,
        fewshot_as_multiturn=prompting.fewshot_as_multiturn and prompting.apply_chat_template,
    )
    saving.write(tracker, without_samples(results), results["samples"] if log_samples else {})


def without_samples(results: Results) -> Results:
    return {name: value for name, value in results.items() if name != "samples"}


@contextmanager
def wandb_logger(model: HarnessModel, options: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[Any]:
    """lm-eval's logger if wandb_log or --wandb_args ask for one, else None."""
    settings, options = model.settings, dict(options)
    is_wanted = (settings.wandb_log or options) and model.is_first
    project = (options.pop("project", None) or settings.wandb_project) if is_wanted else None
    if config and not is_wanted:
        warn("--wandb_config_args has no effect without --wandb_args or --wandb_log.")
    step, entity = options.pop("step", None), options.pop("entity", settings.wandb_entity)
    require(isinstance(step, int | None), f"--wandb_args: step takes a whole number, not {step!r}.")
    options = {"name": _short_name(model), "config": dict(config)} | options
    with ExitStack() as stack:
        try:
            run = stack.enter_context(wandb_run(project, entity, **options))
        except UserError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"--wandb_args: {in_brief(error)}") from None
        yield run and WandbLogger({"step": step})


def log(logger: Any, results: Results, log_samples: bool) -> None:
    """Send scores and statistics to one of lm-eval's loggers."""
    scores = {name: row | results["statistics"].get(name, {}) for name, row in results["results"].items()}
    # The loggers look metrics up by their names in the task's config, which for a function is its source.
    configs = {
        name: results["configs"][name] | {"metric_list": [{"metric": key} for key in rows[0]["metrics"]]}
        for name, rows in results["samples"].items()
    }
    logger.post_init(without_samples(results) | {"results": scores, "configs": configs})
    logger.log_eval_result()
    if log_samples:
        logger.log_eval_samples(results["samples"])


def table_row(results: Results, name: str, metric: str) -> list[str]:
    """A row of `COLUMNS`, for a task or a group."""
    scores, statistics = results["results"][name], results["statistics"].get(name, {})
    kind, _, reading = metric.partition(",")
    scale, digits = (100, 1) if kind.startswith(_PERCENTAGES) else (1, 4)
    value, error = scores[metric], scores.get(f"{kind}_stderr,{reading}")
    score = f"{scale * value:.{digits}f}" if isinstance(value, int | float) else str(value)
    formats = {
        "mean_length": ".1f",
        "empty_share": ".1%",
        "out_of_canvas_share": ".1%",
        "forward_passes": ".1f",
    }
    return [
        str(results["n-shot"].get(name, "")),
        str(scores.get("sample_len", "")),
        kind if reading == "none" else f"{kind} ({reading})",
        f"{score} ± {scale * error:.{digits}f}" if isinstance(error, float) else score,
        *(format(statistics[key], form) if key in statistics else "" for key, form in formats.items()),
    ]


def show(results: Results) -> None:
    rows = [
        [name, *table_row(results, name, metric)]
        for name, scores in results["results"].items()
        for metric in _metrics(scores)
    ]
    show_table(("Task", *COLUMNS), rows)
    show_settings([results])


def show_settings(parts: Sequence[Results]) -> None:
    by_settings: dict[str, list[str]] = {}
    protocols = {name: protocol for results in parts for name, protocol in results["protocol"].items()}
    for name, settings in (item for results in parts for item in results["settings"].items()):
        words = (
            f"{key}={value}" for key, value in settings.items() if value is not None and value is not False
        )
        by_settings.setdefault(f"{', '.join(words)}. Prompt: {describe_prompt(protocols[name])}.", []).append(
            name
        )
    for text, names in by_settings.items():
        say(f"{', '.join(names) if len(names) < 4 else f'{names[0]} and {len(names) - 1} more'}: {text}")
    if missing := sum(len(results["subjects_left_out"]) for results in parts):
        say(f"MMLU lacks {missing} subjects, so its score is not comparable with published ones.")
    config = parts[0]["config"]
    say(
        f"Device: {config['device']}, {config['dtype']}, {config['processes']} process(es). lm-eval "
        f"{parts[0]['lm_eval_version']}. Accuracies are in percent, ± one standard error."
    )


def _short_name(model: HarnessModel) -> str:
    spec, adapter = model.spec, model.settings.model.lora_path
    return f"{spec.name}/{Path(adapter).resolve().name}" if adapter else spec.name
