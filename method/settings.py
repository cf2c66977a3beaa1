"""Flags of the training loop and of the commands in this folder. Importing this file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rainbow_padding.data.padding import Canvas, PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.flags import override
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.record import base_of, is_bare, read_run, run_folder
from rainbow_padding.models.settings import (
    PUBLISHED_ADAPTER,
    AdapterSettings,
    ModelSettings,
    ModelType,
    model_type_at,
)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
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
    """Recompute activations in the backward pass, to save memory. Default: from a billion parameters up."""
    log_steps: int = 1
    """Steps between rows of metrics.jsonl."""
    eval_steps: int = 500
    """Steps between validations. There is one at the end too; 0 turns them all off."""
    save_steps: int = 500
    """Steps between checkpoints. There is one at the end too, and on SIGTERM or Ctrl-C."""
    keep_checkpoints: int = 3
    """Only this many of the newest checkpoints are kept; 0 keeps all."""
    output_dir: Path | None = None
    """The run folder. Default: model/MODEL/NAME, where NAME is made from the settings."""
    resume_dir: Path | None = None
    """A run or checkpoint to continue, with its own settings; or a bare adapter to start from."""
    dry_run: bool = False
    """Check the flags and print the plan, with the memory that it needs. No weights or corpora are fetched."""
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
        found = {}
        if self.max_steps:
            found["epochs"] = "with --max_steps"
        if self.gradient_accumulation_steps:
            found["rows_per_step"] = "with --gradient_accumulation_steps"
        if not self.wandb_project:
            found["wandb_entity"] = "without --wandb_project"
        return found


# The dataclasses' own defaults are the paper's recipe. These are the departures from it, by model type.
SFT_RECIPES: dict[str, dict[str, Any]] = {
    "llada_instruct": {"epochs": 1},
    "dream_instruct": {"epochs": 1},
    "tiny_base": {
        "rows_per_step": 24,
        "learning_rate": 3e-3,
        "lr_schedule": "linear",
        "warmup_steps": 20,
        "lora_dropout": 0.0,
        "epochs": 1,
        "eval_steps": 200,
        "sample_length": 64,
    },
}
# The embedded chats are short. Their canvases must include long ones, and ones too short for the answer.
EMBEDDED_DATA_RECIPE = {"canvas": "random", "max_length": 160, "fully_masked": 0.2}


@dataclass(frozen=True, kw_only=True)
class SFTSettings:
    """Tune a model on answers that end in one <eos> and a cycle of pads.

    Defaults follow the model: add --model_type to --help to see the recipe of another one.
    """

    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    corpus: DataSettings = field(default_factory=DataSettings)
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    canvas: Canvas = "paper"
    """paper: the longest of six rows, plus <eos> and one cycle. fixed: --max_length. grouped: as paper, but
    most groups hold rows of like length, which wastes fewer tokens. random: any size up to --max_length."""
    fully_masked: float = 0.0
    """Share of rows whose whole answer is masked. Decoding starts there, but uniform noise almost never does."""
    always_mask_eos: bool | None = None
    """Mask the <eos> that ends an answer in every row, and weigh it 1. Default: on for --scheme void."""
    validation_rows: int = 256
    """Rows held out for validation, but never more than 5% of the data."""
    sample_length: int = 128
    """Each validation also answers four prompts on a canvas of this size, and logs their length; 0 is off."""

    def __post_init__(self) -> None:
        require_at_least(0, validation_rows=self.validation_rows, sample_length=self.sample_length)
        require(0 <= self.fully_masked < 1, f"--fully_masked must be in [0, 1), not {self.fully_masked}.")

    @classmethod
    def recipe(cls, model_type: str | None, *, has_data: bool = False) -> "SFTSettings":
        is_embedded = model_type == "tiny_base" and not has_data
        return override(
            cls(), SFT_RECIPES.get(str(model_type), {}) | (EMBEDDED_DATA_RECIPE if is_embedded else {})
        )

    @classmethod
    def defaults(cls, given: Mapping[str, str]) -> "SFTSettings":
        """What the command line's flags override: the settings of the run to resume, or a recipe."""
        if recorded := resumed_flags(given, "sft"):
            return override(cls(), recorded)
        return cls.recipe(model_type_of(given), has_data="data" in given)


def resumed_flags(given: Mapping[str, str], command: str) -> dict[str, Any]:
    """The recorded flags of the run that --resume_dir names, less those that the `given` flags displace."""
    folder = Path(given.get("resume_dir", "")).expanduser().resolve()
    run = read_run(run_folder(folder)) if "resume_dir" in given else {}
    if not run:
        return {}
    require(
        run["command"] == command, f"{given['resume_dir']} is a run of `{run['command']}`, not `{command}`."
    )
    flags = run["settings"] | {"output_dir": None, "gradient_accumulation_steps": None, "device": "auto"}
    flags["lora_path"] = None if is_bare(folder) else flags["lora_path"]  # its adapter holds the parent too
    if "epochs" in given:
        flags["max_steps"] = None
    if given.keys() & {"scheme", "pad_num", "pad_ids"}:
        flags |= {"pad_num": None, "pad_ids": []}
        if flags.get("scheme") == "eos":  # what --pad_num 0 resolved to
            flags["scheme"] = None
    return dict(flags)


def names_a_model(given: Mapping[str, str]) -> bool:
    return not given.keys().isdisjoint(("model_type", "model_path", "lora_path", "resume_dir"))


def model_type_of(given: Mapping[str, str]) -> str | None:
    """The known model that these flags lead to, as far as local files tell."""
    if "model_type" in given or "model_path" in given:
        return given.get("model_type") or model_type_at(given.get("model_path"))
    if given.get("lora_path") == PUBLISHED_ADAPTER:
        return "llada_base"
    if adapter := given.get("lora_path") or given.get("resume_dir"):
        return base_of(Path(adapter).expanduser())[0]
    return "tiny_base"


@dataclass(frozen=True, kw_only=True)
class GenerateSettings:
    """Answer a prompt, or a file of prompts."""

    prompt: str = ""
    """One user message."""
    input: Path | None = None
    """JSON Lines whose rows have `prompt`, `messages` or `input_ids`; or a .txt file with a prompt a line."""
    output: Path | None = None
    """Write a JSON line per answer here, in the order of the input, instead of printing the answers."""
    show: bool = False
    """Show the canvas filling in, with the pads in rainbow colours."""
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)

    def __post_init__(self) -> None:
        require(bool(self.prompt) != bool(self.input), "Give either --prompt TEXT or --input FILE.")
        if self.output:
            require(not self.output.is_dir(), f"--output {self.output} is a folder. Name a file.")
            is_input = self.input and self.input.resolve() == self.output.resolve()
            require(not is_input, "--output is the same file as --input, and would replace it.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Merge an adapter into its base, and write the result in the base's published layout."""

    lora_path: str
    """A run, a checkpoint or any PEFT LoRA adapter, as a folder or hub id."""
    output_dir: Path
    """A new or empty folder."""
    model_type: ModelType | None = None
    """The base. Default: the one that --lora_path names."""
    model_path: str | None = None
    """The base, as a folder or hub id."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the merged weights. auto: that of the base's files. bfloat16 loses small updates."""
    push_to_hub: str | None = None
    """Also upload it to this repository (owner/name). A new repository is private."""
    padding: PaddingSettings = field(default_factory=PaddingSettings)

    def __post_init__(self) -> None:
        require(self.lora_path, "Give the adapter to merge as --lora_path.")


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """Pre-train the embedded miniature LLaDA on generated text, with no padding."""

    output_dir: Path = Path("model/tiny_base/pretrained")
    """Receives the run and, at its top, the model in LLaDA's published layout."""
    max_steps: int = 5000
    """Optimiser steps."""
    seed: int = 0
    """Fixes the first weights, the text and the noise."""
