"""The rows of d2's table of hyper-parameters. Importing this file does not import torch.

The canvas L is each task's own and T = L / 2, so neither is listed. What all rows share is the default of
`RLSettings`. Warm-ups are d2's ratios times ten epochs of the training set, whose size is approximate for MATH
and Countdown.
"""

from dataclasses import dataclass
from typing import Any

from rainbow_padding.models.settings import D2_STAGE_2

PROMPTS_PER_STEP = 16


@dataclass(frozen=True)
class Recipe:
    task: str
    segments: int | None
    """N; None for an any-order model."""
    inner_iterations: int
    steps: tuple[int, int]
    """The last step that d2 evaluated, with its own estimator and with diffu-GRPO."""
    warmup_steps: int
    temperature: float = 0.9
    group_size: int = 6
    learning_rate: float = 3e-6

    def flags(self, method: str | None) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "steps" and value is not None}
        if not self.segments:
            own["any_order"] = True
        return own | {
            "max_steps": self.steps[method == "diffu-grpo"],
            "rows_per_step": PROMPTS_PER_STEP * self.group_size,
        }

    def model(self) -> dict[str, Any]:
        """d2 loads LLaDA Instruct in 4 bits, and the any-order model unquantised."""
        if self.segments:
            return {"model_type": "llada_instruct", "load_in_4bit": True}
        return {"model_path": D2_STAGE_2}


_SUDOKU_STEPS = {2: 18_720, 4: 13_680, 8: 9_000, 16: 5_400, 32: 2_880, 64: 1_560}
_SUDOKU = {
    f"sudoku-n{N}": Recipe("sudoku", N, 8, (steps, 23_040), warmup_steps=500, temperature=0.3)
    for N, steps in _SUDOKU_STEPS.items()
}
RECIPES = {
    "gsm8k": Recipe("gsm8k", 8, 12, (12_000, 26_160), warmup_steps=6),
    "math500": Recipe("math500", 16, 12, (5_160, 12_240), warmup_steps=6),
    "countdown": Recipe("countdown", 16, 8, (5_520, 23_760), warmup_steps=120),
    "sudoku": _SUDOKU["sudoku-n16"],
    **_SUDOKU,
    "any-order-gsm8k": Recipe(
        "gsm8k", None, 2, (2_280, 2_400), warmup_steps=47, group_size=8, learning_rate=1e-6
    ),
}

TINY: dict[str, Any] = {
    "segments": 4,
    "inner_iterations": 2,
    "group_size": 8,
    "rows_per_step": 64,
    "batch_size": 64,
    "decode_batch_size": 64,
    "learning_rate": 1e-3,
    "warmup_steps": 0,
    "lora_rank": 16,
    "lora_alpha": 16,
    "max_steps": 60,
    "eval_steps": 20,
    "save_steps": 20,
    "gradient_checkpointing": False,
}
"""For the embedded model, on a CPU."""
