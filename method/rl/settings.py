"""These are the flags and recipes of `rl`. Importing this file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.extensions import look_up, python_file
from rainbow_padding.flags import TRUTH, override
from rainbow_padding.method.sampler.settings import Cache, SamplerSettings
from rainbow_padding.method.train.settings import (
    TrainingSettings,
    model_type_of,
    names_a_model,
    run_or_recipe,
)
from rainbow_padding.models.record import any_order_block_length, read_run
from rainbow_padding.models.settings import (
    D2_ANY_ORDER_CHECKPOINTS,
    D2_STAGE_2,
    D2_TOKENIZER,
    EMBEDDED_TASKS,
    AdapterSettings,
    ModelSettings,
)

if TYPE_CHECKING:
    from rainbow_padding.method.rl.estimators import Method

_ADAPTER = AdapterSettings(lora_rank=128, lora_alpha=64, lora_dropout=0.0, train_pad_rows="off")
_TRAINING = TrainingSettings(
    rows_per_step=96,
    learning_rate=3e-6,
    adam_betas=(0.9, 0.99),
    max_grad_norm=0.2,
    epochs=10,
    eval_steps=120,
    save_steps=120,
    keep_checkpoints=5,
)
PROMPTS_PER_STEP = 16

_SUDOKU = {"task": "sudoku", "inner_iterations": 8, "temperature": 0.3, "warmup_steps": 500}
_SUDOKU_STEPS = {2: 18_720, 4: 13_680, 8: 9_000, 16: 5_400, 32: 2_880, 64: 1_560}
RECIPES: dict[str, dict[str, Any]] = {
    "gsm8k": {"task": "gsm8k", "segments": 8, "inner_iterations": 12, "warmup_steps": 6, "max_steps": 12_000},
    "math500": {"task": "math500", "segments": 16, "inner_iterations": 12, "warmup_steps": 6, "max_steps": 5_160},
    "countdown": {"task": "countdown", "segments": 16, "inner_iterations": 8, "warmup_steps": 120, "max_steps": 5_520},
    "sudoku": _SUDOKU | {"segments": 16, "max_steps": _SUDOKU_STEPS[16]},
    **{f"sudoku-n{N}": _SUDOKU | {"max_steps": steps} for N, steps in _SUDOKU_STEPS.items()},
    "any-order-gsm8k": {
        "task": "gsm8k", "any_order": True, "inner_iterations": 2, "warmup_steps": 47, "max_steps": 2_280,
        "group_size": 8, "learning_rate": 1e-6,
    },
    # It reveals a token a step from left to right, and has a segment for each, so that StepMerge is exact.
    "justgrpo": {
        "task": "gsm8k", "alg": "left_to_right", "gen_length": 256, "steps": 256, "segments": 256,
        "inner_iterations": 1, "temperature": 1.0, "scale_advantages": True, "learning_rate": 5e-5,
        "max_steps": 125, "eval_steps": 25, "save_steps": 25,
    },
}  # fmt: skip
"""These are the rows of d2's table. What all share is the default of `RLSettings`, and the canvas is the task's.

Warm-ups are d2's ratios times ten epochs of the training set, whose size is approximate for MATH and Countdown.
"""
_UNDER_EVERY_METHOD: dict[str, dict[str, Any]] = {
    **{f"sudoku-n{N}": {"segments": N} for N in _SUDOKU_STEPS},
    "justgrpo": {"kl_weight": 0.0, "group_size": 16, "rows_per_step": 64 * 16},
}
_DIFFU_GRPO_STEPS = {"gsm8k": 26_160, "math500": 12_240, "countdown": 23_760, "any-order-gsm8k": 2_400}
_DIFFU_GRPO_STEPS |= {name: 23_040 for name in RECIPES if name.startswith("sudoku")}
_METHOD_FLAGS: dict[str | None, dict[str, Any]] = {
    "mask-aware": {
        "segments": 32, "inner_iterations": 12, "group_size": 4, "temperature": 0.9,
        "clip_range": 3e-4, "kl_weight": 0.0,
    },
    "espo": {
        "inner_iterations": 8, "group_size": 6, "temperature": 1.0,
        "clip_range": 0.2, "kl_weight": 1e-3, "weight_decay": 0.01,
    },
}  # fmt: skip
_ESPO_BY_TASK: dict[str | None, dict[str, Any]] = {
    "sudoku": {"kl_weight": 1e-2},
    "countdown": {"kl_weight": 3e-3, "clip_range": 0.0},
    "math500": {"group_size": 16},
}


def recipe_flags(name: str, method: str | None, task: str | None) -> dict[str, Any]:
    """Return a row of d2's table, if there is one of this `name`, with the departures of the method's release."""
    flags = RECIPES.get(name, {}) | _METHOD_FLAGS.get(method, {})
    if method == "espo":
        flags |= _ESPO_BY_TASK.get(task or flags.get("task"), {})
    if method == "diffu-grpo" and name in _DIFFU_GRPO_STEPS:
        flags["max_steps"] = _DIFFU_GRPO_STEPS[name]
    flags["rows_per_step"] = PROMPTS_PER_STEP * flags.get("group_size", RolloutSettings.group_size)
    return flags | _UNDER_EVERY_METHOD.get(name, {})


def recipe_model(name: str) -> dict[str, Any]:
    """d2 loads LLaDA Instruct in 4 bits, and the any-order model unquantised, with LLaDA's tokenizer."""
    if RECIPES[name].get("any_order"):
        return {"model_path": D2_STAGE_2, "tokenizer_path": D2_TOKENIZER}
    return {"model_type": "llada_instruct", "load_in_4bit": True}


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
"""These flags scale a run down for the embedded models, on a CPU."""
EMBEDDED_RECIPES: dict[str | None, dict[str, Any]] = {
    model_type: TINY | {"task": task} for model_type, task in EMBEDDED_TASKS.items()
}
# It cannot place two rooms in one step, and at a higher rate it unlearns to stop.
EMBEDDED_RECIPES["tiny_maze"] |= {
    "steps": 32, "segments": 32, "temperature": 0.5, "group_size": 4, "rows_per_step": 128,
    "inner_iterations": 1, "kl_weight": 0.0, "scale_advantages": True,
    "learning_rate": 5e-4, "lora_rank": 4, "lora_alpha": 4,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """Choose how completions are drawn."""

    group_size: int = 6
    """G: completions of each prompt. A step has --rows_per_step / G prompts."""
    gen_length: int | None = None
    """L: slots on the canvas. Default: the task's own."""
    steps: int | None = None
    """T: steps to fill the canvas. Default: one for two slots."""
    block_length: int | None = None
    """Fill the canvas from left to right in blocks of this size. Default: an any-order run's own, else 32."""
    temperature: float = 0.9
    """Sampling temperature of the rollouts."""
    alg: str = "confidence"
    """Which slots are revealed first."""
    ban_pads: bool | None = None
    """Draw no pad, and score with the same ban. Default: on when starting from Void."""
    cache: Cache = "none"
    """Faster rollouts on a standard model, from a slightly different policy than the one that is scored."""
    any_order: bool | None = None
    """The model has any-order causal attention. Default: as its run or the recipe says; on for d2's hub ids."""
    decode_batch_size: int = 48
    """Completions that one process decodes at once. It changes memory and speed, not results."""

    def __post_init__(self) -> None:
        require_at_least(2, group_size=self.group_size)
        require_at_least(1, decode_batch_size=self.decode_batch_size)
        require(
            self.temperature > 0, "--temperature must be above 0, or a group's completions are all alike."
        )
        self.sampler(seed=0)  # checks the rest

    def sampler(self, seed: int) -> SamplerSettings:
        shared = ("steps", "block_length", "temperature", "alg", "ban_pads", "cache", "any_order")
        return SamplerSettings(
            **{name: getattr(self, name) for name in shared},
            gen_length=1 if self.gen_length is None else self.gen_length,
            rank_temperature=1.0,
            batch_size=self.decode_batch_size,
            seed=seed,
        )


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    """Choose the objective."""

    method: str | None = None
    """diffu-grpo, d2-stepmerge, d2-anyorder, mask-aware, espo, or your FILE.py:NAME. Default: d2-anyorder on an
    any-order model, else d2-stepmerge."""
    segments: int = 8
    """N: d2-stepmerge scores a completion in this many passes, and mask-aware in up to 12 of them."""
    inner_iterations: int = 8
    """Optimiser steps on each round of rollouts."""
    kl_weight: float = 0.04
    """Weight of the KL divergence from the starting policy. 0 saves that policy's passes."""
    clip_range: float = 0.5
    """The ratio is clipped to 1 plus or minus this. Above 1, mask-aware allows a third more."""
    prompt_mask_rate: float | None = None
    """Share of the prompt that is masked when scoring. Default: 0.15 for diffu-grpo on a standard model, else 0."""
    score_temperature: float | None = None
    """Temperature of the likelihoods. Default: --temperature, that of the rollouts. d2's release has 1."""
    scale_advantages: bool | None = None
    """Divide advantages by the group's standard deviation. Default, as in d2: on any-order models only."""

    def __post_init__(self) -> None:
        if self.method and not python_file(self.method):
            method_named(self.method)
        require_at_least(1, segments=self.segments, inner_iterations=self.inner_iterations)
        require_at_least(0, kl_weight=self.kl_weight, clip_range=self.clip_range)
        require_at_least(1e-6, score_temperature=self.score_temperature)
        rate = self.prompt_mask_rate or 0
        require(0 <= rate < 1, f"--prompt_mask_rate must be in [0, 1), not {rate}.")


@dataclass(frozen=True, kw_only=True)
class RLSettings:
    """Raise a task's reward with GRPO. A row is a completion, and --lora_path gives the starting policy.

    Defaults follow --task, --method and the model: add them to --help to see their values.
    """

    recipe: str | None = None
    """A row of d2's table, with its task and model: gsm8k, math500, countdown, sudoku, sudoku-n2 to sudoku-n64,
    or any-order-gsm8k. Or justgrpo. Other flags override it."""
    validation_rows: int = 256
    """Each validation answers this many held-out items, greedily."""
    grpo: GRPOSettings = field(default_factory=GRPOSettings)
    problem: TaskSettings = field(default_factory=TaskSettings)
    rollouts: RolloutSettings = field(default_factory=RolloutSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    adapter: AdapterSettings = _ADAPTER
    training: TrainingSettings = _TRAINING

    def __post_init__(self) -> None:
        require_at_least(0, validation_rows=self.validation_rows)
        require(
            not self.adapter.lora_dropout,
            "rl has no dropout, since it would move the ratio before any update. Leave out --lora_dropout.",
        )

    def unused(self) -> dict[str, str]:
        if _is_any_order(self.rollouts.any_order, self.model.lora_path, self.model.model_path):
            return dict.fromkeys(("segments", "cache"), "on an any-order model")
        name = self.grpo.method
        return {"segments": f"with --method {name}"} if name and not method_named(name).is_segmented else {}

    @classmethod
    def preset(
        cls, recipe: str | None, task: str | None, method: str | None, model_type: str | None, any_order: bool
    ) -> "RLSettings":
        """Return a recipe by name, or else the one for this task, scaled down for the embedded model."""
        choices = ", ".join(RECIPES)
        require(recipe in (None, *RECIPES), f"There is no recipe {recipe!r}. Choose from {choices}.")
        name = recipe or (f"any-order-{task}" if any_order and f"any-order-{task}" in RECIPES else str(task))
        flags = recipe_flags(name, method, task)
        if recipe and model_type == recipe_model(recipe).get("model_type", ""):
            flags |= recipe_model(recipe)
        if not recipe:
            flags |= EMBEDDED_RECIPES.get(model_type, {})
        return override(cls(), flags)

    @classmethod
    def defaults(cls, given: Mapping[str, str]) -> "RLSettings":
        name = given.get("recipe")
        flag = TRUTH.get(given.get("any_order", "").lower())
        any_order = _is_any_order(flag, given.get("lora_path"), given.get("model_path"))
        recipe = cls.preset(name, given.get("task"), given.get("method"), model_type_of(given), any_order)
        flags = recipe_model(name) if name and not names_a_model(given) else {}
        if given.get("model_path") in D2_ANY_ORDER_CHECKPOINTS:
            flags["any_order"] = True
        if given.get("group_size", "").isdecimal() and int(given["group_size"]):  # the prompts stay as many
            prompts = recipe.training.rows_per_step // recipe.rollouts.group_size
            flags["rows_per_step"] = prompts * int(given["group_size"])
        return run_or_recipe("rl", given, override(recipe, flags))


def method_named(name: str) -> "Method":
    from rainbow_padding.method.rl.estimators import ESTIMATORS, Method  # --help does without torch

    return look_up(ESTIMATORS, name, "--method", Method)


def _is_any_order(flag: bool | None, lora_path: str | None, model_path: str | None) -> bool:
    """Say whether the model has any-order attention, as far as the flag and local files tell."""
    folder = lora_path or model_path
    run = read_run(Path(folder).expanduser()) if folder else {}
    return bool(any_order_block_length(run, model_path)) if flag is None else flag
