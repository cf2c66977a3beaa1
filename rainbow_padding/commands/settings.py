"""Flags of the commands in this folder. Importing this file does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings, ModelType

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOLLY = "databricks/databricks-dolly-15k"


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """Tokenize chats into a folder for `sft --data`. A real model with no --data gets the paper's corpus."""

    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    output_dir: Path | None = None
    """Write the rows into this new folder. Without it, only the report and the preview are printed."""
    preview: int = 2
    """Print this many rows as the model will see them."""
    max_messages: int | None = None
    """Drop chats with more messages. Default: no limit, and 2 for the paper's corpus."""
    drop_over: int | None = None
    """Drop rows with more tokens, rather than cut them. Default: none, and 4,096 for the paper's corpus."""
    decontaminate: tuple[str, ...] = ()
    """Drop rows that hold a test question of gsm8k, math500, humaneval, mmlu, hellaswag, or of a file."""
    keep_duplicates: bool = False
    """Keep rows whose tokens repeat an earlier row's."""
    sample: int | None = None
    """Keep this many rows, drawn at random. Default: all, and 500,000 for the paper's corpus."""
    seed: int = 42
    """--sample draws with this seed."""

    def __post_init__(self) -> None:
        require_at_least(0, preview=self.preview, seed=self.seed)
        require_at_least(1, sample=self.sample)
        require_at_least(2, max_messages=self.max_messages, drop_over=self.drop_over)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings:
    """Answer a prompt, or a file of prompts."""

    prompt: str = ""
    """Answer this one user message."""
    input: Path | None = None
    """Answer each row of this file: JSON Lines with `prompt`, `messages` or `input_ids`, or .txt lines."""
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
class ChatSettings:
    """Talk to a model. A line is a message; /reset forgets the conversation, and /exit or Ctrl-D ends it."""

    system: str = ""
    """Open the conversation with this system message."""
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)


@dataclass(frozen=True, kw_only=True)
class BuildChatSettings:
    """Make a diffusion chat model of a small causal one, on a CPU. The same command goes on after an interruption."""

    data: tuple[str, ...] = (DOLLY,)
    """Take the short prompts of these chats, read as in `sft`. The causal model writes the answers."""
    model_path: str = SMALL_CHAT_MODEL
    """Start from this causal chat model, a folder or hub id."""
    output_dir: Path = Path("model/chat")
    """This folder receives the converted model as base/, the answers, and run/."""
    seed: int = 42
    """The training uses this seed."""
    sft_flags: tuple[str, ...] = ()
    """Give NAME=VALUE to replace a part of the recipe, such as max_steps=3000 or pad_num=0."""


@dataclass(frozen=True, kw_only=True)
class StudyChatSettings:
    """Tune a model on chats with <eos> and with Rainbow Padding, compare the two, repair them and diagnose them.

    Without --model_type, it first makes a diffusion model of SmolLM2, or of the causal model at --model_path.
    """

    model: ModelSettings = field(default_factory=ModelSettings)
    data: tuple[str, ...] = (DOLLY,)
    """Take the prompts and the answers of these chats, read as in `sft`."""
    max_tokens: int = 32
    """Prompts have at most this many tokens, and answers fewer."""
    rows_per_doubling: int = 200
    """Take at most this many answers of 2 to 3 tokens, of 4 to 7, and so on, so that their lengths have a long tail."""
    perplexity_model: str = SMALL_CHAT_MODEL
    """This causal model rates the answers' fluency."""
    sft_flags: tuple[str, ...] = ()
    """Give NAME=VALUE to replace a part of every recipe, such as batch_size=2."""
    output_dir: Path = Path("results/study-chat")
    """This folder receives the rows, the runs and the reports. The same command resumes there."""

    def __post_init__(self) -> None:
        require_at_least(2, max_tokens=self.max_tokens, rows_per_doubling=self.rows_per_doubling)
        require(self.model.model_type or not self.model.lora_path, "--lora_path needs --model_type here.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Write a run for people who do not have this package: merged into its base, or as the adapter alone."""

    lora_path: str
    """Export this run, checkpoint or PEFT LoRA adapter, a folder or hub id."""
    output_dir: Path
    """Write the model into this new or empty folder."""
    layout: Literal["published", "transformers", "adapter"] = "published"
    """published: merged, in the base's own layout. transformers: merged, as a stock Llama or Qwen that needs no
    remote code. adapter: the PEFT adapter alone."""
    model_type: ModelType | None = None
    """Merge into this base. Default: the one that --lora_path names."""
    model_path: str | None = None
    """Merge into this base, a folder or hub id."""
    tokenizer_path: str | None = None
    """Export this tokenizer with it. Default: the adapter's own if it has one, else the base's."""
    chat_template: str | None = None
    """Export this template with it: a Jinja file, a model's folder, or the text. Default: the tokenizer's."""
    stop_tokens: tuple[str, ...] = ()
    """These tokens or ids end its answers, besides those that its files name."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Write the weights in this precision. auto: that of the base's files. bfloat16 loses small updates."""
    max_drift: float = 0.05
    """Refuse if the rounding error is more than this share of the adapter's update."""
    allow_other_base: bool = False
    """Merge into other base weights than the adapter was trained on. The export records it."""
    load_in_4bit: bool | None = None
    """Merge into the base as 4 bits hold it. Default: as the adapter was trained."""
    push_to_hub: str | None = None
    """Also upload it to this repository (owner/name). A new repository is private."""
    padding: PaddingSettings = field(default_factory=PaddingSettings)

    def __post_init__(self) -> None:
        require(self.lora_path, "Give the adapter to merge as --lora_path.")

    def unused(self) -> dict[str, str]:
        return (
            dict.fromkeys(("dtype", "max_drift"), "with --layout adapter") if self.layout == "adapter" else {}
        )


@dataclass(frozen=True, kw_only=True)
class ConvertSettings:
    """Turn a causal Llama, Qwen2 or Qwen3 into a model that `sft` tunes as a diffusion model."""

    model_path: str
    """Convert this causal model, a folder or hub id."""
    output_dir: Path
    """Write the model into this new or empty folder."""


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """Pre-train an embedded miniature LLaDA on generated text, with no padding."""

    task: Literal["running_sum", "maze"] = "running_sum"
    """running_sum makes tiny_base, and maze makes tiny_maze."""
    output_dir: Path = Path("model/tiny_base/pretrained")
    """This folder receives the run and, at its top, the model in LLaDA's published layout."""
    max_steps: int = 5000
    """Train for this many optimiser steps."""
    seed: int = 0
    """The seed fixes the first weights, the text and the noise."""
