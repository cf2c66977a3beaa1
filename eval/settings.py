"""Flags of `sweep`, `diagnose` and `demo`. Importing this file does not import torch."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from tyro.conf import Suppress

from rainbow_padding.budget import PlanSettings
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.data.tasks.settings import is_trainable
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.eval.task_names import PAPER_BENCHMARKS, HarnessTaskSettings
from rainbow_padding.method.sampler.settings import Cache, SamplerSettings
from rainbow_padding.models.settings import EMBEDDED_TASKS, ModelSettings

D2_TASKS = ("gsm8k", "math500", "countdown", "sudoku")
EMBEDDED_TASK = "running_sum"
EMBEDDED_CANVASES = (24, 48, 96)
EMBEDDED_PROMPTS = 200
EMBEDDED_BATCH_SIZE = 50
PAPER_CANVASES = (128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class ModelsSettings:
    """These flags name the models to measure."""

    runs: tuple[str, ...] = ()
    """Runs, adapters, model folders or model types, side by side. Default: the model of the flags below."""
    labels: tuple[str, ...] = ()
    """A name for each of them in tables and plots. Default: its folder's name."""
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)

    def __post_init__(self) -> None:
        require(not (self.runs and self.model.lora_path), "Give --runs or --lora_path, not both.")
        require(all(self.runs), "--runs has an empty entry.")
        require(len(set(self.runs)) == len(self.runs), "--runs names the same run twice.")
        count = len(self.runs) or 1
        require(
            not self.labels or len(self.labels) == len(set(self.labels)) == count,
            f"--labels needs one name for each run ({count}), and no name twice.",
        )


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(SamplerSettings):
    """These flags say how to decode on each canvas."""

    gen_length: Suppress[int] = SamplerSettings.gen_length
    steps: Suppress[int | None] = None
    full_trace: Suppress[bool] = False
    tokens_per_step: float = 1
    """Slots revealed in a step, so that the steps grow with the canvas."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, tokens_per_step=self.tokens_per_step)

    def on_canvas(self, gen_length: int) -> SamplerSettings:
        """Return the sampler's settings for a canvas of this length."""
        flags = asdict(replace(self, gen_length=gen_length))
        flags["steps"] = math.ceil(gen_length / flags.pop("tokens_per_step"))
        return SamplerSettings(**flags)


@dataclass(frozen=True, kw_only=True)
class TracingSettings(DecodingSettings):
    """These flags say how to decode on each canvas. They lack the shortcuts of --fast, which can hide overflow."""

    full_trace: Suppress[bool] = True
    threshold: Suppress[float | None] = None
    entropy_bound: Suppress[float | None] = None
    defer_pads: Suppress[bool] = False
    cache: Suppress[Cache | None] = None
    live_length: Suppress[int | None] = None
    void_limits: Suppress[tuple[float, float] | None] = None
    fill_tail: Suppress[bool | None] = None
    start_length: Suppress[int | None] = None
    fast: Suppress[bool] = False


@dataclass(frozen=True, kw_only=True)
class QuestionSettings(HarnessTaskSettings):
    """These flags say what to ask."""

    task: str | None = None
    """gsm8k, math500, humaneval, countdown, sudoku, running_sum, maze, your own FILE.py[:Class], or a generative
    task of lm-eval's. Default on an embedded model: its own."""
    input: Path | None = None
    """Instead of a task: a file of prompts, as `generate` reads. Answers are not graded, but where the rows have
    answers of their own, the overlap in wording is reported."""
    split: Literal["test", "validation"] = "test"
    """Try out settings on validation prompts, and keep the test prompts for the result."""
    limit: int | None = None
    """Use the first items only. Default: all, and 200 of running_sum."""
    data_dir: Path | None = None
    """A folder with the task's files, to use instead of the hub."""
    num_fewshot: int | None = None
    """Worked examples before each question of a benchmark. Default: the benchmark's own."""
    fewshot_as_multiturn: bool = False
    """Give each example its own turns of the chat. The paper's harness puts all in the question's turn."""
    perplexity_model: str | None = None
    """A causal model, as a folder or hub id. The answers' perplexity under it is reported, and their repetition."""

    def __post_init__(self) -> None:
        require(not (self.task and self.input), "Give --task or --input, not both.")
        require_at_least(1, limit=self.limit)
        require_at_least(0, num_fewshot=self.num_fewshot)
        self.check_names([] if self.task is None else [self.task])
        require(
            self.data_dir is None or self.task not in (None, *EMBEDDED_TASKS.values()),
            "--data_dir needs a --task that reads files.",
        )
        require(
            self.num_fewshot is None or self.is_from_lm_eval,
            "--num_fewshot needs --task gsm8k, math500, humaneval or another of lm-eval's.",
        )

    def unused(self) -> dict[str, str]:
        has_examples = self.is_from_lm_eval and self.num_fewshot != 0
        return {} if has_examples else {"fewshot_as_multiturn": "without a benchmark's examples"}

    @property
    def asks_lm_eval_version(self) -> bool:
        return self.task in PAPER_BENCHMARKS

    @property
    def is_from_lm_eval(self) -> bool:
        return self.asks_lm_eval_version or not is_trainable(self.task or EMBEDDED_TASK)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(PlanSettings):
    """Score runs over canvas lengths, block counts and decoding orders, and compare them item by item."""

    gen_lengths: tuple[int, ...] = ()
    """Canvas lengths. Default: 24 48 96 on tiny_base, else those of 128 256 512 1024 that fit."""
    blocks: tuple[int, ...] = ()
    """Numbers of blocks to split each canvas into. Default: as --block_length says."""
    algs: tuple[str, ...] = ()
    """Decoding orders. Default: as --alg says."""
    output_dir: Path = Path("results/sweep")
    """Receives sweep.json and report.html, with its tables and figure. Answers that it already holds are reused."""
    models: ModelsSettings = field(default_factory=ModelsSettings)
    questions: QuestionSettings = field(default_factory=QuestionSettings)
    decoding: DecodingSettings = field(default_factory=DecodingSettings)

    def __post_init__(self) -> None:
        require_at_least(1, gen_lengths=min(self.gen_lengths, default=1), blocks=min(self.blocks, default=1))
        require(
            not (self.blocks and self.decoding.block_length), "Give --blocks or --block_length, not both."
        )
        require(not (self.algs and self.decoding.alg), "Give --algs or --alg, not both.")


@dataclass(frozen=True, kw_only=True)
class DiagnoseSettings:
    """Find out whether a model suffers from <eos> overflow, and see why."""

    input: Path | None = None
    """A file of prompts that need long answers, as `generate` reads. Default: built-in ones."""
    limit: int | None = None
    """Use the first prompts only. Default: all; the built-in ones are 8, and 48 on tiny_base."""
    gen_lengths: tuple[int, ...] = ()
    """At least two canvases. Default: 24 48 96 on tiny_base, else those of 128 256 512 1024 that fit."""
    output_dir: Path = Path("results/diagnose")
    """Receives diagnose.json and report.html, with its tables and figures."""
    models: ModelsSettings = field(default_factory=ModelsSettings)
    decoding: TracingSettings = field(default_factory=TracingSettings)

    def __post_init__(self) -> None:
        require_at_least(2, gen_lengths=min(self.gen_lengths, default=2))
        require_at_least(1, limit=self.limit)
        require(
            len(set(self.gen_lengths)) != 1,
            "--gen_lengths needs two or more lengths: overflow is a change from one canvas to another.",
        )


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Tune the embedded model with <eos> padding and with 7 pads, and score both against canvas length."""

    output_dir: Path = Path("results/demo")
    """Receives both runs, results.json, and a sweep's report. Runs that it holds are resumed."""
    seed: int | None = None
    """The training seed of both runs. Default: that of `sft`."""
    max_steps: int | None = None
    """Training steps of each run. Default: those of `sft`."""
    gen_lengths: tuple[int, ...] = EMBEDDED_CANVASES
    """Canvas lengths."""
    limit: int = EMBEDDED_PROMPTS
    """Test prompts on each canvas."""
