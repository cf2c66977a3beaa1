"""A second `math_verify` for lm-eval's MATH tasks: that of lm-eval 0.4.9.1, which the paper's authors pin.

lm-eval 0.4.13 reads the right value from the reference solution. The older one reads it from the normalised
bare answer, of which math-verify understands less, so it fails more right answers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rainbow_padding.eval.harness.benchmarks import AUTHORS_MATH_METRIC


def configure(stock: Mapping[str, Any]) -> dict[str, Any]:
    metric = {"metric": AUTHORS_MATH_METRIC, "aggregation": "mean", "higher_is_better": True}
    return dict(stock) | {"process_results": grade, "metric_list": [*stock["metric_list"], metric]}


def grade(doc: Mapping[str, str], answers: Sequence[str]) -> dict[str, int]:
    # Both take seconds to import.
    from lm_eval.tasks.minerva_math.utils import process_results
    from math_verify import parse, verify

    digits = doc["answer"].replace(",", "")  # 0.4.9.1 takes any comma between digits to mark thousands
    gold = parse(digits if digits.isdigit() else doc["answer"])
    return {**process_results(doc, answers), AUTHORS_MATH_METRIC: int(verify(gold, parse(answers[0])))}
