"""The Rainbow Padding paper's benchmarks, settings and figures. Importing this file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

AUTHORS_MATH_METRIC = "math_verify_0.4.9.1"


@dataclass(frozen=True)
class Benchmark:
    title: str
    task: str
    """lm-eval knows it by this name."""
    metrics: tuple[str, ...]
    """Each is `metric,filter`. The first decides whether an item is correct."""
    shots: int
    assumed: str = ""
    """The paper's public description does not give these settings."""
    likelihood: Mapping[str, Any] = field(default_factory=dict)
    """LLaDA's own script scores the choices with these settings."""
    compared_metrics: int = 1
    """The paper's figure stands beside this many of the first metrics."""
    note: str = ""


BENCHMARKS = {
    "math500": Benchmark(
        "MATH-500",
        "minerva_math500",
        ("math_verify,none", f"{AUTHORS_MATH_METRIC},none", "exact_match,none"),
        4,
        "metric",
        compared_metrics=2,
        note="math_verify takes the right value from the solution, as lm-eval 0.4.13 does. "
        f"{AUTHORS_MATH_METRIC} takes it from the bare answer, as the version that the authors pin does.",
    ),
    "gsm8k": Benchmark(
        "GSM8K", "gsm8k", ("exact_match,flexible-extract", "exact_match,strict-match"), 5, "shots, metric"
    ),
    "humaneval": Benchmark(
        "HumanEval", "humaneval_instruct", ("pass@1,flexible-extract", "pass@1,create_test"), 0
    ),
    "mmlu": Benchmark("MMLU", "mmlu", ("acc,none",), 5, "shots, mc_num, cfg_scale", {"mc_num": 1}),
    "hellaswag": Benchmark(
        "HellaSwag",
        "hellaswag",
        ("acc_norm,none", "acc,none"),
        0,
        "shots, metric, mc_num, cfg_scale",
        {"mc_num": 128, "cfg_scale": 0.5},
    ),
    "running_sum": Benchmark("Running sum", "running_sum", ("acc,none",), 0),
}

PAPER_FIGURES: dict[tuple[str, int | None], dict[str, float]] = {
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
