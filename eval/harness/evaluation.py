"""One evaluation: build every prompt and check it, then let lm-eval ask the model and grade the answers."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lm_eval.evaluator import evaluate
from lm_eval.evaluator_utils import get_sample_size

from rainbow_padding.errors import require
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.store import Answer


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """Which documents are asked, and how. The names are those of lm-eval's flags."""

    limit: float | None = None
    samples: Mapping[str, Sequence[int]] | None = None
    apply_chat_template: bool = True
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    fewshot_seed: int | None = 1234

    def __post_init__(self) -> None:
        require(
            self.limit is None or 0 < self.limit < float("inf"), f"--limit must be above 0, not {self.limit}."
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
            self._build(name, task)
        self.model.check(request for task in self.tasks.values() for request in task.instances)

    def run(self, *, write_out: bool = False) -> dict[str, Any]:
        """lm-eval's results and samples, with `statistics` and `settings` for each task."""
        if not self.model.is_first:  # only the first process grades
            for task in self.tasks.values():
                task.set_config("process_results", lambda doc, answers: {})
        results: dict[str, Any] = evaluate(
            lm=self.model,
            task_dict=self.loaded,
            limit=self.prompting.limit,
            samples=self.samples or None,
            write_out=write_out,
            confirm_run_unsafe_code=True,  # the loader has refused what was not confirmed
        )
        members = {name: [name] for name in self.tasks}
        for name, group in self.loaded["groups"].items():
            members[name] = [task.task_name for task in group.get_all_tasks()]
        results["statistics"] = {
            name: statistics(
                answer for task in tasks for some in self.model.answers[task].values() for answer in some
            )
            for name, tasks in members.items()
        }
        results["settings"] = {
            name: self.model.resolved(task.instances[0]) for name, task in self.tasks.items()
        }
        for name, samples in results["samples"].items():
            place = {doc_id: index for index, doc_id in enumerate(self.samples.get(name, ()))}
            for sample in samples:
                answers = self.model.answers[name][place.get(sample["doc_id"], sample["doc_id"])]
                sample["statistics"] = statistics(answers)
        return results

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


def statistics(answers: Iterable[Answer]) -> dict[str, float]:
    """Means over requests. A score says little without them: overflow shows as short and empty answers."""
    answers = list(answers)
    found = {"forward_passes": fmean(answer["forward_passes"] for answer in answers)} if answers else {}
    if written := [answer for answer in answers if "generation" in answer]:
        found |= {
            "mean_length": fmean(len(answer["generation"]["output_ids"]) for answer in written),
            "empty_share": fmean(answer["is_empty"] for answer in written),
            "out_of_canvas_share": fmean(not answer["generation"]["ended"] for answer in written),
        }
    return found


def _reads_greedy(task: Any) -> bool:
    is_choice = task.OUTPUT_TYPE == "multiple_choice"
    return task.OUTPUT_TYPE == "loglikelihood" or (is_choice and "exact_match" in task.aggregation())
