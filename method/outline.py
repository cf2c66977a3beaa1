"""Describe a named 8B model by its published sizes, so that a budget needs none of its files."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Regex, normalizers

from rainbow_padding.budget import BUDGET, FACTS, assume
from rainbow_padding.errors import require
from rainbow_padding.flags import override
from rainbow_padding.method.train.settings import model_type_of
from rainbow_padding.models.families import FAMILIES
from rainbow_padding.models.record import base_of, newest_adapter, read_run
from rainbow_padding.models.settings import MODEL_SOURCES, PUBLISHED_ADAPTER, ModelSettings
from rainbow_padding.models.sources import fetch
from rainbow_padding.models.spec import ModelSpec, read_spec

SPARE_ROWS = 200
"""Both families have at least this many ids that can serve as pads."""


def spec_or_outline(settings: ModelSettings, resumed: Path | None = None) -> ModelSpec:
    """Do as `read_spec`. An outline has the embedded tokenizer, made to count about as many tokens as a real one."""
    name = BUDGET.get() and model_type_of({flag: value for flag, value in vars(settings).items() if value})
    family = str(name).partition("_")[0]
    if not name or family not in FACTS["sizes"] or settings.model_path not in (None, MODEL_SOURCES[name]):
        return read_spec(settings, resumed=resumed)
    lora_path = None if settings.lora_path == PUBLISHED_ADAPTER else settings.lora_path  # it adds little
    if try_to_load_from_cache(MODEL_SOURCES[name], "tokenizer_config.json"):
        return read_spec(override(settings, {"model_type": name, "lora_path": lora_path}), resumed=resumed)
    assume(f"about a token for each word, digit or sign, since the tokenizer of {name} is not here")
    spec = read_spec(ModelSettings())
    assert spec.architecture
    # The embedded tokenizer spells words out, so one letter in eight is kept, and no space before a word.
    spec.tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(r"\p{L}\K\p{L}{1,7}| (?=\D)"), "")
    sizes = replace(spec.architecture, family=FAMILIES[family], **FACTS["sizes"][family])
    spec = replace(spec, model_type=name, architecture=sizes, rows=sizes.rows, context=sizes.context)
    free = (*spec.tokens.free, *range(sizes.rows - SPARE_ROWS, sizes.rows))
    spec = replace(spec, tokens=replace(spec.tokens, free=free))
    if lora_path:
        folder = fetch(lora_path, ["*.json", "adapter_model.*"], "--lora_path")
        spec = replace(spec, adapter=newest_adapter(folder), run=read_run(folder))
        trained_on = base_of(folder)[0] or name
        require(trained_on == name, f"The adapter {lora_path} was trained on {trained_on}, not {name}.")
    return replace(spec, is_4bit=bool(settings.load_in_4bit))
