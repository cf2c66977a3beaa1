"""What an evaluation leaves behind: lm-eval's result files, the trackers' logs and a table."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import get_token
from lm_eval.loggers import EvaluationTracker, WandbLogger

from rainbow_padding.console import say, show_table
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.harness.evaluation import Evaluation
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.settings import MODEL_NAMES
from rainbow_padding.method.train.metrics import wandb_run

FORMAT_VERSION = 1
Results = dict[str, Any]
COLUMNS = ("Shots", "Items", "Metric", "Score", "Length", "Empty", "Out of canvas", "Passes")
_PERCENTAGES = ("acc", "exact_match", "math_verify", "pass@")


def open_tracker(output_path: str | Path | None, **hub_options: Any) -> EvaluationTracker:
    """lm-eval only warns when it cannot save, and by then the work is done. So try the folder first."""
    path = Path(output_path).expanduser() if output_path else None
    if path:
        folder = path.parent if path.suffix == ".json" else path
        require(not folder.is_file(), f"--output_path {folder} is a file. Give a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    if hub_options:
        hub_options.setdefault("token", get_token())
    try:
        return EvaluationTracker(output_path=path and str(path), **hub_options)
    except (TypeError, ValueError) as error:
        raise UserError(f"--hf_hub_log_args: {error}") from None


def describe(results: Results, evaluation: Evaluation) -> Results:
    """`results` with the record of how they were made."""
    model = evaluation.model
    config = {"model": MODEL_NAMES[0], "model_args": dict(model.given)} | model.get_model_info()
    versions = {f"{name}_version": version(name) for name in ("lm_eval", "torch", "transformers")}
    record = {
        "format_version": FORMAT_VERSION,
        "date": time.time(),
        "config": config | vars(evaluation.prompting),
    }
    return results | record | versions | {"subjects_left_out": evaluation.loaded["left_out"]}


def save(results: Results, evaluation: Evaluation, tracker: EvaluationTracker, log_samples: bool) -> None:
    spec, prompting = evaluation.model.spec, evaluation.prompting
    tracker.general_config_tracker.log_experiment_args(
        model_source=MODEL_NAMES[0],
        model_args={"model": _short_name(evaluation.model)},
        system_instruction=prompting.system_instruction,
        chat_template=spec.tokenizer.chat_template if prompting.apply_chat_template else None,
        fewshot_as_multiturn=prompting.fewshot_as_multiturn and prompting.apply_chat_template,
    )
    samples = results["samples"] if log_samples else {}
    tracker.save_results_aggregated(without_samples(results), samples)
    for name, rows in samples.items():
        tracker.save_results_samples(name, [dict(row) for row in rows])
    if tracker.push_results_to_hub or tracker.push_samples_to_hub:
        tracker.recreate_metadata_card()
    if tracker.output_path:
        path = Path(tracker.output_path)
        written = sorted((path.parent if path.suffix == ".json" else path).glob(f"*_{tracker.date_id}.json"))
        written += sorted(path.glob(f"*/results_{tracker.date_id}.json"))
        require(
            written and written[0].stat().st_size,
            f"The results could not be saved under {path}. The answers are kept: fix that and run again.",
        )
        say(f"Wrote {written[0]}.")


def without_samples(results: Results) -> Results:
    return {name: value for name, value in results.items() if name != "samples"}


@contextmanager
def wandb_logger(model: HarnessModel, options: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[Any]:
    """lm-eval's logger if wandb_log or --wandb_args ask for one, else None."""
    settings, options = model.settings, dict(options)
    is_wanted = (settings.wandb_log or options) and model.is_first
    project = options.pop("project", settings.wandb_project) if is_wanted else None
    step, entity = options.pop("step", None), options.pop("entity", settings.wandb_entity)
    with wandb_run(project, entity, **{"name": _short_name(model), "config": dict(config)} | options) as run:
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


def cells(results: Results, name: str, metric: str) -> list[str]:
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
        [name, *cells(results, name, metric)]
        for name, scores in results["results"].items()
        for metric in scores
        if "," in metric and "_stderr," not in metric
    ]
    show_table(("Task", *COLUMNS), rows)
    show_settings([results])


def show_settings(parts: Sequence[Results]) -> None:
    by_settings: dict[str, list[str]] = {}
    for name, settings in (item for results in parts for item in results["settings"].items()):
        words = (
            f"{key}={value}" for key, value in settings.items() if value is not None and value is not False
        )
        by_settings.setdefault(", ".join(words), []).append(name)
    for text, names in by_settings.items():
        say(f"{', '.join(names) if len(names) < 4 else f'{names[0]} and {len(names) - 1} more'}: {text}")
    if missing := sum(len(results["subjects_left_out"]) for results in parts):
        say(f"MMLU lacks {missing} subjects, so its score is not comparable with published ones.")
    config = parts[0]["config"]
    say(
        f"Device: {config['device']}, {config['dtype']}, {config['processes']} process(es). Chat template: "
        f"{'on' if config['apply_chat_template'] else 'off'}. Accuracies are in percent, ± one standard error."
    )


def _short_name(model: HarnessModel) -> str:
    spec, adapter = model.spec, model.settings.model.lora_path
    return f"{spec.name}/{Path(adapter).resolve().name}" if adapter else spec.name
