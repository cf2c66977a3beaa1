"""The `eval-paper` command, which eval.sh runs: the Rainbow Padding paper's benchmarks, settings and figures."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import sanitize_model_name, setup_logging

from rainbow_padding.console import say, warn
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.run import Evaluation, is_chat_tuned, run_evaluations
from rainbow_padding.eval.harness.settings import PaperSettings
from rainbow_padding.eval.harness.tasks import AUTHORS_MATH_METRIC
from rainbow_padding.eval.report.tables import Entry, Table, number, save_tables
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.models.record import newest_run
from rainbow_padding.models.settings import PUBLISHED_ADAPTER


class Benchmark(NamedTuple):
    title: str
    task: str
    """lm-eval knows it by this name."""
    shots: int
    metrics: list[str]
    """Each is `metric,filter`. The paper's figure stands beside the first."""


_AUTHORS_MATH = f"{AUTHORS_MATH_METRIC},none"
BENCHMARKS = {
    "math500": Benchmark(
        "MATH-500", "minerva_math500", 4, ["math_verify,none", _AUTHORS_MATH, "exact_match,none"]
    ),
    "gsm8k": Benchmark("GSM8K", "gsm8k", 5, ["exact_match,flexible-extract", "exact_match,strict-match"]),
    "humaneval": Benchmark(
        "HumanEval", "humaneval_instruct", 0, ["pass@1,flexible-extract", "pass@1,create_test"]
    ),
    "mmlu": Benchmark("MMLU", "mmlu", 5, ["acc,none"]),
    "hellaswag": Benchmark("HellaSwag", "hellaswag", 0, ["acc_norm,none", "acc,none"]),
    "running_sum": Benchmark("Running sum", "running_sum", 0, ["acc,none"]),
}
_LLADA_LIKELIHOOD = {"mmlu": {"mc_num": 1}, "hellaswag": {"mc_num": 128, "cfg_scale": 0.5}}
"""LLaDA's own script scores choices so. Dream's has no guidance, and its rule may mask nothing in a single draw."""
_PAPER_FIGURES: dict[tuple[str, int | None], dict[str, float]] = {
    ("llada_base", 0): {"math500": 0.6, "gsm8k": 13.2, "humaneval": 20.7},
    ("llada_base", 7): {"math500": 32.6, "gsm8k": 75.5, "humaneval": 40.2},
    ("dream_base", 0): {"math500": 0.0, "gsm8k": 9.1},
    ("dream_base", 7): {"math500": 34.3, "gsm8k": 77.3},
    ("llada_instruct", None): {"math500": 0.1, "gsm8k": 3.0},
    ("llada_instruct", 7): {"math500": 28.6, "gsm8k": 73.8},
    ("dream_instruct", None): {"math500": 0.0, "gsm8k": 60.6},
    ("dream_instruct", 7): {"math500": 32.4, "gsm8k": 77.3},
}
"""These are accuracies in percent on a canvas of 1,024 in one block, by model and pad count; None is the untuned model.
They are the paper's (arXiv 2510.03680), as quoted in a third-party summary."""
_NOTES = f"""Paper: arXiv 2510.03680 as quoted by a third party, for this model and pad count; blank if unknown.
On MATH-500, math_verify takes the right value from the solution, as lm-eval 0.4.13 does.
{AUTHORS_MATH_METRIC} takes it from the bare answer, as the version that the authors pin does.
Assumed, not from the paper: the chat template, temperature, decoding order, mc_num and cfg_scale;
the shots of GSM8K, MMLU and HellaSwag; the metrics of MATH-500, GSM8K and HellaSwag."""
_REPOSITORY = Path(__file__).resolve().parents[2]
_LEAVE_SCORES_ALONE = ("model_", "lora_path", "device", "batch_size", "use_cache", "pad_", "wandb_")
"""A flag that starts so does not move a score away from the paper's settings."""


def run(settings: PaperSettings) -> None:
    setup_logging(logging.ERROR)
    model = HarnessModel(**choose_model(settings.given))
    spec = model.spec
    spec.announce()
    require(
        settings.benchmarks or spec.embedded_task in (None, EMBEDDED_TASK),
        f"{spec.name} has no benchmark of lm-eval's. `eval-tasks` scores it on its own task.",
    )
    usual = [EMBEDDED_TASK] if spec.is_embedded else [name for name in BENCHMARKS if name != EMBEDDED_TASK]
    names = list(dict.fromkeys(settings.benchmarks or usual))
    may_run_code = settings.benchmarks or settings.confirm_run_unsafe_code
    configs = {name: _config(name, settings, model) for name in names if name != "humaneval" or may_run_code}
    if len(configs) < len(names):
        warn("HumanEval runs code that the model wrote, so it is left out without --confirm_run_unsafe_code.")
    if settings.dry_run:
        for name, config in configs.items():
            Evaluation(model, config, settings.data_dir).plan(BENCHMARKS[name].title)
    elif all_results := run_evaluations(model, list(configs.values()), settings.data_dir):
        table = _table(names, dict(zip(configs, all_results, strict=True)), paper_figures(model))
        table.show()
        model_folder = "" if settings.output_path.suffix == ".json" else output.model_name(model)
        save_tables(
            output.folder_of(settings.output_path) / sanitize_model_name(model_folder) / "paper", [table]
        )
        output.show_settings(all_results)
        say("The paper has no figures for the embedded model's task." if names == [EMBEDDED_TASK] else _NOTES)
        changed = [name for name in settings.given if not name.startswith(_LEAVE_SCORES_ALONE)]
        changed += [name for name in ("limit", "num_fewshot") if getattr(settings, name) is not None]
        changed += ["fewshot_as_multiturn"] * settings.fewshot_as_multiturn
        if changed:
            say(f"Set by your flags, so the scores may not be comparable: {', '.join(changed)}.")


def choose_model(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.keys() & {"model_type", "model_path", "lora_path"}:
        return dict(given)
    if newest := newest_run(Path("model")) or newest_run(_REPOSITORY / "model"):
        return {**given, "lora_path": str(newest)}
    say(f"There is no run under model/, so this scores the published adapter, {PUBLISHED_ADAPTER}.")
    return {**given, "model_type": "llada_base", "lora_path": PUBLISHED_ADAPTER}


def paper_figures(model: HarnessModel) -> Mapping[str, float]:
    """Return the paper's scores of such a model. A bare adapter has none, unless its pad count is known."""
    padding = model.model.padding
    pad_num = len(padding.pad_ids) if model.spec.adapter else None
    is_unknown = pad_num == 0 and not model.spec.run and model.settings.padding == PaddingSettings()
    if is_unknown or (pad_num and padding.scheme != "rainbow"):
        return {}
    return _PAPER_FIGURES.get((str(model.spec.model_type), pad_num), {})


def _config(name: str, settings: PaperSettings, model: HarnessModel) -> EvaluatorConfig:
    """Return lm-eval's settings for one benchmark."""
    spec = model.spec
    is_chat = settings.apply_chat_template
    return EvaluatorConfig(
        tasks=[BENCHMARKS[name].task],
        num_fewshot=BENCHMARKS[name].shots if settings.num_fewshot is None else settings.num_fewshot,
        model_args=_LLADA_LIKELIHOOD.get(name, {}) if spec.family.tuned_likelihood else {},
        limit=settings.limit,
        apply_chat_template=(spec.is_embedded or is_chat_tuned(spec)) if is_chat is None else is_chat,
        fewshot_as_multiturn=settings.fewshot_as_multiturn,
        confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
        output_path=str(settings.output_path),
        log_samples=True,
        wandb_args={"step": 0} if model.settings.wandb_log else {},
    )


def _table(names: list[str], results: Mapping[str, output.Results], figures: Mapping[str, float]) -> Table:
    """Return a row for each metric of each benchmark. One without `results` was not allowed to run."""
    rows: list[dict[str, Entry]] = []
    for name in names:
        title, task, _, metrics = BENCHMARKS[name]
        for metric in metrics if name in results else metrics[:1]:
            not_run: dict[str, Entry] = {"Metric": "needs --confirm_run_unsafe_code", "Score": "not run"}
            row = output.table_row(results[name], task, metric) if name in results else not_run
            figure = figures.get(name) if metric in (metrics[0], _AUTHORS_MATH) else None
            rows.append({"Benchmark": title} | row | {"Paper": number(figure)})
    columns = max((list(row) for row in rows), key=len)
    return Table(columns, [[row.get(column, "") for column in columns] for row in rows], name="scores")
