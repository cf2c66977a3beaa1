"""These are the flags and recipes of `sft`. Importing this file does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rainbow_padding.data.padding import Canvas, PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.extensions import check_name
from rainbow_padding.flags import flatten, named_values, override, typed
from rainbow_padding.method.train.settings import TrainingSettings, model_type_of, run_or_recipe
from rainbow_padding.models.settings import EMBEDDED, AdapterSettings, ModelSettings, relative_at

# The dataclasses' defaults are the paper's recipe. These are the departures from it, by model type.
SFT_RECIPES: dict[str, dict[str, Any]] = {
    "llada_instruct": {"epochs": 1},
    "dream_instruct": {"epochs": 1},
    EMBEDDED: {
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
SFT_RECIPES["tiny_maze"] = SFT_RECIPES[EMBEDDED] | {"batch_size": 48, "sample_length": 32}
# The embedded chats are short. Their canvases must include long ones, and ones too short for the answer.
EMBEDDED_DATA_RECIPE = {"canvas": "random", "max_length": 160, "fully_masked": 0.2}
_SET_BY_THE_CALLER = {
    "model_type",
    "model_path",
    "lora_path",
    "data",
    "seed",
    "output_dir",
    "resume_dir",
    "dry_run",
    "plan_for",
}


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
    """paper: the longest row of a group of six (on Dream, four), plus <eos> and one cycle. void: plus <eos> alone,
    as VoidPadding trains. fixed: --max_length. grouped: as paper, but most groups hold rows of like length, which
    wastes fewer tokens. random: any size up to --max_length."""
    loss_weights: str | None = None
    """A masked token weighs 1/p over its row's answer_length, or over its group's mask_count; or as your FILE.py:NAME
    says. Default: the model family's rule."""
    noise: str | None = None
    """Your FILE.py:NAME, to change which slots are masked, fed and scored."""
    fully_masked: float = 0.0
    """Share of rows whose whole answer is masked. Decoding starts there, but uniform noise almost never does."""
    always_mask_eos: bool | None = None
    """Mask the <eos> that ends an answer in every row, and weigh it 1. Default: on for --scheme void."""
    eval_data: tuple[str, ...] = ()
    """Validate on all rows of these sources, read as --data is. A training row that is among them is left out."""
    eval_split: str | None = None
    """Read this split of --eval_data. Default: --split."""
    validation_rows: int = 256
    """Without --eval_data, this many rows are held out for validation, but never more than 5% of the data."""
    sample_length: int = 128
    """Each validation also answers four prompts on a canvas of this size, and logs their length; 0 is off."""

    def __post_init__(self) -> None:
        require_at_least(0, validation_rows=self.validation_rows, sample_length=self.sample_length)
        require(all(self.eval_data), "--eval_data is empty. Name a source, or leave the flag out.")
        check_name(("answer_length", "mask_count"), self.loss_weights or "answer_length", "--loss_weights")
        require(0 <= self.fully_masked < 1, f"--fully_masked must be in [0, 1), not {self.fully_masked}.")

    def unused(self) -> dict[str, str]:
        if self.eval_data:
            return {"validation_rows": "with --eval_data"}
        return {"eval_split": "without --eval_data"}

    @property
    def eval_corpus(self) -> DataSettings:
        return replace(self.corpus, data=self.eval_data, split=self.eval_split or self.corpus.split)

    @classmethod
    def recipe(cls, model_type: str | None, *, has_data: bool = False) -> "SFTSettings":
        is_embedded_data = model_type == EMBEDDED and not has_data
        flags = SFT_RECIPES.get(str(model_type), {}) | (EMBEDDED_DATA_RECIPE if is_embedded_data else {})
        return override(cls(), flags)

    @classmethod
    def defaults(cls, given: Mapping[str, str]) -> "SFTSettings":
        model_type = model_type_of(given) or relative_at(given.get("model_path"))
        return run_or_recipe("sft", given, cls.recipe(model_type, has_data="data" in given))


def read_sft_flags(
    pairs: Sequence[str], data: tuple[str, ...], command: str
) -> tuple[dict[str, Any], DataSettings]:
    """Split the --sft_flags of a `command` that reads `data` itself into training flags and data settings."""
    flags = typed(SFTSettings, named_values(pairs, "--sft_flags"))
    reserved = ", ".join(sorted(flags.keys() & _SET_BY_THE_CALLER))
    require(
        not reserved,
        f"--sft_flags cannot set {reserved}, which follows from the flags of `{command}` itself.",
    )
    reading = replace(override(SFTSettings(), flags).corpus, data=data)
    data_flags = flatten(reading).keys() - {"max_length"} if data else set()
    return {name: value for name, value in flags.items() if name not in data_flags}, reading
