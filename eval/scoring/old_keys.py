"""The names under which release 0.1.0 stored answers, so that they are still found. None may change.

A field that 0.1.0 did not have enters a key unless it is at its default, and then that key matches nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.keys import non_default_fields
from rainbow_padding.eval.scoring.questions import PromptList, Questions
from rainbow_padding.files import checksum, digest, stamps
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import fetch_weights
from rainbow_padding.models.special_tokens import SpecialTokens

CELL_PATTERN, CACHE_PATTERN = "?" * 16 + ".json", "?" * 32
"""Today's names have other lengths. So a folder shows whether it is worth hashing whole files for an old key."""
_FIELDS: dict[type, str] = {
    SamplerSettings: "gen_length steps block_length temperature top_p top_k cfg_scale alg alg_temp "
    "rank_temperature logits_eos_inf confidence_eos_eot_inf ban_pads threshold cache fill_tail start_length "
    "fast any_order full_trace batch_size seed",
    ModelSettings: "model_type model_path lora_path dtype load_in_4bit device compile",
    PaddingSettings: "scheme pad_num pad_ids",
    Padding: "eos pad_ids scheme",
    SpecialTokens: "mask eos end_of_turn free",
}


def spellings(sampler: SamplerSettings) -> list[SamplerSettings]:
    """An old key holds `fast` beside all that it resolved to. So what --fast wrote is found under those flags too."""
    return [replace(sampler, fast=fast) for fast in (False, True)]


def cell_name(arm: Arm, questions: Questions, sampler: SamplerSettings, device: str, dtype: str) -> str:
    spec, sampler = arm.spec, replace(sampler, batch_size=1)
    base = stamps(spec.folder.iterdir()) if Path(spec.source).is_dir() else []
    adapter = [checksum(path) for path in _adapter_files(spec.adapter)]
    model = [str(spec.folder), base, adapter, arm.padding.pad_ids, arm.settings.load_in_4bit]
    model += [*_newer_fields(arm.settings, arm.padding, spec.tokens), *spec.tokenizer_source.overrides]
    if isinstance(questions, PromptList):
        asked: list[object] = [questions.ids, questions.grade is not None, *questions.references]
        asked += questions.grading_key
    else:
        folder = questions.settings.data_dir and questions.settings.data_dir.expanduser()
        files = stamps([*folder.glob("*"), *folder.glob(f"{questions.name}/*")]) if folder else None
        asked = [questions.name, questions.settings.limit, questions.settings.num_fewshot, files]
        if questions.protocol["shots"] and not questions.protocol["fewshot_as_multiturn"]:
            asked.append("one turn")  # 0.1.0 gave each example its own turns
    named = non_default_fields(sampler).keys() - ({"cache"} if sampler.cache == "none" else set())
    flags = {name: value for name, value in _fields(sampler).items() if name in named}
    return digest([[model, device, dtype, asked], flags]) + ".json"


def generations_fingerprints(
    path: Path, arm: Arm, sampler: SamplerSettings, padding: PaddingSettings, prompts: Sequence[Sequence[int]]
) -> Iterator[str]:
    """None where it proves nothing: it misses .bin weights, and a config edited after `path` was written."""
    spec = arm.spec
    if spec.adapter:
        is_edited = (spec.adapter / "adapter_config.json").stat().st_mtime > path.stat().st_mtime
        if is_edited or not (spec.adapter / "adapter_model.safetensors").exists():
            return
    folders = filter(None, [spec.adapter, Path(spec.source)])
    versions = stamps(file for folder in folders for file in folder.glob("*.safetensors"))
    for spelling in spellings(replace(sampler.for_model(spec, arm.padding), ban_pads=sampler.ban_pads)):
        flags = _fields(spelling) | _fields(padding) | _fields(arm.settings)
        for name in ("batch_size", "device", "model_type", "model_path", "lora_path"):
            del flags[name]
        yield digest([flags, spec.folder.name, versions, prompts, *_newer_fields(arm.padding, spec.tokens)])


def cache_name(model: Denoiser, padding: Padding, settings: ModelSettings) -> str:
    """A model's folder within --use_cache. It reads all of a local base; the hub names its blobs by their hash."""
    spec = model.spec
    files = [spec.folder / "config.json", *fetch_weights(spec), *_adapter_files(spec.adapter)]
    contents = [one.name if one.parent.name == "blobs" else checksum(one) for one in map(Path.resolve, files)]
    precision = replace(settings, model_type=None, model_path=None, lora_path=None, device=model.device.type)
    return _repr_digest(contents, spec.tokens, padding, model.dtype, precision)


def reply_names(tokens: Sequence[object], sampler: SamplerSettings | None, scoring: object) -> list[str]:
    samplers = spellings(replace(sampler, batch_size=1)) if sampler else [None]
    return [_repr_digest(*tokens, one, scoring) for one in samplers]


def _adapter_files(adapter: Path | None) -> list[Path]:
    return sorted(filter(Path.is_file, adapter.glob("adapter_*"))) if adapter else []


def _old_names(value: object) -> list[str]:
    return next((names.split() for kind, names in _FIELDS.items() if isinstance(value, kind)), [])


def _newer_fields(*values: object) -> list[str]:
    return [name for value in values for name in non_default_fields(value) if name not in _old_names(value)]


def _fields(value: object) -> dict[str, Any]:
    return {name: getattr(value, name) for name in _old_names(value) + _newer_fields(value)}


def _repr_digest(*values: object) -> str:
    def old_repr(value: object) -> str:
        if not _old_names(value):
            return repr(value)
        return (
            f"{type(value).__name__}({', '.join(f'{name}={one!r}' for name, one in _fields(value).items())})"
        )

    return digest(f"({', '.join(map(old_repr, values))})", 32)
