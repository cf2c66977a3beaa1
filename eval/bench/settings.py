"""These are the flags of `bench`. Importing this file does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from rainbow_padding.errors import require, require_at_least

PartName = Literal[
    "decode", "cache", "memory", "canvas", "any_order", "stepmerge", "stepmerge_trained", "long_prompt",
    "cost_model", "sft_8b", "decode_8b", "stepmerge_8b",
]  # fmt: skip
FULL_SIZE_PARTS = ("sft_8b", "decode_8b", "stepmerge_8b")


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Time our code beside plain implementations of the published algorithms. Nothing is downloaded."""

    output: Path = Path("results/bench.json")
    """Write the ratios and the raw timings here. A plot is written beside it."""
    parts: tuple[PartName, ...] = tuple(part for part in get_args(PartName) if part not in FULL_SIZE_PARTS)
    """Measure these parts. Those at 8B size need an 80 GB GPU."""
    repeats: int = 3
    """Time each contender this many times, in turns. The median counts."""
    device: str = "auto"
    """Run on cpu, cuda or cuda:N."""
    lora_path: str | None = None
    """The parts decode and stepmerge_trained use this Rainbow run of the embedded model. Default: train one first."""
    gen_length: int = 128
    """The part decode uses a canvas of this length."""
    limit: int = 500
    """The part decode uses this many test prompts. Each of the --repeats takes another share of them."""
    data: tuple[str, ...] = ()
    """The part canvas trains on these chats. Default: the embedded task."""
    tokenizer_path: str | None = None
    """The part canvas reads --data with this model's tokenizer. Default: the embedded model."""

    def __post_init__(self) -> None:
        require_at_least(1, repeats=self.repeats, gen_length=self.gen_length, limit=self.limit)
        require(self.limit >= self.repeats, "--limit must be at least --repeats.")
        require(not self.output.is_dir(), f"--output {self.output} is a folder. Name a file.")
        require(self.data or not self.tokenizer_path, "--tokenizer_path needs --data.")
