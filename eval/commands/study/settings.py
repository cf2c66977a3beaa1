"""Flags of `study`. Importing this file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tyro import MISSING
from tyro.conf import Suppress

from rainbow_padding.budget import PlanSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.eval.settings import EMBEDDED_BATCH_SIZE, DecodingSettings, QuestionSettings
from rainbow_padding.flags import named_values, override
from rainbow_padding.method.train.settings import model_type_of
from rainbow_padding.models.settings import EMBEDDED_TASKS, ModelSettings


@dataclass(frozen=True, kw_only=True)
class SharedDecodingSettings(DecodingSettings):
    """These flags say how to decode, unless one of the grid's decodings says otherwise."""

    seed: Suppress[int] = 0


@dataclass(frozen=True, kw_only=True)
class StudySettings(PlanSettings):
    """Train a grid's arms with each seed, decode each in the grid's ways, and write one report with intervals.

    Run it again to resume. Start it several times at once, and the copies share the work.
    """

    grid: str
    """padding, ablations, rl, objectives, chat, or your own FILE.toml."""
    seeds: tuple[int, ...] = ()
    """The training seeds. Default: the grid's."""
    arms: tuple[str, ...] = ()
    """Only these of the grid's arms."""
    decodings: tuple[str, ...] = ()
    """Only these of the grid's decodings."""
    gen_lengths: tuple[int, ...] = ()
    """Canvas lengths. Default: as in `sweep`; with an arm of `rl`, the task's own."""
    data: tuple[str, ...] = ()
    """What the arms of `sft` train on. Default: as in `sft`."""
    sft_flags: tuple[str, ...] = ()
    """NAME=VALUE for each arm of `sft` that does not set it, such as batch_size=2."""
    rl_flags: tuple[str, ...] = ()
    """The same for the arms of `rl`."""
    allow_code: tuple[str, ...] = ()
    """The Python files that the grid may run, such as a scheme of your own."""
    output_dir: Path | None = None
    """Studies of one model share its runs/, answers/ and cells/, and each has a folder for its report.
    Default: results/study/MODEL."""
    train_only: bool = False
    """Stop after training."""
    model: ModelSettings = field(default_factory=ModelSettings)
    questions: QuestionSettings = field(default_factory=QuestionSettings)
    decoding: SharedDecodingSettings = field(default_factory=SharedDecodingSettings)

    def __post_init__(self) -> None:
        require_at_least(1, gen_lengths=min(self.gen_lengths, default=1))
        require(len(set(self.seeds)) == len(self.seeds), "--seeds names the same seed twice.")

    def flags_for(self, command: str) -> dict[str, str]:
        """Return --sft_flags or --rl_flags."""
        return named_values(getattr(self, f"{command}_flags"), f"--{command}_flags")

    @classmethod
    def defaults(cls, given: Mapping[str, str]) -> "StudySettings":
        is_embedded = model_type_of(given) in EMBEDDED_TASKS
        return override(cls(grid=MISSING), {"batch_size": EMBEDDED_BATCH_SIZE} if is_embedded else {})
