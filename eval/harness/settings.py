"""The lm-eval model's settings, as flags or `model_args`. Importing this file does not import torch."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.errors import UserError, require, require_at_least
from rainbow_padding.flags import flag_types, flatten, override
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings

MODEL_NAMES = ("diffusion_lm", "llada_dist")
DEFAULT_CANVAS = 1024
LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
ALIASES = {
    "cfg": "cfg_scale",
    "remasking": "alg",
    "pretrained": "model_path",
    "peft": "lora_path",
    "diffusion_steps": "steps",
} | dict.fromkeys(LENGTH_NAMES, "gen_length")
"""The names that LLaDA's, Dream's and lm-eval's own models use."""


@dataclass(frozen=True, kw_only=True)
class HarnessSettings:
    """The model's settings. Each works as a flag and in --model_args.

    Without --gen_length the canvas is the task's max_gen_toks, or else 1024.
    """

    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    sampler: SamplerSettings = field(default_factory=lambda: SamplerSettings(gen_length=DEFAULT_CANVAS))
    mc_num: int = 128
    """Masked copies that a likelihood is averaged over."""
    is_check_greedy: bool | None = None
    """Check whether greedy decoding writes each scored answer. Default: when a metric reads that."""
    add_bos_token: bool = False
    """Start prompts that have no chat template with the tokenizer's first token, as Dream's scripts do."""
    max_length: int | None = None
    """Refuse a prompt and answer longer than this. Default: the model's context. Nothing is ever cut."""
    mask_id: int | None = None
    """The model's files name its mask token. If given, this must agree with them."""
    use_cache: str | None = None
    """A folder that keeps answers for later evaluations. Default: they are kept only until this one ends."""
    wandb_log: bool = False
    """Log the results to Weights & Biases."""
    wandb_project: str = "rainbow-padding"
    """The project for --wandb_log."""
    wandb_entity: str | None = None
    """The user or team for --wandb_log."""

    def __post_init__(self) -> None:
        require_at_least(1, mc_num=self.mc_num)
        require_at_least(8, max_length=self.max_length)


def combine(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from several places, checked and under their own names. Places may not disagree."""
    hints, given = flag_types(HarnessSettings), dict[str, Any]()
    for spelling, raw in (item for source in sources for item in source.items()):
        name = ALIASES.get(spelling, spelling)
        if name not in hints:
            near = difflib.get_close_matches(name, [*hints, *ALIASES], n=1)
            fix = f"Did you mean {near[0]}?" if near else f"Known: {', '.join(hints)}."
            raise UserError(f"The model has no setting {spelling!r}. {fix}")
        if (value := _convert(name, raw, hints[name])) is not None:
            require(
                given.setdefault(name, value) == value,
                f"{name} is given twice, as {given[name]} and as {value}. Keep one.",
            )
    override(HarnessSettings(), given)
    return given


def given_flags(settings: HarnessSettings, arguments: Sequence[str]) -> dict[str, Any]:
    """Those of `settings` that `arguments` spell out. Only they override a task's own."""
    names = {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    return {name: value for name, value in flatten(settings).items() if name in names}


def _convert(name: str, value: Any, hint: Any) -> Any:
    """lm-eval guesses a value's type from its spelling. Give it the type that the setting has."""
    if name == "batch_size" and isinstance(value, str):
        value = None if value.startswith("auto") else int(value) if value.isdigit() else value
    if value is None:
        return "none" if name == "cache" else None
    if get_origin(hint) is tuple:
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    kind = hint if isinstance(hint, type) or get_origin(hint) is Literal else get_args(hint)[0]
    if kind is bool:
        require(value in (True, False), f"{name} must be true or false, not {value!r}.")
    elif kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        require(
            is_number and (kind is float or value % 1 == 0),
            f"{name} must be a {'whole ' if kind is int else ''}number, not {value!r}.",
        )
    else:
        return str(value)
    return kind(value)
