"""What an evaluation will cost, said before it starts."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from rainbow_padding.console import counted, inform
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work, planned
from rainbow_padding.eval.harness.evaluation import Assistant, Evaluation
from rainbow_padding.method.sampler.cost import LARGER_BATCH


def plan(shares: Sequence[Evaluation | Assistant], choosing_flag: str) -> AbstractContextManager[None]:
    """Print each benchmark's work. Run them under the result, so that they can tell the time left of the whole."""
    evaluations, total, inexact = [one for one in shares if isinstance(one, Evaluation)], Work(), []
    for evaluation in evaluations:
        for name, tasks in _benchmarks(evaluation):
            requests = [request for request in evaluation.requests if request.task_name in tasks]
            items = len({(request.task_name, request.doc_id) for request in requests})
            total += (work := evaluation.model.work(requests))
            inform(f"{name}, {counted(items, 'item')}: {work}.")
        inexact += _inexact_shortcuts(evaluation)
    exact = MORE_PROCESSES, LARGER_BATCH, f"fewer {choosing_flag}"
    return planned(total, Shortcuts(exact, [*dict.fromkeys(inexact), "--limit"]))


def _benchmarks(evaluation: Evaluation) -> Iterator[tuple[str, set[str]]]:
    """Each task once: under the largest group that has it, or else on its own."""
    left, groups = set(evaluation.tasks), evaluation.loaded["groups"]
    for name, tasks in sorted(
        evaluation.members.items(), key=lambda one: (-len(one[1]), one[0] not in groups)
    ):
        if own := left.intersection(tasks):
            left -= own
            yield name, own


def _inexact_shortcuts(evaluation: Evaluation) -> list[str]:
    settings, tasks = evaluation.model.settings, evaluation.tasks.values()
    generates = [task.OUTPUT_TYPE == "generate_until" for task in tasks]
    helps = {
        "--fast": any(generates) and not settings.sampler.fast,
        "a lower --gen_length": any(generates),
        "a lower --mc_num": not all(generates) and settings.mc_num > 1,
        "a lower --num_fewshot": any(task.get_config("num_fewshot") for task in tasks),
    }
    return [flag for flag, does in helps.items() if does]
