"""Where the results of `eval` and `eval-paper` go: lm-eval's files, the hub, its loggers and the terminal."""

import copy
import json
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import get_token
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import EvaluationTracker, TrackioLogger, WandbLogger
from lm_eval.utils import handle_non_serializable

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, explain, in_brief, require
from rainbow_padding.eval.core.protocol import describe_prompt
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.settings import MODEL_NAMES
from rainbow_padding.eval.harness.tasks import explained
from rainbow_padding.eval.report.tables import Entry, Numbers, number, percent
from rainbow_padding.files import PARTIAL_SUFFIX, atomic
from rainbow_padding.method.train.metrics import wandb_run

_PERCENTAGES = ("acc", "exact_match", "math_verify", "pass@")
_LOCAL_FOLDER = re.compile(r'(?<=[ \[]")/[^"]*/')
"""In JSON, this is all of an absolute path but its last name. The hub's copy of the results goes without it."""
Results = dict[str, Any]
"""These are lm-eval's results and samples, with each task's `statistics`, `settings` and `protocol`."""


def folder_of(output_path: Path) -> Path:
    """Return the folder of --output_path, which may also name a JSON file."""
    return output_path.parent if output_path.suffix == ".json" else output_path


def model_name(model: HarnessModel) -> str:
    adapter = model.settings.model.lora_path
    return f"{model.spec.name}/{Path(adapter).resolve().name}" if adapter else model.spec.name


def open_tracker(model: HarnessModel, config: EvaluatorConfig) -> EvaluationTracker:
    """Return lm-eval's writer of files. It tries the hub's options before the work that they would lose."""
    hub_options = config.hf_hub_log_args and {"token": get_token()} | config.hf_hub_log_args
    with explained(["--hf_hub_log_args"]):
        tracker = EvaluationTracker(output_path=config.output_path, **hub_options)
    tracker.general_config_tracker.log_experiment_args(
        model_source=MODEL_NAMES[0],
        model_args={"model": model_name(model)},
        system_instruction=config.system_instruction,
        chat_template=model.spec.tokenizer.chat_template if config.apply_chat_template else None,
        fewshot_as_multiturn=bool(config.fewshot_as_multiturn and config.apply_chat_template),
    )
    return tracker


def save(tracker: EvaluationTracker, results: Results, samples: Mapping[str, list[Any]]) -> None:
    """Write each file whole or not at all, and the results last. The tracker would leave a file cut, and go on."""

    def track(output_path: Path, api: object) -> Any:
        redirected = copy.copy(tracker)
        redirected.output_path = output_path
        redirected.api = api
        redirected.save_results_aggregated(dict(results), samples)
        for name, rows in samples.items():
            redirected.save_results_samples(name, [dict(row) for row in rows])
        return redirected

    if tracker.output_path:
        folder = folder_of(Path(tracker.output_path))
        with _failing_as(f"saved under {folder}"), TemporaryDirectory(PARTIAL_SUFFIX, ".", folder) as scratch:
            track(Path(scratch, Path(tracker.output_path).relative_to(folder)), api=None)
            for file in (*Path(scratch).rglob("*.jsonl"), *Path(scratch).rglob("*.json")):
                target = folder / file.relative_to(scratch)
                with atomic(target) as partial_file:
                    file.replace(partial_file)
        say(f"Wrote {target}.")
    if tracker.push_results_to_hub or tracker.push_samples_to_hub:
        results = json.loads(_LOCAL_FOLDER.sub("", json.dumps(results, default=handle_non_serializable)))
        with _failing_as("sent to the hub"), TemporaryDirectory() as scratch:
            track(Path(scratch), tracker.api).recreate_metadata_card()


def open_loggers(model: HarnessModel, config: EvaluatorConfig, stack: ExitStack) -> list[Any]:
    """Return those of lm-eval's loggers that the flags ask for. Closing `stack` ends their runs."""
    loggers = []
    if model.settings.wandb_log or config.wandb_args:
        options = {"name": model_name(model), "config": config.wandb_config_args} | config.wandb_args
        project = options.pop("project", None) or model.settings.wandb_project
        entity = options.pop("entity", model.settings.wandb_entity)
        step = options.pop("step", None)
        require(isinstance(step, int | None), f"--wandb_args: step takes a whole number, not {step!r}.")
        with explained(["--wandb_args"]):
            if stack.enter_context(wandb_run(project, entity, **options)):
                loggers.append(WandbLogger({"step": step}))
    elif config.wandb_config_args:
        warn("--wandb_config_args has no effect without --wandb_args or --wandb_log.")
    if config.trackio_args:
        with explained(["--trackio_args"]):
            loggers.append(TrackioLogger(config.trackio_args))
        stack.callback(loggers[-1].finish)
    return loggers


def log(logger: Any, results: Results, samples: Mapping[str, list[Any]], log_samples: bool) -> None:
    """Send scores and statistics to one of lm-eval's loggers."""
    scores = {name: row | results["statistics"].get(name, {}) for name, row in results["results"].items()}
    # The loggers look metrics up by their names in the task's config, which for a function is its source.
    configs = {
        name: results["configs"][name] | {"metric_list": [{"metric": key} for key in rows[0]["metrics"]]}
        for name, rows in samples.items()
    }
    logger.post_init(results | {"results": scores, "configs": configs})
    logger.log_eval_result()
    if log_samples:
        logger.log_eval_samples(samples)


def table_row(results: Results, name: str, metric: str) -> dict[str, Entry]:
    """Return one metric of a task or a group, with what its answers were like, by column."""
    scores = results["results"][name]
    statistics = results["statistics"].get(name, {})
    kind, _, filter_name = metric.partition(",")
    error = scores.get(f"{kind}_stderr,{filter_name}")
    error = error if isinstance(error, float) else None
    score = scores[metric]
    if isinstance(score, int | float):
        score = percent(score, error) if kind.startswith(_PERCENTAGES) else number(score, error, style=".4f")
    shots = set(results["n-shot"].values())  # a group has no number of its own
    shares = {key: Numbers({" %": 100 * value}, "{}%") for key, value in statistics.items()}
    return {
        "Shots": results["n-shot"].get(name, shots.pop() if len(shots) == 1 else ""),
        "Items": scores.get("sample_len", ""),
        "Metric": kind if filter_name == "none" else f"{kind} ({filter_name})",
        "Score": score,
        "Paper": "",
        "Length": number(statistics.get("mean_length")),
        "Empty": shares.get("empty_share", ""),
        "Out of canvas": shares.get("out_of_canvas_share", ""),
        "Passes": number(statistics.get("forward_passes")),
    }


def show_settings(all_results: Sequence[Results]) -> None:
    """Print how each task was asked and answered. Tasks that are alike share a line."""
    tasks_by_line = defaultdict(list)
    for results in all_results:
        for name, settings in results["settings"].items():
            used = [key for key, value in settings.items() if value is not None and value is not False]
            flags = ", ".join(f"{key}={settings[key]}" for key in used)
            tasks_by_line[f"{flags}. Prompt: {describe_prompt(results['protocol'][name])}."].append(name)
    for line, names in tasks_by_line.items():
        say(f"{', '.join(names) if len(names) < 4 else f'{names[0]} and {len(names) - 1} more'}: {line}")
    if missing := sum(len(results["subjects_left_out"]) for results in all_results):
        say(f"MMLU lacks {missing} subjects, so its score is not comparable with published ones.")
    config = all_results[0]["config"]
    say(
        f"Device: {config['device']}, {config['dtype']}, {config['processes']} process(es). lm-eval "
        f"{all_results[0]['lm_eval_version']}. Accuracies are in percent, ± one standard error."
    )


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    """Raise what the tracker swallows. It warns from within its `except` blocks, where a log filter sees the error."""

    def raise_again(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Could not save"):
            raise sys.exception() or RuntimeError(record.getMessage())
        return False

    logger = logging.getLogger(EvaluationTracker.__module__)
    logger.setLevel(logging.WARNING)
    logger.addFilter(raise_again)
    try:
        yield
    except Exception as error:
        raise UserError(
            f"The results could not be {action}. {explain(error) or in_brief(error)}\n"
            "The answers are kept, so the same command will not compute them again."
        ) from None
    finally:
        logger.removeFilter(raise_again)
        logger.setLevel(logging.NOTSET)
