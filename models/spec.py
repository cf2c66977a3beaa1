"""Read what a model's small files say of it. Commands check their input against that before loading weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.architecture import Architecture, family_of
from rainbow_padding.models.families import FAMILIES, MASKED_LM, Family
from rainbow_padding.models.identity import is_other_base, weight_digests
from rainbow_padding.models.record import (
    ADAPTER_CONFIG,
    UNTUNED_FILE,
    any_order_block_length,
    base_of,
    newest_adapter,
    read_run,
    run_folder,
)
from rainbow_padding.models.schemas import MaskedLMConfig, validate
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
from rainbow_padding.models.sources import SMALL_FILES, fetch, read_config
from rainbow_padding.models.special_tokens import SpecialTokens, check_tokenizer_fits, read_special_tokens
from rainbow_padding.models.tokenizer import TokenizerSource, choose_tokenizer, tokenizer_files

TINY_USABLE_CONTEXT = 160
"""The embedded models were pre-trained on rows of up to this many tokens."""


@dataclass(frozen=True)
class ModelSpec:
    """A spec describes a base model and, optionally, an adapter for it."""

    model_type: str | None
    model_path: str | None
    """This is an absolute folder or a hub id, or None when `model_type` alone says where the model is."""
    folder: Path
    architecture: Architecture | None
    """A Hugging Face masked LM has none."""
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    tokens: SpecialTokens = field(repr=False)
    rows: int
    """The embedding has this many rows, which can be more than the tokenizer has tokens."""
    context: int
    adapter: Path | None = None
    run: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """This is the run.json beside the adapter or the weights, if there is one."""
    tokenizer_source: TokenizerSource = field(default_factory=TokenizerSource, repr=False)
    is_4bit: bool = False
    """The blocks' base weights are rounded to 4 bits, by --load_in_4bit or as the adapter was trained."""
    allows_other_base: bool = False

    @property
    def has_other_base(self) -> bool:
        """Say whether --allow_other_base put the adapter on other weights than its own, now or in an export."""
        was_allowed = bool(self.run.get("export", {}).get("other_base"))
        return was_allowed or (self.allows_other_base and self._is_other_base)

    @cached_property
    def _is_other_base(self) -> bool:
        return bool(self.adapter and is_other_base(self.adapter, self))

    @cached_property
    def weight_digests(self) -> list[str]:
        """Digest the base's weights. A hub model's may have to be fetched."""
        return weight_digests(self.source)

    @property
    def family(self) -> Family:
        return self.architecture.family if self.architecture else MASKED_LM

    @property
    def is_embedded(self) -> bool:
        return self.model_type in EMBEDDED_TASKS

    @property
    def embedded_task(self) -> str | None:
        """Return the task that an embedded model was made for."""
        return EMBEDDED_TASKS.get(self.model_type)

    @property
    def any_order_block_length(self) -> int | None:
        """Return the length of an any-order model's blocks, or None for a standard model."""
        return any_order_block_length(self.run, self.model_path)

    @property
    def source(self) -> str:
        return self.model_path or MODEL_SOURCES[str(self.model_type)]

    @property
    def name(self) -> str:
        return self.model_type or Path(self.source).name

    @property
    def shared_source(self) -> str:
        """Name the base in a file that is shared: by its hub id, and a local one by its last name alone."""
        if self.is_embedded:
            return self.name
        is_local = Path(self.source).is_dir()
        return MODEL_SOURCES.get(str(self.model_type), f"./{self.name}") if is_local else self.source

    @property
    def has_published_adapter(self) -> bool:
        return bool(self.adapter and is_copy_of(PUBLISHED_ADAPTER, self.adapter.resolve()))

    def with_padding(self, padding: Mapping[str, Any]) -> "ModelSpec":
        """Return this model as if its run had recorded `padding`."""
        return replace(self, run={**self.run, "padding": padding})

    def announce(self) -> None:
        """Print a command's first line: which model it is about to use."""
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        if self.is_embedded:
            # An adapter fits no other base.
            hint = "" if self.adapter else " For the real one, pass --model_type=llada_base."
            say(f"Model: {self.name}, the embedded miniature LLaDA{adapter}.{hint}")
        else:
            say(f"Model: {self.source} ({self.family.name}){adapter}.")

    def check_base(self) -> None:
        if self.allows_other_base or not (self.adapter and self._is_other_base):
            return
        require(
            base_of(self.adapter) != (self.model_type, self.model_path),
            f"The weights or the config.json of {self.source} have changed since {self.adapter} was trained on "
            "them. Restore them, or add --allow_other_base.",
        )
        raise UserError(
            f"The adapter {self.adapter} was trained on other base weights than those of {self.name}. Leave out "
            "--model_type and --model_path, since a run knows its own base; or --lora_path, if this is its export. "
            "To combine the two on purpose, add --allow_other_base.",
        )

    def require_template(self) -> None:
        """Refuse to guess how a model is prompted. Tuning teaches the plain template to one that has none."""
        require(
            self.tokenizer.chat_template or self.family.is_masked_lm or "base" in self.run,
            f"{self.name} has no chat template. Give the one that it was tuned on as --chat_template, "
            "or --chat_template plain for `User: ...` and `Assistant:`.",
        )

    def require_tuned(self) -> None:
        require(
            self.adapter or not (self.folder / UNTUNED_FILE).exists(),
            f"{self.source} was converted from a causal model, and writes nonsense until `sft` has tuned it. "
            f"Give that run as --lora_path. If these very weights were tuned elsewhere, delete its {UNTUNED_FILE}.",
        )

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
    model_path = settings.model_path
    adapter = None
    run = {}
    if settings.lora_path:
        adapter = fetch(settings.lora_path, [*SMALL_FILES, "adapter_model.*"], "--lora_path")
        run = read_run(adapter)
        adapter = newest_adapter(adapter)
        require(
            (adapter / ADAPTER_CONFIG).exists(),
            f"--lora_path {settings.lora_path} has no adapter_config.json. Give a run or an adapter folder; "
            "a whole model goes in --model_path.",
        )
        if not (model_type or model_path):
            model_type, model_path = base_of(adapter)
            require(
                model_type or model_path,
                f"{adapter} does not name its base model. Add --model_type or --model_path.",
            )
    model_path = model_path and absolute(model_path)
    model_type = model_type or (model_type_at(model_path) if model_path else EMBEDDED)

    folder = fetch(model_path or MODEL_SOURCES[str(model_type)], SMALL_FILES, "--model_path")
    config = read_config(folder)
    family = family_of(config, model_path or str(folder))
    if family.is_masked_lm:
        architecture = None
        sizes = validate(MaskedLMConfig, config, folder / "config.json")
        rows = sizes.vocab_size
        context = sizes.max_position_embeddings
    else:
        architecture = Architecture.from_config(config, folder / "config.json")
        rows = architecture.rows
        context = architecture.context
    trained_in_4bit = bool(run.get("settings", {}).get("load_in_4bit"))
    is_4bit = trained_in_4bit if settings.load_in_4bit is None else settings.load_in_4bit
    run = run or read_run(folder)
    require(
        adapter or resumed or not (folder / ADAPTER_CONFIG).exists(),
        f"{folder} also holds an adapter. To apply it, give the folder as --lora_path too. "
        "If the weights have it merged in, or you want them without it, move its adapter_* files away.",
    )

    if resumed:
        settings = replace(settings, chat_template=None, stop_tokens=())
        overriding = [resumed]
    else:
        overriding = _tokenizer_folders(settings.tokenizer_path, model_path, folder, adapter)
    tokenizer, source = choose_tokenizer(folder, overriding, settings.chat_template, family)
    record = read_run(run_folder(resumed), resuming=True) if resumed else run
    tokens = read_special_tokens([folder, *overriding], tokenizer, family, rows, record, settings.stop_tokens)
    if source.has_vocabulary:
        check_tokenizer_fits(tokenizer, tokens, rows, str(overriding[-1]))
    if family.is_masked_lm:
        context = min(context, tokenizer.model_max_length)

    spec = ModelSpec(
        model_type, model_path, folder, architecture, tokenizer, tokens, rows, context, adapter, run, source
    )
    spec = replace(spec, is_4bit=is_4bit, allows_other_base=settings.allow_other_base)
    named = FAMILIES.get((model_type or "").partition("_")[0], family)
    require(
        named.name == family.name,
        f"--model_type {model_type} does not match {spec.source}, which holds a {family.name} model.",
    )
    is_other_type = adapter and model_type and base_of(adapter)[0] not in (None, model_type)
    if is_other_type or any(folder.glob("*.safetensors")):
        spec.check_base()  # or else once the weights have been fetched
    return spec


def _tokenizer_folders(
    given: str | None, model_path: str | None, base: Path, adapter: Path | None
) -> list[Path]:
    """Return the folders that override the base's tokenizer, of which the last wins. `given` is --tokenizer_path."""
    folders = [adapter] if adapter else []
    if given:
        folders.append(fetch(MODEL_SOURCES.get(given, given), SMALL_FILES, "--tokenizer_path"))
        require(tokenizer_files(folders[-1]), f"--tokenizer_path {given} has no tokenizer files.")
    elif is_d2_checkpoint(model_path) and not any(map(tokenizer_files, [base, *folders])):
        folders.insert(0, fetch(D2_TOKENIZER, SMALL_FILES, "--tokenizer_path"))
    return folders
