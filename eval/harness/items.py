"""A generative benchmark's verdict on each item, for callers that hold a model, such as `sweep`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.eval.harness.benchmarks import BENCHMARKS
from rainbow_padding.eval.harness.evaluation import Evaluation, Prompting
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.tasks import TaskLoader
from rainbow_padding.flags import flatten
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.spec import ModelSpec

GENERATIVE = tuple(name for name, benchmark in BENCHMARKS.items() if benchmark.is_generative)


@dataclass(frozen=True)
class ScoredItem:
    prompt: str
    """The item's own question, without the examples and the chat template."""
    correct: bool
    generation: Generation


def longest_prompt(
    spec: ModelSpec,
    task: str,
    *,
    limit: int | None = None,
    data_dir: Path | None = None,
    num_fewshot: int | None = None,
    confirm_run_unsafe_code: bool = False,
) -> int:
    """In tokens, of those that `score_items` asks. It needs no weights, and refuses what that would."""
    loaded = _load(task, data_dir, confirm_run_unsafe_code, num_fewshot)
    model = Evaluation(HarnessModel(skeleton(spec), gen_length=1), loaded, Prompting(limit=limit)).model
    return max(len(job.prompt) for jobs in model.jobs.values() for job in jobs)


def score_items(
    model: Denoiser,
    sampler: SamplerSettings,
    task: str,
    *,
    padding: Padding | None = None,
    limit: int | None = None,
    data_dir: Path | None = None,
    num_fewshot: int | None = None,
    confirm_run_unsafe_code: bool = False,
) -> list[ScoredItem]:
    """Answer and grade `task` as `eval --apply_chat_template` does, in this process and in document order."""
    loaded = _load(task, data_dir, confirm_run_unsafe_code, num_fewshot)
    flags = flatten(sampler.for_model(model.spec, padding or Padding.for_decoding(model.spec)))
    evaluation = Evaluation(HarnessModel(model, padding, **flags), loaded, Prompting(limit=limit))
    name, (metric, _, reading) = BENCHMARKS[task].task, BENCHMARKS[task].metrics[0].partition(",")
    return [
        ScoredItem(
            prompt=evaluation.tasks[name].doc_to_text(sample["doc"]),
            correct=bool(sample[metric]),
            generation=Generation(**evaluation.model.answers[name][sample["doc_id"]][0]["generation"]),
        )
        for sample in evaluation.run()["samples"][name]
        if sample["filter"] == reading
    ]


def _load(task: str, data_dir: Path | None, confirmed: bool, num_fewshot: int | None) -> dict[str, Any]:
    require(task in GENERATIVE, f"There is no task {task!r}. Choose from {', '.join(GENERATIVE)}.")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    loader = TaskLoader(data_dir=data_dir, num_fewshot=num_fewshot, confirm_run_unsafe_code=confirmed)
    return loader.load([BENCHMARKS[task].task])
