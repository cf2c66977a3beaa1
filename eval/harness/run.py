"""The `eval` command, and the steps that `eval-paper` shares with it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

from lm_eval.config.evaluate_config import EvaluatorConfig

from rainbow_padding.console import say
from rainbow_padding.cost import planned
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.config import read_config
from rainbow_padding.eval.harness.evaluation import Evaluation, metric_names
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.requests import Query, total_work
from rainbow_padding.eval.harness.settings import EvalFlags
from rainbow_padding.eval.report.tables import Table
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.files import require_writable
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.models.settings import relative_at
from rainbow_padding.models.spec import ModelSpec

_SHORTCUTS = ("--limit", "a lower --gen_length, --mc_num or --num_fewshot")


def run(flags: EvalFlags) -> None:
    config = read_config(flags)
    model = HarnessModel(**config.model_args)
    model.spec.announce()
    require(config.tasks or model.spec.own_task == EMBEDDED_TASK, "Give --tasks, such as --tasks gsm8k.")
    config.tasks = config.tasks or [EMBEDDED_TASK]
    if config.apply_chat_template is None and (is_chat_tuned(model.spec) or config.tasks == [EMBEDDED_TASK]):
        config.apply_chat_template = True
    for results in run_evaluations(model, [config], flags.data_dir):
        if config.show_config:
            say(json.dumps(results, indent=2, default=str))
        rows = [
            {"Task": name} | output.table_row(results, name, metric)
            for name, scores in results["results"].items()
            for metric in metric_names(scores)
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
