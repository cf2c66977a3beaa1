"""The embedded model's task, as an lm-eval task."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from datasets import Dataset, DatasetDict

from rainbow_padding.data.tasks.running_sum import held_out_questions, is_correct, write_answer
from rainbow_padding.eval.settings import EMBEDDED_CANVASES

QUESTIONS = 500


def _load(**_metadata: Any) -> DatasetDict:
    rng, splits = random.Random(0), DatasetDict()
    for split in ("train", "test"):
        questions = held_out_questions(split, QUESTIONS)
        splits[split] = Dataset.from_list(
            [{"question": q, "answer": write_answer(q, rng)} for q in questions]
        )
    return splits


def _grade(doc: Mapping[str, str], answers: Sequence[str]) -> dict[str, int]:
    return {"acc": int(is_correct(doc["question"], answers[0]))}


CONFIG = {
    "task": "running_sum",
    "custom_dataset": _load,
    "test_split": "test",
    "fewshot_split": "train",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": [], "max_gen_toks": max(EMBEDDED_CANVASES)},
    "process_results": _grade,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    "metadata": {"version": 1},
}
