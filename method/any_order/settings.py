"""These are the flags and recipes of `any-order-sft`. Importing this file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require_at_least
from rainbow_padding.flags import override
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import (
    TrainingSettings,
    model_type_of,
    names_a_model,
    run_or_recipe,
)
from rainbow_padding.models.settings import D2_BLOCK_LENGTH, D2_STAGE_1, AdapterSettings, ModelSettings

_D2_RECIPE: dict[str, Any] = {
    "full_finetune": True,
    "lora_targets": ("q_proj", "k_proj", "v_proj"),
    "rows_per_step": 8,
    "batch_size": 1,
    "epochs": 20,
    "learning_rate": 1e-5,
    "lr_schedule": "linear",
    "validation_rows": 10**6,  # that is, 5% of the data
    "eval_steps": 1000,
    "save_steps": 1000,
    "max_length": 1536,
}
"""d2's two runs differ in their data alone."""


@dataclass(frozen=True, kw_only=True)
class AnyOrderSFTSettings:
    """Teach a model any-order causal attention, so that it decodes with an exact cache and suits d2-AnyOrder."""

    recipe: Literal["gsm8k", "math"] | None = None
    """d2's settings: full-rank q, k and v, on its stage 1 checkpoint. Default: LoRA, as in `sft`."""
    block_length: int = D2_BLOCK_LENGTH
    """Blocks go from left to right, and the order inside each is random."""
    validation_rows: int = 256
    """Rows held out for validation, but never more than 5% of the data."""
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    corpus: DataSettings = field(default_factory=DataSettings)
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)

    def __post_init__(self) -> None:
        require_at_least(1, block_length=self.block_length)
        require_at_least(0, validation_rows=self.validation_rows)

    @classmethod
    def preset(cls, recipe: str | None, model_type: str | None) -> "AnyOrderSFTSettings":
        if recipe:
            return override(cls(), _D2_RECIPE)
        sft_recipe = SFTSettings.recipe(model_type)
        return cls(adapter=sft_recipe.adapter, training=sft_recipe.training)

    @classmethod
    def defaults(cls, given: Mapping[str, str]) -> "AnyOrderSFTSettings":
        recipe = cls.preset(given.get("recipe"), model_type_of(given))
        if "recipe" in given and not names_a_model(given):
            recipe = override(recipe, {"model_path": D2_STAGE_1})
        return run_or_recipe("any-order-sft", given, recipe)
