"""What a model's small files say about it. Commands check their input against this before loading weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.families import FAMILIES, MASKED_LM, Architecture, Family
from rainbow_padding.models.record import any_order_block_length, base_of, read_run
from rainbow_padding.models.settings import (
    EMBEDDED,
    MODEL_SOURCES,
    PUBLISHED_ADAPTER,
    ModelSettings,
    absolute,
    model_type_at,
)

TINY_USABLE_CONTEXT = 160
"""The widest row that the embedded model was pre-trained on."""
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
INDEX_FILE = "model.safetensors.index.json"
HUB_ERRORS = (OSError, ValueError, httpx.HTTPError)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_UNUSED_TOKEN = re.compile(r"<\|reserved_token_\d+\|>|\[unused\d+\]")


@dataclass(frozen=True)
class SpecialTokens:
    mask: int
    eos: int
    end_of_turn: int | None
    free: tuple[int, ...]
    """Ids that no text uses, and that can serve as pads without a vocabulary resize."""

    @property
    def stops(self) -> tuple[int, ...]:
        """Ids that end an answer."""
        return (self.eos,) if self.end_of_turn is None else (self.eos, self.end_of_turn)


@dataclass(frozen=True)
class ModelSpec:
    """A base model and, optionally, an adapter for it."""

    model_type: str | None
    model_path: str | None
    """An absolute folder or a hub id; None when `model_type` alone says where the model is."""
    folder: Path
    architecture: Architecture | None
    """None for a Hugging Face masked LM."""
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    tokens: SpecialTokens = field(repr=False)
    rows: int
    """Rows of the embedding, which can outnumber the tokenizer's tokens."""
    context: int
    adapter: Path | None = None
    run: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The run.json beside the adapter or the weights, if there is one."""

    @property
    def family(self) -> Family:
        return self.architecture.family if self.architecture else MASKED_LM

    @property
    def is_embedded(self) -> bool:
        return self.model_type == EMBEDDED

    @property
    def any_order_block_length(self) -> int | None:
        """None for a standard model."""
        return any_order_block_length(self.run, self.model_path)

    @property
    def source(self) -> str:
        return self.model_path or MODEL_SOURCES[str(self.model_type)]

    @property
    def name(self) -> str:
        return self.model_type or Path(self.source).name

    @property
    def has_published_adapter(self) -> bool:
        """It lies in the hub's cache under its id, or in a folder that has the very name of its repository."""
        parts = self.adapter.resolve().parts if self.adapter else ("",)
        owner, name = PUBLISHED_ADAPTER.split("/")
        return parts[-1] == name or f"models--{owner}--{name}" in parts

    def announce(self) -> None:
        """Print a command's first line: which model it is about to use."""
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        if self.is_embedded:
            # An adapter fits no other base.
            hint = "" if self.adapter else " For the real one, pass --model_type=llada_base."
            say(f"Model: tiny_base, the embedded miniature LLaDA{adapter}.{hint}")
        else:
            say(f"Model: {self.source} ({self.family.name}){adapter}.")

    def check_fits(self, length: int, what: str, fix: str) -> None:
        """Refuse a sequence longer than the context, and warn where the model is known to degrade."""
        require(
            length <= self.context,
            f"{what} is {length} tokens, over the context of {self.name} ({self.context}). {fix}",
        )
        usable = TINY_USABLE_CONTEXT if self.is_embedded else self.family.usable_context
        if usable and length > usable:
            warn(f"{what} is {length} tokens, but {self.name} is reliable only up to {usable}.")


def read_spec(settings: ModelSettings) -> ModelSpec:
    """Resolve the model flags and read the configuration and tokenizer. No base weights are fetched."""
    model_type: str | None = settings.model_type
    model_path, adapter, run = settings.model_path, None, {}
    if settings.lora_path:
        adapter = fetch(settings.lora_path, [*SMALL_FILES, "adapter_model.*"], "--lora_path")
        require(
            (adapter / "adapter_config.json").exists(),
            f"--lora_path {settings.lora_path} has no adapter_config.json. Give a run or an adapter folder; "
            "a whole model goes in --model_path.",
        )
        run = read_run(adapter)
        if not (model_type or model_path):
            model_type, model_path = base_of(adapter)
            require(
                model_type or model_path,
                f"{adapter} does not name its base model. Add --model_type or --model_path.",
            )
    if model_path:
        model_path = absolute(model_path)
    else:
        model_type = model_type or EMBEDDED
    model_type = model_type or model_type_at(model_path)

    folder = fetch(model_path or MODEL_SOURCES[str(model_type)], SMALL_FILES, "--model_path")
    config = _read_config(folder)
    family = FAMILIES.get(config["model_type"].lower(), MASKED_LM)
    tokenizer = read_tokenizer(folder, family)
    if not family.is_masked_lm:
        architecture = Architecture.from_config(config)
        rows, context = architecture.rows, architecture.context
    else:
        architecture, rows = None, config["vocab_size"]
        context = min(config.get("max_position_embeddings", 512), tokenizer.model_max_length)
    tokens = _special_tokens(config, tokenizer, family, rows)
    run = run or read_run(folder)
    spec = ModelSpec(
        model_type, model_path, folder, architecture, tokenizer, tokens, rows, context, adapter, run
    )
    _check_agreement(spec)
    return spec


def fetch(source: str, patterns: Sequence[str], flag: str) -> Path:
    """The folder that holds `source`'s files. Of a hub id, only those matching `patterns` are fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{flag} {source} is a file. Give the folder that holds it.")
    require(_HUB_ID.fullmatch(source), f"{flag} {source}: there is no such folder.")
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except HUB_ERRORS as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UserError(
            f"{flag} {source} is not a folder here, and the Hugging Face hub did not supply it "
            f"({reason})\nCheck the name, the network and `hf auth login`, "
            f"or download it elsewhere and give its folder as {flag}."
        ) from None


def fetch_weights(spec: ModelSpec) -> list[Path]:
    """The base's safetensors files, downloaded if need be."""
    folder = fetch(spec.source, ["*.json", "*.safetensors"], "--model_path")
    index = folder / INDEX_FILE
    names = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
    for name in names:
        require((folder / name).exists(), f"{folder} has no {name}. Download the model's safetensors files.")
    return [folder / name for name in names]


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from None


def read_tokenizer(folder: Path, family: Family) -> PreTrainedTokenizerBase:
    loader = getattr(transformers, family.tokenizer_class)
    try:
        tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer files in {folder} cannot be read: {error}") from None
    has_words = len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1
    require(has_words, f"{folder} has no tokenizer files. Copy them from the model's source.")
    return tokenizer


def _read_config(folder: Path) -> dict[str, Any]:
    is_adapter = (folder / "adapter_config.json").exists()
    fix = "It is an adapter: give it as --lora_path." if is_adapter else "Give a model folder."
    require((folder / "config.json").exists(), f"{folder} has no config.json. {fix}")
    config = read_json(folder / "config.json")
    kind = str(config.get("model_type"))
    require(
        kind.lower() in FAMILIES or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        f"{folder} holds a {kind} model. Supported are LLaDA, Dream and Hugging Face masked LMs.",
    )
    return config


def _special_tokens(
    config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, family: Family, rows: int
) -> SpecialTokens:
    vocabulary = tokenizer.get_vocab()
    end_of_turn = vocabulary.get(family.end_of_turn) if family.end_of_turn else None
    if family.is_masked_lm:
        mask, eos = tokenizer.mask_token_id, tokenizer.sep_token_id
    else:
        mask, eos = config.get("mask_token_id"), config.get("eos_token_id")
    if not (isinstance(mask, int) and isinstance(eos, int)):
        raise UserError("The model's files must name one mask token and one end-of-text token.")
    unused = sorted(index for token, index in vocabulary.items() if _UNUSED_TOKEN.fullmatch(token))
    # Spare rows come second choice: LLaDA Instruct puts its turn markers in the spare rows of Base.
    free = unused or range(max(vocabulary.values()) + 1, rows)
    return SpecialTokens(mask, eos, end_of_turn, tuple(i for i in free if i not in (mask, eos)))


def _check_agreement(spec: ModelSpec) -> None:
    """An adapter fits any base of the same shapes, so only its record can reveal a mix-up."""
    named = FAMILIES.get((spec.model_type or "").partition("_")[0], spec.family)
    require(
        named is spec.family,
        f"--model_type {spec.model_type} does not match {spec.source}, which holds a {spec.family.name} model.",
    )
    trained_on = spec.run.get("base", {}).get("model_type")
    require(
        not (spec.adapter and trained_on and spec.model_type) or trained_on == spec.model_type,
        f"The adapter {spec.adapter} was trained on {trained_on}, not {spec.model_type}. "
        "Leave out --model_type and --model_path: a run knows its own base.",
    )
