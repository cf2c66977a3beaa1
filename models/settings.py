"""These flags choose a model and its adapter. Importing this file does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rainbow_padding.errors import require, require_at_least

ModelType = Literal["tiny_base", "tiny_maze", "llada_base", "llada_instruct", "dream_base", "dream_instruct"]

EMBEDDED: ModelType = "tiny_base"
"""This is the default model."""
EMBEDDED_TASKS: dict[str | None, str] = {EMBEDDED: "running_sum", "tiny_maze": "maze"}
"""This maps each miniature that ships in this folder to the task that it was made for."""
MODEL_SOURCES: dict[str, str] = {
    **{str(name): str(Path(__file__).resolve().parent / str(name)) for name in EMBEDDED_TASKS},
    "llada_base": "GSAI-ML/LLaDA-8B-Base",
    "llada_instruct": "GSAI-ML/LLaDA-8B-Instruct",
    "dream_base": "Dream-org/Dream-v0-Base-7B",
    "dream_instruct": "Dream-org/Dream-v0-Instruct-7B",
}
RELATIVES: dict[str, ModelType] = {
    "GSAI-ML/LLaDA-1.5": "llada_instruct",
    "Dream-org/Dream-Coder-v0-Base-7B": "dream_base",
    "Dream-org/Dream-Coder-v0-Instruct-7B": "dream_instruct",
    "apple/DiffuCoder-7B-Base": "dream_base",
    "apple/DiffuCoder-7B-Instruct": "dream_instruct",
    "apple/DiffuCoder-7B-cpGRPO": "dream_instruct",
}
"""The models at these hub ids take the defaults of a model type."""
PUBLISHED_ADAPTER = "quasar529/rainbow-padding-llada"
"""The authors of Rainbow Padding published this adapter for llada_base."""
D2_STAGE_1 = "GuanghanWang/d2_anyorder_causal_llada_intellectsft"
D2_STAGE_2 = f"{D2_STAGE_1}_gsm8k"
D2_ANY_ORDER_CHECKPOINTS = (D2_STAGE_1, D2_STAGE_2)
"""These any-order models have no run.json that says so."""
D2_BLOCK_LENGTH = 32
D2_TOKENIZER = MODEL_SOURCES["llada_instruct"]
"""d2 loads this tokenizer for a checkpoint that has none."""


def model_type_at(source: str | None) -> str | None:
    """Return the known model that has this name or hub id."""
    return next((name for name, location in MODEL_SOURCES.items() if source in (name, location)), None)


def is_copy_of(hub_id: str, folder: Path) -> bool:
    """Say whether `folder` lies in the hub's cache under that id, or has the name of the repository."""
    owner, name = hub_id.split("/")
    return folder.name == name or f"models--{owner}--{name}" in folder.parts


def relative_at(model_path: str | None) -> str | None:
    """Return the model type whose defaults suit the model at this hub id or folder."""
    return next(
        (kind for hub_id, kind in RELATIVES.items() if is_copy_of(hub_id, Path(model_path or ""))), None
    )


def is_d2_checkpoint(model_path: str | None) -> bool:
    return any(is_copy_of(hub_id, Path(model_path or "")) for hub_id in D2_ANY_ORDER_CHECKPOINTS)


def is_template_text(value: str) -> bool:
    """Say whether --chat_template is Jinja itself or the word `plain`, rather than a path."""
    return value == "plain" or "{{" in value or "{%" in value


def absolute(source: str) -> str:
    """Resolve a local path, so that a run that records it resumes from any folder. A hub id stays as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Which model to load, and where to run it."""

    model_type: ModelType | None = None
    """A known model. Default: the base of --lora_path, or else tiny_base, the embedded miniature."""
    model_path: str | None = None
    """A folder or hub id with a diffusion model or a masked LM. With --model_type: a copy of that model."""
    lora_path: str | None = None
    """A run, a checkpoint or any PEFT LoRA adapter, as a folder or hub id."""
    allow_other_base: bool = False
    """Put the adapter on other base weights than it was trained on. Results and runs record it."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the base weights. auto: bfloat16 from a billion parameters up, bar a float32 export."""
    load_in_4bit: bool | None = None
    """Keep the blocks' base weights in 4 bits (NF4), with bitsandbytes. Default: as the adapter was trained."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or mps (Apple's GPU, untested). auto: this process's CUDA GPU if there is one."""
    compile: bool = False
    """Run the blocks through torch.compile; not those of a masked LM. The first passes are slow."""
    tokenizer_path: str | None = None
    """A folder or hub id with the tokenizer. Default: the adapter's own if it has one, else the base's."""
    chat_template: str | None = None
    """A Jinja file, a model's folder, the template's text, or `plain` for `User: ...`. Default: the tokenizer's."""
    stop_tokens: tuple[str, ...] = ()
    """Tokens or ids that end an answer, besides those that the model's files name."""

    def tokenizer_flags(self) -> dict[str, Any]:
        """Return the flags that override the model's files, as a run records them."""
        template = self.chat_template
        return {
            "tokenizer_path": self.tokenizer_path and absolute(self.tokenizer_path),
            "chat_template": template and (template if is_template_text(template) else absolute(template)),
            "stop_tokens": self.stop_tokens,
        }


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """Which weights to train."""

    lora_rank: int = 32
    """Rank of each LoRA update."""
    lora_alpha: float = 64
    """The update is scaled by alpha / rank."""
    lora_dropout: float = 0.05
    """Dropout on the input of each LoRA update."""
    lora_targets: tuple[str, ...] = ()
    """Published module names. Default: q, k, v and the MLP projections (on LLaDA the head too)."""
    train_pad_rows: Literal["auto", "on", "off"] = "auto"
    """Train the embedding rows of <eos> and the pads. auto: when the model cannot tell them apart."""
    full_finetune: bool = False
    """Train at full rank, in float32, instead of LoRA: every weight, or those of --lora_targets."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_targets", tuple(" ".join(self.lora_targets).replace(",", " ").split()))
        require_at_least(1, lora_rank=self.lora_rank)
        require(0 < self.lora_alpha < float("inf"), f"--lora_alpha must be above 0, not {self.lora_alpha}.")
        require(0 <= self.lora_dropout < 1, f"--lora_dropout must be in [0, 1), not {self.lora_dropout}.")

    def unused(self) -> dict[str, str]:
        lora_flags = ("lora_rank", "lora_alpha", "lora_dropout", "train_pad_rows")
        return dict.fromkeys(lora_flags, "with --full_finetune") if self.full_finetune else {}
