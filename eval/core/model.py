"""A model to measure: its weights, its padding and how they are run. Naming one loads no weights."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from rainbow_padding.console import inform
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.eval.settings import ModelsSettings
from rainbow_padding.files import digest
from rainbow_padding.flags import override
from rainbow_padding.method.cost_model import Pricer
from rainbow_padding.method.outline import spec_or_outline
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import choose_device
from rainbow_padding.models.identity import model_identity
from rainbow_padding.models.loading import choose_dtype, load_model, skeleton
from rainbow_padding.models.lora.adapters import load_adapter
from rainbow_padding.models.settings import MODEL_SOURCES, ModelSettings
from rainbow_padding.models.spec import ModelSpec


@dataclass
class Model:
    """A model is a base, any adapter and their padding. Its weights are loaded when an answer is first missing."""

    settings: ModelSettings
    spec: ModelSpec
    padding: Padding
    label: str = ""
    """The model has this name in tables and plots."""
    denoiser: Denoiser | None = field(default=None, repr=False)
    """The weights are here while they are loaded."""
    needs_template: bool = True
    """This is false if the prompts are token ids or plain text."""

    @classmethod
    def read(cls, settings: ModelSettings, padding: PaddingSettings | None = None, label: str = "") -> Self:
        """Read the small files of the model that the flags name."""
        spec = spec_or_outline(settings)
        return cls(settings, spec, Padding.for_decoding(spec, padding), label)

    def require_usable(self) -> None:
        """Refuse a model that is not tuned yet, or whose prompts would be a guess."""
        self.spec.require_tuned()
        if self.needs_template:
            self.spec.require_template()

    def load(self) -> Denoiser:
        """Return the weights, loading them on the first call."""
        if self.denoiser is None:
            self.require_usable()
            inform(f"Running on {self.device} ({self.dtype}).")
            gc.collect()  # an adapter's layers form cycles, which would keep the last model's weights alive
            self.denoiser = load_model(self.spec, self.settings)
        return self.denoiser

    def unload(self) -> None:
        """Give up the weights, to make room for another model or for training."""
        self.denoiser = None
        gc.collect()

    def resolve(self, settings: SamplerSettings) -> SamplerSettings:
        """Return the sampler settings with this model's defaults filled in."""
        return settings.for_model(self.spec, self.padding)

    def sampler(self, settings: SamplerSettings) -> Sampler:
        return Sampler(self.load(), settings, self.padding)

    @property
    def pricer(self) -> Pricer:
        return Pricer(self.spec, self.settings.dtype, "unmerged" if self.spec.adapter else "merged")

    @property
    def device(self) -> torch.device:
        return self.denoiser.device if self.denoiser else choose_device(self.settings.device)

    @cached_property
    def dtype(self) -> str:
        loaded = self.denoiser.dtype if self.denoiser else None
        return str(loaded or choose_dtype(skeleton(self.spec), self.settings.dtype)).removeprefix("torch.")

    @cached_property
    def key(self) -> str:
        """The key changes with anything about the model that decides an answer, and not with where its files lie."""
        if self.spec.adapter and not Path(self.spec.source).is_dir():
            # A misfit shows before gigabytes are fetched.
            load_adapter(skeleton(self.spec), self.spec.adapter)
        precision = [self.device.type, self.dtype, self.spec.is_4bit]
        return digest([model_identity(self.spec), asdict(self.spec.tokens), asdict(self.padding), precision])

    def describe(self) -> dict[str, Any]:
        """Return what results record about the model, and where it ran."""
        return {
            "run": self.label,
            "model": self.spec.model_type or self.spec.source,
            "adapter": self.settings.lora_path,
            "scheme": self.padding.scheme,
            "pad_num": len(self.padding.pad_ids),
            "device": self.device.type,
            "dtype": self.dtype,
            "load_in_4bit": self.spec.is_4bit,
            "other_base": self.spec.has_other_base,
        }


def read_models(settings: ModelsSettings) -> list[Model]:
    """Read and label each of --runs, or else the single model of the usual flags."""
    all_flags = [_flags_of_run(run, settings.model) for run in settings.runs] or [settings.model]
    models = [Model.read(flags, settings.padding) for flags in all_flags]
    paths = settings.runs or [settings.model.lora_path or models[0].spec.name]
    for model, label in zip(models, settings.labels or short_names(paths), strict=True):
        model.label = label
        model.spec.announce()
        model.require_usable()
    return models


def short_names(paths: Sequence[str]) -> list[str]:
    """Return the shortest endings that tell the paths apart."""
    split_paths = [Path(path).expanduser().absolute().parts[1:] for path in paths]
    for depth in range(1, max(map(len, split_paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in split_paths]
        if len(set(names)) == len(names):
            return names
    return [f"{Path(path).name} ({place})" for place, path in enumerate(paths, start=1)]


def _flags_of_run(run: str, flags: ModelSettings) -> ModelSettings:
    """An entry of --runs is a model type, a whole model's folder, or an adapter."""
    if run in MODEL_SOURCES:
        local_copy = flags.model_path if run == flags.model_type else None
        return override(flags, {"model_type": run, "model_path": local_copy})
    folder = Path(run).expanduser()
    if (folder / "config.json").exists() and not (folder / "adapter_config.json").exists():
        return replace(flags, model_type=None, model_path=run)
    return replace(flags, lora_path=run)
