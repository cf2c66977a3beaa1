"""The `eval-paper` command, which eval.sh runs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval.utils import setup_logging

from rainbow_padding.console import say, warn
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.harness import evaluation as output
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS, PAPER_FIGURES, Benchmark
from rainbow_padding.eval.harness.evaluation import Evaluation, Prompting, on_every_process
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.run import is_chat_tuned, resumable
from rainbow_padding.eval.harness.saving import beside_results, open_tracker
from rainbow_padding.eval.harness.settings import PaperSettings
from rainbow_padding.eval.harness.tasks import TaskLoader
from rainbow_padding.eval.harness.work import plan
from rainbow_padding.eval.report.tables import Table, save_tables
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.models.record import newest_run
from rainbow_padding.models.settings import PUBLISHED_ADAPTER

_REPOSITORY = Path(__file__).resolve().parents[2]
_PAPER_BENCHMARKS = tuple(name for name in BENCHMARKS if name != EMBEDDED_TASK)
_LEAVE_SCORES_ALONE = frozenset({
    "model_type", "model_path", "lora_path", "device", "batch_size", "use_cache", "pad_num", "pad_ids",
    "wandb_log", "wandb_project", "wandb_entity",
})  # fmt: skip


def run(settings: PaperSettings) -> None:
    setup_logging(logging.ERROR)
    model = HarnessModel(**choose_model(settings.given))
    model.spec.announce()
    is_embedded = model.spec.is_embedded
    require(
        settings.benchmarks or model.spec.own_task in (None, EMBEDDED_TASK),
        f"{model.spec.name} has no benchmark of lm-eval's. `eval-tasks` scores it on its own task.",
    )
    names = list(
        dict.fromkeys(settings.benchmarks or ((EMBEDDED_TASK,) if is_embedded else _PAPER_BENCHMARKS))
    )
    skipped = {"humaneval"} if not (settings.benchmarks or settings.confirm_run_unsafe_code) else set()
    if skipped.intersection(names):
        warn(
            "HumanEval runs code that the model wrote, and is left out. To allow it: --confirm_run_unsafe_code."
        )
    is_chat = settings.apply_chat_template
    is_chat = is_embedded or is_chat_tuned(model.spec) if is_chat is None else is_chat
    if settings.fewshot_as_multiturn and not is_chat:
        warn("--fewshot_as_multiturn has no effect without --apply_chat_template.")
    prompting = Prompting(
        limit=settings.limit, apply_chat_template=is_chat, fewshot_as_multiturn=settings.fewshot_as_multiturn
    )
    # Without a chat the turns change no prompt, so they do not decide where unfinished answers lie either.
    asked = prompting if is_chat else replace(prompting, fewshot_as_multiturn=True)
    with resumable(model, names, asked) as model:
        # Every benchmark is built and checked before the first one runs.
        evaluations = {
            name: on_every_process(model, partial(_prepare, BENCHMARKS[name], model, settings, prompting))
            for name in names
            if name not in skipped
        }
        tracker, parts = open_tracker(settings.output_path), {}
        with (
            output.wandb_logger(model, {"step": 0} if model.settings.wandb_log else {}, {}) as logger,
            plan([*evaluations.values()], "--benchmarks"),
        ):
            for name, evaluation in evaluations.items():
                say(f"Running {BENCHMARKS[name].title}.")
                parts[name] = evaluation.run()
                if isinstance(evaluation, Evaluation):
                    output.save(parts[name], evaluation, tracker, log_samples=True)
                    if logger:
                        output.log(logger, parts[name], log_samples=False)
        if model.is_first:
            table = _table(names, parts, model)
            table.show()
            save_tables(beside_results(tracker, "paper"), [_with_every_title(table)])
            _explain(names, parts, model, settings)


def choose_model(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.keys() & {"model_type", "model_path", "lora_path"}:
        return dict(given)
    if newest := newest_run(Path("model")) or newest_run(_REPOSITORY / "model"):
        return {**given, "lora_path": str(newest)}
    say(f"There is no run under model/, so this scores the published adapter, {PUBLISHED_ADAPTER}.")
    return {**given, "model_type": "llada_base", "lora_path": PUBLISHED_ADAPTER}


def paper_figures(model: HarnessModel) -> Mapping[str, float]:
    """Empty for a bare adapter, unless it is known how many pads it was trained with."""
    pad_num = len(model.padding.pad_ids) if model.spec.adapter else None
    if pad_num and model.padding.scheme != "rainbow":
        return {}
    if pad_num == 0 and not model.spec.run and model.settings.padding == PaddingSettings():
        return {}
    return PAPER_FIGURES.get((str(model.spec.model_type), pad_num), {})


def _prepare(
    benchmark: Benchmark, model: HarnessModel, settings: PaperSettings, prompting: Prompting
) -> Evaluation:
    loader = TaskLoader(
        data_dir=settings.data_dir,
        num_fewshot=benchmark.shots if settings.num_fewshot is None else settings.num_fewshot,
        confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
    )
    # Dream's script has no guidance, and its rule may mask nothing in a single draw.
    defaults = benchmark.likelihood if model.spec.family.tuned_likelihood else {}
    return Evaluation(model.with_defaults(**defaults), loader.load([benchmark.task]), prompting)


def _table(names: Sequence[str], parts: Mapping[str, output.Results], model: HarnessModel) -> Table:
    columns, figures = ("Benchmark", *output.COLUMNS[:4], "Paper", *output.COLUMNS[4:]), paper_figures(model)
    rows = [row for name in names for row in _rows(name, parts.get(name), figures.get(name))]
    return Table(columns, [row + [""] * (len(columns) - len(row)) for row in rows], name="scores")


def _with_every_title(table: Table) -> Table:
    """In a file, a benchmark's further metrics name it too, so that rows can be sorted and filtered."""
    rows: list[list[str]] = []
    for title, *cells in table.rows:
        rows.append([title or rows[-1][0], *cells])
    return replace(table, rows=rows)


def _explain(
    names: Sequence[str], parts: Mapping[str, output.Results], model: HarnessModel, settings: PaperSettings
) -> None:
    output.show_settings(list(parts.values()))
    if not set(names).intersection(_PAPER_BENCHMARKS):
        say("The paper has no figures for the embedded model's task.")
        return
    say("Paper: arXiv 2510.03680 as quoted by a third party, for this model and pad count; blank if unknown.")
    for benchmark in (BENCHMARKS[name] for name in names if BENCHMARKS[name].note):
        say(f"{benchmark.title}: {benchmark.note}")
    assumed = [
        f"{BENCHMARKS[name].title}: {BENCHMARKS[name].assumed}" for name in names if BENCHMARKS[name].assumed
    ]
    say(
        f"Assumed, not from the paper: {'; '.join(['chat template, temperature, decoding order', *assumed])}."
    )
    changed = [name for name in settings.given if name not in _LEAVE_SCORES_ALONE]
    changed += [name for name in ("limit", "num_fewshot") if getattr(settings, name) is not None]
    changed += ["fewshot_as_multiturn"] * settings.fewshot_as_multiturn
    if changed:
        say(f"Set by your flags, so the scores may not be comparable: {', '.join(changed)}.")


def _rows(name: str, results: output.Results | None, figure: float | None) -> Iterator[list[str]]:
    benchmark, paper = BENCHMARKS[name], "" if figure is None else f"{figure:.1f}"
    if results is None:
        yield [benchmark.title, "", "", "needs --confirm_run_unsafe_code", "not run", paper]
        return
    for index, metric in enumerate(benchmark.metrics):
        shots, items, *cells = output.table_row(results, benchmark.task, metric)
        shots = shots or str(max(results["n-shot"].values()))  # a group has none of its own
        yield (
            ["", "", "", *cells[:2], paper if index < benchmark.contenders else ""]
            if index
            else [benchmark.title, shots, items, *cells[:2], paper, *cells[2:]]
        )
