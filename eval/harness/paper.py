"""The `eval-paper` command, which eval.sh runs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import sanitize_model_name, setup_logging

from rainbow_padding.console import say, warn
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS, PAPER_FIGURES
from rainbow_padding.eval.harness.evaluation import Evaluation, HarnessResults
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.run import is_chat_tuned, keeping_answers, run_evaluations
from rainbow_padding.eval.harness.settings import PaperSettings
from rainbow_padding.eval.report.tables import Entry, Table, number, save_tables
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.models.record import newest_run
from rainbow_padding.models.settings import PUBLISHED_ADAPTER

_REPOSITORY = Path(__file__).resolve().parents[2]
_LEAVE_SCORES_ALONE = ("model_", "lora_path", "device", "batch_size", "use_cache", "pad_", "wandb_")
"""A flag that starts so does not move a score away from the paper's settings."""


def run(settings: PaperSettings) -> None:
    setup_logging(logging.ERROR)
    model = HarnessModel(**choose_model(settings.given))
    spec = model.spec
    spec.announce()
    require(
        settings.benchmarks or spec.own_task in (None, EMBEDDED_TASK),
        f"{spec.name} has no benchmark of lm-eval's. `eval-tasks` scores it on its own task.",
    )
    usual = [EMBEDDED_TASK] if spec.is_embedded else [name for name in BENCHMARKS if name != EMBEDDED_TASK]
    names = list(dict.fromkeys(settings.benchmarks or usual))
    may_run_code = settings.benchmarks or settings.confirm_run_unsafe_code
    allowed = [name for name in names if name != "humaneval" or may_run_code]
    if allowed != names:
        warn("HumanEval runs code that the model wrote, so it is left out without --confirm_run_unsafe_code.")
    is_chat = settings.apply_chat_template
    config = EvaluatorConfig(
        limit=settings.limit,
        apply_chat_template=(spec.is_embedded or is_chat_tuned(spec)) if is_chat is None else is_chat,
        fewshot_as_multiturn=settings.fewshot_as_multiturn,
        confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
        output_path=str(settings.output_path),
        wandb_args={"step": 0} if model.settings.wandb_log else {},
    )
    if settings.fewshot_as_multiturn and not config.apply_chat_template:
        warn("--fewshot_as_multiturn has no effect without --apply_chat_template.")
    builders = []
    for benchmark in map(BENCHMARKS.__getitem__, allowed):
        shots = benchmark.shots if settings.num_fewshot is None else settings.num_fewshot
        benchmark_config = replace(config, tasks=[benchmark.task], num_fewshot=shots, log_samples=True)
        # Dream's script has no guidance, and its rule may mask nothing in a single draw.
        likelihood = benchmark.likelihood if spec.family.tuned_likelihood else {}
        builders.append(partial(Evaluation, model, benchmark_config, settings.data_dir, **likelihood))
    with keeping_answers(model, config):
        if all_results := run_evaluations(model, config, builders, "--benchmarks"):
            table = _table(names, dict(zip(allowed, all_results, strict=True)), paper_figures(model))
            table.show()
            model_folder = "" if settings.output_path.suffix == ".json" else output.model_name(model)
            folder = output.output_folder(config.output_path) / sanitize_model_name(model_folder)
            save_tables(folder / "paper", [table])
            output.show_settings(all_results)
            _explain(names, settings)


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
    return PAPER_FIGURES.get((str(model.spec.model_type), pad_num), {})


def _table(names: list[str], results: Mapping[str, HarnessResults], figures: Mapping[str, float]) -> Table:
    """Return a row for each metric of each benchmark. One without `results` was not allowed to run."""
    all_rows = []
    for name in names:
        benchmark = BENCHMARKS[name]
        rows: list[dict[str, Entry]] = [{"Metric": "needs --confirm_run_unsafe_code", "Score": "not run"}]
        if name in results:
            rows = [output.table_row(results[name], benchmark.task, metric) for metric in benchmark.metrics]
        for row in rows[: benchmark.compared_metrics]:
            row["Paper"] = number(figures.get(name))
        all_rows += [{"Benchmark": benchmark.title} | row for row in rows]
    columns = max((list(row) for row in all_rows), key=len)
    return Table(columns, [[row.get(column, "") for column in columns] for row in all_rows], name="scores")


def _explain(names: list[str], settings: PaperSettings) -> None:
    if names == [EMBEDDED_TASK]:
        say("The paper has no figures for the embedded model's task.")
        return
    say("Paper: arXiv 2510.03680 as quoted by a third party, for this model and pad count; blank if unknown.")
    assumed = ["chat template, temperature, decoding order"]
    for benchmark in map(BENCHMARKS.__getitem__, names):
        if benchmark.note:
            say(f"{benchmark.title}: {benchmark.note}")
        if benchmark.assumed:
            assumed.append(f"{benchmark.title}: {benchmark.assumed}")
    say(f"Assumed, not from the paper: {'; '.join(assumed)}.")
    changed = [name for name in settings.given if not name.startswith(_LEAVE_SCORES_ALONE)]
    changed += [name for name in ("limit", "num_fewshot") if getattr(settings, name) is not None]
    changed += ["fewshot_as_multiturn"] * settings.fewshot_as_multiturn
    if changed:
        say(f"Set by your flags, so the scores may not be comparable: {', '.join(changed)}.")
