"""The tuning commands share the loop's flags, their precedence, and the name that they give a run.

Importing this file does not import torch.
"""

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from rainbow_padding.budget import PlanSettings
from rainbow_padding.errors import UserError, require, require_at_least
from rainbow_padding.extensions import identity, naming_code, short_name
from rainbow_padding.files import digest, read_json
from rainbow_padding.flags import flatten, override, precedence, typed
from rainbow_padding.models.families import CONVERTED_CONFIG
from rainbow_padding.models.record import RUN_FILE, base_of, is_bare, read_run, run_folder
from rainbow_padding.models.settings import EMBEDDED, PUBLISHED_ADAPTER, ModelSettings, model_type_at

Settings = TypeVar("Settings")

FREE_FLAGS = frozenset({
    "epochs", "max_steps", "batch_size", "gradient_accumulation_steps", "gradient_checkpointing", "device",
    "log_steps", "eval_steps", "save_steps", "keep_checkpoints", "sample_length", "wandb_project", "wandb_entity",
    "output_dir", "resume_dir", "compile", "decode_batch_size", "dry_run", "allow_edited_code", "allow_other_base",
})  # fmt: skip
"""These flags leave each step's result as it is. So they may change on resume, and are no part of a run's name."""
PATH_FLAGS = frozenset({"data", "eval_data", "model_path", "data_dir", "train_data"})
"""These flags may change on resume too, since what they lead to is compared instead."""
CONVERTED_WARMUP_STEPS = 60
"""With a shorter warm-up, a model that `convert` has just made can collapse to empty answers."""
_PADS = ("pad_num", "pad_ids")
_DISPLACES = {"epochs": ("max_steps",), "scheme": _PADS, "pad_num": _PADS, "pad_ids": _PADS}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(PlanSettings):
    """Optimisation, logging and checkpoints."""

    batch_size: int = 6
    """Rows in one forward pass of one process. On its own it changes memory and speed, not results."""
    gradient_accumulation_steps: int | None = None
    """Passes per step. If given, a step has batch_size x this x processes rows instead of --rows_per_step."""
    rows_per_step: int = 48
    """Rows in one optimiser step, over all processes."""
    learning_rate: float = 5e-5
    """AdamW's peak rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, linear and cosine decay to zero."""
    warmup_steps: int = 0
    """Steps over which the rate rises to its peak."""
    weight_decay: float = 0.1
    """On matrices; token rows, norms and biases get none."""
    adam_betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's two decay rates."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm; 0 is off."""
    epochs: int = 3
    """Passes over the data."""
    max_steps: int | None = None
    """Train for this many steps instead of --epochs."""
    seed: int = 42
    """Fixes the adapter's start, the data order and the noise."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. Default: if the run would not fit without."""
    log_steps: int = 1
    """Steps between rows of metrics.jsonl."""
    eval_steps: int = 500
    """Steps between validations. There is one at the end too; 0 turns them all off."""
    save_steps: int = 500
    """Steps between checkpoints. There is one at the end too, and on SIGTERM or Ctrl-C."""
    keep_checkpoints: int = 3
    """Only this many of the newest checkpoints are kept, and in `rl` the one that validated best; 0 keeps all."""
    output_dir: Path | None = None
    """The run folder. Default: model/MODEL/NAME, where NAME is made from the settings."""
    resume_dir: Path | None = None
    """A run or checkpoint to continue, with its own settings; or a bare adapter to start from."""
    allow_edited_code: bool = False
    """Resume although a FILE.py of the run has been edited. The run records at which step."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    wandb_entity: str | None = None
    """The team or user that owns that project."""

    def __post_init__(self) -> None:
        require_at_least(
            1, batch_size=self.batch_size, rows_per_step=self.rows_per_step, log_steps=self.log_steps
        )
        require_at_least(1, gradient_accumulation_steps=self.gradient_accumulation_steps)
        require_at_least(1, epochs=self.epochs, max_steps=self.max_steps, save_steps=self.save_steps)
        require_at_least(0, learning_rate=self.learning_rate, weight_decay=self.weight_decay)
        require_at_least(0, warmup_steps=self.warmup_steps, max_grad_norm=self.max_grad_norm)
        require_at_least(0, eval_steps=self.eval_steps, keep_checkpoints=self.keep_checkpoints)
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        require(all(0 <= beta < 1 for beta in self.adam_betas), "--adam_betas must both be in [0, 1).")

    def unused(self) -> dict[str, str]:
        reasons = {}
        if self.max_steps:
            reasons["epochs"] = "with --max_steps"
        if self.gradient_accumulation_steps:
            reasons["rows_per_step"] = "with --gradient_accumulation_steps"
        if not self.wandb_project:
            reasons["wandb_entity"] = "without --wandb_project"
        return reasons


def run_or_recipe(command: str, given: Mapping[str, str], recipe: Settings) -> Settings:
    """Return what the `given` flags override: the settings of the run that --resume_dir names, or else `recipe`."""
    run = resumed_flags(command, given)
    try:
        if run:
            typed(type(recipe), run)
    except UserError as error:
        raise UserError(f"The {RUN_FILE} of {given['resume_dir']} cannot be resumed: {error}") from None
    is_same_scheme = identity(given.get("scheme", "")) == identity(run.get("scheme") or "")
    displaces = {**_DISPLACES, "scheme": ()} if is_same_scheme else _DISPLACES
    defaults = {} if run else flatten(recipe)
    if not run and _is_untuned_conversion(given):
        defaults["warmup_steps"] = max(defaults["warmup_steps"], CONVERTED_WARMUP_STEPS)
    flags = precedence(given=given, run=run, recipe=defaults, displaces=displaces)
    # The parser puts the given flags in, once it has checked them.
    return override(type(recipe)(), {name: value for name, value in flags.items() if name not in given})


def resumed_flags(command: str, given: Mapping[str, str]) -> dict[str, Any]:
    """Return the recorded flags of the run that --resume_dir names, less those that describe one launch of it."""
    folder = Path(given.get("resume_dir", "")).expanduser().resolve()
    run = read_run(run_folder(folder), resuming=True) if "resume_dir" in given else {}
    if not run:
        return {}
    made_by = run.get("command")
    require(made_by == command, f"{given['resume_dir']} is a run of `{made_by}`, not `{command}`.")
    flags = dict(run.get("settings", {}))
    flags |= {"output_dir": None, "gradient_accumulation_steps": None, "device": "auto"}
    flags.pop("allow_edited_code", None)
    missing = [
        shlex.join([f"--{flag}", *references])
        for flag, references in naming_code(flags).items()
        if flag not in given
    ]
    require(
        not missing,
        f"{given['resume_dir']} was trained with Python files, which are run only if you name them. "
        f"If you trust them, add this, with the paths where they are now: {' '.join(missing)}",
    )
    if is_bare(folder):  # its adapter holds the parent and the tokenizer too
        flags |= {"lora_path": None, **ModelSettings().tokenizer_flags()}
    if flags.get("scheme") == "eos" and given.keys() & _PADS:  # it is what --pad_num 0 resolved to
        flags["scheme"] = None
    return flags


def _is_untuned_conversion(given: Mapping[str, str]) -> bool:
    config = Path(given.get("model_path", ""), "config.json").expanduser()
    is_untuned = (
        "model_path" in given and "lora_path" not in given and not config.with_name(RUN_FILE).exists()
    )
    return is_untuned and config.is_file() and CONVERTED_CONFIG.items() <= read_json(config).items()


def names_a_model(given: Mapping[str, str]) -> bool:
    return not given.keys().isdisjoint(("model_type", "model_path", "lora_path", "resume_dir"))


def model_type_of(given: Mapping[str, str]) -> str | None:
    """Return the known model that these flags lead to, as far as local files tell."""
    if "model_type" in given or "model_path" in given:
        return given.get("model_type") or model_type_at(given.get("model_path"))
    if given.get("lora_path") == PUBLISHED_ADAPTER:
        return "llada_base"
    if adapter := given.get("lora_path") or given.get("resume_dir"):
        return base_of(Path(adapter).expanduser().resolve(), resuming="lora_path" not in given)[0]
    return EMBEDDED


def run_name(stem: str, settings: object, recipe: object, in_stem: Collection[str] = ()) -> str:
    """Add `_seed1` and the like to `stem`, for each setting that departs from the recipe and changes the result."""
    unnamed = FREE_FLAGS - {"max_steps"} | {"model_type", "model_path", *in_stem}
    defaults = flatten(recipe)
    suffix = ""
    for name, value in flatten(settings).items():
        if value != defaults[name] and name not in unnamed:
            value = short_name(value) if isinstance(value, str) else value
            is_short = isinstance(value, int | float) or str(value).isalnum()
            text = value if is_short else digest(json.dumps(value), 6)
            suffix += f"_{name.replace('_', '')}{'' if value is True else text}"
    return stem + (suffix if len(suffix) <= 120 else f"_{digest(suffix, 12)}")
