"""The `eval` command, and the steps that `eval-paper` shares with it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from lm_eval.config.evaluate_config import EvaluatorConfig

from rainbow_padding.console import say
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, planned
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.config import read_config
from rainbow_padding.eval.harness.evaluation import Evaluation, HarnessResults, metric_names
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.requests import LikelihoodSettings, Query, total_work
from rainbow_padding.eval.harness.settings import EvalFlags, HarnessSettings
from rainbow_padding.eval.report.tables import Table
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.files import require_writable
from rainbow_padding.flags import from_values
from rainbow_padding.method.sampler.cost import LARGER_BATCH
from rainbow_padding.models.settings import relative_at
from rainbow_padding.models.spec import ModelSpec


def run(flags: EvalFlags) -> None:
    config = read_config(flags)
    model = HarnessModel(**config.model_args)
    from_values(HarnessSettings, model.given)  # names those that have no effect
    model.spec.announce()
    require(config.tasks or model.spec.own_task == EMBEDDED_TASK, "Give --tasks, such as --tasks gsm8k.")
    config.tasks = config.tasks or [EMBEDDED_TASK]
    if config.apply_chat_template is None and (is_chat_tuned(model.spec) or config.tasks == [EMBEDDED_TASK]):
        config.apply_chat_template = True
    builders = [partial(Evaluation, model, config, flags.data_dir)]
    with keeping_answers(model, config):
        for results in run_evaluations(model, config, builders, "--tasks"):
            if config.show_config:
                say(json.dumps(results, indent=2, default=str))
            rows = [
                {"Task": name} | output.table_row(results, name, metric)
                for name, scores in results["results"].items()
                for metric in metric_names(scores)
            ]
            Table.of(rows).show()
            output.show_settings([results])


@contextmanager
def keeping_answers(model: HarnessModel, config: EvaluatorConfig) -> Iterator[None]:
    """Keep the answers in use_cache, or else in the output folder, or else only until the work is done.

    No other job may write to the output folder meanwhile.
    """
    if config.output_path:
        folder = output.output_folder(config.output_path)
        model.store.folder = model.store.folder or folder / ANSWERS
        model.processes.on_first(partial(require_writable, folder, "--output_path"))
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


def run_evaluations(
    model: HarnessModel,
    config: EvaluatorConfig,
    builders: Sequence[Callable[[], Evaluation]],
    tasks_flag: str,
) -> list[HarnessResults]:
    """Build every evaluation, then run and save each. Only the first process returns their results.

    It alone loads tasks and grades: eight processes that each ask the hub for MMLU pass its limit on requests.
    """
    evaluations: list[Evaluation] = []

    def build_all() -> list[list[Query]]:
        evaluations.extend(build() for build in builders)
        return [evaluation.queries for evaluation in evaluations]

    all_queries = model.processes.on_first(build_all)
    if model.processes.rank:
        for queries in all_queries:
            model.answer(queries)
        return []
    tracker = output.open_tracker(model, config)
    all_results = []
    with ExitStack() as stack:
        loggers = output.open_loggers(model, config, stack)
        for evaluation in evaluations:
            evaluation.announce_work()
        work = total_work(query for queries in all_queries for query in queries)
        stack.enter_context(planned(work, _shortcuts(evaluations, tasks_flag)))
        for evaluation in evaluations:
            results = evaluation.run()
            samples = results.pop("samples")
            output.save(tracker, results, samples if evaluation.config.log_samples else {})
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


def _shortcuts(evaluations: Sequence[Evaluation], tasks_flag: str) -> Shortcuts:
    all_settings = {query.settings for evaluation in evaluations for query in evaluation.queries}
    likelihoods = {settings for settings in all_settings if isinstance(settings, LikelihoodSettings)}
    tasks = [task for evaluation in evaluations for task in evaluation.tasks.values()]
    helps = {
        "--fast": all_settings - likelihoods and not evaluations[0].model.settings.sampler.fast,
        "a lower --gen_length": all_settings - likelihoods,
        "a lower --mc_num": any(settings.mc_num > 1 for settings in likelihoods),
        "a lower --num_fewshot": any(task.get_config("num_fewshot") for task in tasks),
    }
    inexact = [flag for flag, does_help in helps.items() if does_help]
    return Shortcuts((MORE_PROCESSES, LARGER_BATCH, f"fewer {tasks_flag}"), [*inexact, "--limit"])
