"""What a model's small files say about it. Commands check their input against this before loading weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects, httpx  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.architecture import Architecture, read_size
from rainbow_padding.models.families import FAMILIES, MASKED_LM, Family
from rainbow_padding.models.known import family_of
from rainbow_padding.models.record import OWN_TOKENS, any_order_block_length, base_of, read_run, run_folder
from rainbow_padding.models.settings import (
    D2_TOKENIZER,
    EMBEDDED,
    EMBEDDED_TASKS,
    MODEL_SOURCES,
    PUBLISHED_ADAPTER,
    ModelSettings,
    absolute,
    is_copy_of,
    is_d2_checkpoint,
    model_type_at,
)
from rainbow_padding.models.special_tokens import (
    SpecialTokens,
    basic_tokens,
    check_tokenizer_fits,
    read_special_tokens,
    stop_ids,
)
from rainbow_padding.models.tokenizer import TokenizerSource, choose_tokenizer, has_tokenizer_files

TINY_USABLE_CONTEXT = 160
"""The widest row that the embedded models were pre-trained on."""
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
HUB_ERRORS = (OSError, ValueError, httpx.HTTPError)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
    tokenizer_source: TokenizerSource = field(default_factory=TokenizerSource, repr=False)

    @property
    def family(self) -> Family:
        return self.architecture.family if self.architecture else MASKED_LM

    @property
    def is_embedded(self) -> bool:
        return self.model_type in EMBEDDED_TASKS

    @property
    def own_task(self) -> str | None:
        """An embedded model's."""
        return EMBEDDED_TASKS.get(self.model_type)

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
        return bool(self.adapter and is_copy_of(PUBLISHED_ADAPTER, self.adapter.resolve()))

    def announce(self) -> None:
        """Print a command's first line: which model it is about to use."""
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        if self.is_embedded:
            # An adapter fits no other base.
            hint = "" if self.adapter else " For the real one, pass --model_type=llada_base."
            say(f"Model: {self.name}, the embedded miniature LLaDA{adapter}.{hint}")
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


def read_spec(settings: ModelSettings, *, resumed: Path | None = None) -> ModelSpec:
    """Resolve the model flags and read the configuration and tokenizer. No base weights are fetched.

    A `resumed` run or checkpoint supplies the tokenizer, template and stop tokens, in place of their flags.
    """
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
    config = read_config(folder)
    family = family_of(config, model_path or str(folder))
    if family.is_masked_lm:
        architecture, (rows, context) = None, _masked_lm_sizes(config, folder / "config.json")
    else:
        architecture = Architecture.from_config(config, folder / "config.json")
        rows, context = architecture.rows, architecture.context
    run = run or read_run(folder)
    if (folder / "adapter_config.json").exists() and not (adapter or resumed):
        warn(
            f"{folder} also holds an adapter, which is not applied. To apply it, give it as --lora_path too."
        )

    if resumed:
        record = read_run(run_folder(resumed), resuming=True)
        own_tokens = OWN_TOKENS in record.get("rules", [])
        over, template, stop_tokens = [resumed] if own_tokens else [], None, tuple[str, ...]()
    else:
        record, own_tokens = run, True
        over = _tokenizer_folders(settings.tokenizer_path, model_path, folder, adapter)
        template, stop_tokens = settings.chat_template, settings.stop_tokens
    tokenizer, source = choose_tokenizer(folder, over, template, family)
    if own_tokens:
        tokens = read_special_tokens([folder, *over], tokenizer, family, rows, record)
        tokens = tokens.stopping_at(stop_ids(stop_tokens, tokenizer, tokens.mask, rows))
    else:
        tokens = basic_tokens(folder, tokenizer, family, rows)
    if source.has_vocabulary:
        check_tokenizer_fits(tokenizer, tokens, rows, str(over[-1]))
    if family.is_masked_lm:
        context = min(context, tokenizer.model_max_length)
    elif not tokenizer.chat_template:
        warn(
            f"{folder} has no chat template, so chats are written as `User: ...` and `Assistant:`. "
            "If the model was tuned on another, give that with --chat_template."
        )

    spec = ModelSpec(
        model_type, model_path, folder, architecture, tokenizer, tokens, rows, context, adapter, run, source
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
        return _download(source, list(patterns))
    except HUB_ERRORS as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UserError(
            f"{flag} {source} is not a folder here, and the Hugging Face hub did not supply it "
            f"({reason})\nCheck the name, the network and `hf auth login`, "
            f"or download it elsewhere and give its folder as {flag}."
        ) from None


def _download(hub_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, HfHubHTTPError):
            raise
    # Some mirrors of the hub serve a model's files, but not the tree that a snapshot is made from.
    names = [file.rfilename for file in model_info(hub_id).siblings or []]
    wanted = filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=["*/*"])
    paths = [hf_hub_download(hub_id, name) for name in wanted]
    require(paths, f"{hub_id} has none of the files {', '.join(patterns)}.")
    return Path(paths[0]).parent


def fetch_weights(spec: ModelSpec) -> list[Path]:
    """The base's safetensors files, downloaded if need be."""
    folder = fetch(spec.source, ["*.json", "*.safetensors"], "--model_path")
    index, names = folder / INDEX_FILE, [SINGLE_FILE]
    if index.exists():
        places = read_json(index).get("weight_map")
        if not (
            places and isinstance(places, dict) and all(isinstance(name, str) for name in places.values())
        ):
            raise UserError(f"{index} is damaged: it has no weight_map of file names. Download it again.")
        names = sorted(set(places.values()))
        require(
            SINGLE_FILE in names or not (folder / SINGLE_FILE).exists(),
            f"{folder} has both {SINGLE_FILE} and the shards of {INDEX_FILE}. Move away the older of the two.",
        )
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


def read_config(folder: Path) -> dict[str, Any]:
    is_adapter = (folder / "adapter_config.json").exists()
    fix = "It is an adapter: give it as --lora_path." if is_adapter else "Give a model folder."
    require((folder / "config.json").exists(), f"{folder} has no config.json. {fix}")
    return read_json(folder / "config.json")


def _masked_lm_sizes(config: Mapping[str, Any], path: Path) -> tuple[int, int]:
    """Its rows and its context."""
    sizes = {"vocab_size": None, "max_position_embeddings": 512}
    rows, context = (read_size(key, config.get(key, usual), int, path) for key, usual in sizes.items())
    return rows, context


def _tokenizer_folders(
    given: str | None, model_path: str | None, base: Path, adapter: Path | None
) -> list[Path]:
    """Those that override the base's tokenizer, of which the last wins. `given` is --tokenizer_path."""
    folders = [adapter] if adapter else []
    if given:
        folders.append(fetch(MODEL_SOURCES.get(given, given), SMALL_FILES, "--tokenizer_path"))
        require(has_tokenizer_files(folders[-1]), f"--tokenizer_path {given} has no tokenizer files.")
    elif is_d2_checkpoint(model_path) and not any(map(has_tokenizer_files, [base, *folders])):
        folders.insert(0, fetch(D2_TOKENIZER, SMALL_FILES, "--tokenizer_path"))
    return folders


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
