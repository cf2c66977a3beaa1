"""The models that are measured side by side. Naming them loads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rainbow_padding.console import say
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.scoring.keys import model_key
from rainbow_padding.eval.scoring.questions import Questions
from rainbow_padding.eval.settings import EMBEDDED_CANVASES, PAPER_CANVASES, ModelsSettings
from rainbow_padding.flags import override
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device, choose_dtype, load_model, skeleton
from rainbow_padding.models.lora.adapters import load_adapter
from rainbow_padding.models.settings import MODEL_SOURCES, ModelSettings
from rainbow_padding.models.spec import ModelSpec, read_spec


@dataclass(frozen=True)
class Arm:
    label: str
    settings: ModelSettings
    spec: ModelSpec
    padding: Padding

    @classmethod
    def of(cls, settings: ModelSettings, padding: PaddingSettings | None = None, label: str = "") -> "Arm":
        spec = read_spec(settings)
        return cls(label, settings, spec, Padding.for_decoding(spec, padding))

    def load(self) -> Denoiser:
        return load_model(self.spec, self.settings)

    def describe(self) -> dict[str, Any]:
        """What results record about the model, and where it ran."""
        return {
            "run": self.label,
            "model": self.spec.model_type or self.spec.source,
            "adapter": self.settings.lora_path,
            "scheme": self.padding.scheme,
            "pad_num": len(self.padding.pad_ids),
            "device": choose_device(self.settings.device).type,
            "dtype": str(choose_dtype(skeleton(self.spec), self.settings.dtype)).removeprefix("torch."),
        }

    def key(self) -> list[object]:
        """Changes whenever the weights do, as when a run is trained further in the same folder."""
        model = skeleton(self.spec)
        dtype = choose_dtype(model, self.settings.dtype)
        if self.spec.adapter and not Path(self.spec.source).is_dir():
            load_adapter(model, self.spec.adapter)  # a misfit shows before gigabytes are fetched
        return model_key(self.spec, self.padding, self.settings, dtype)


def read_arms(settings: ModelsSettings) -> list[Arm]:
    models = [_model(run, settings.model) for run in settings.runs] or [settings.model]
    arms = [Arm.of(model, settings.padding) for model in models]
    for arm in arms:
        arm.spec.announce()
    labels = settings.labels or short_names(settings.runs or [settings.model.lora_path or arms[0].spec.name])
    return [replace(arm, label=label) for arm, label in zip(arms, labels, strict=True)]


def short_names(paths: Sequence[str]) -> list[str]:
    """The shortest endings that tell the paths apart."""
    parts = [Path(path).absolute().parts for path in paths]
    for depth in range(1, max(map(len, parts))):
        names = ["/".join(some[-depth:]) for some in parts]
        if len(set(names)) == len(names):
            return names
    return list(paths)


def choose_canvases(
    asked: Sequence[int], specs: Sequence[ModelSpec], questions: Sequence[Questions]
) -> list[int]:
    """The lengths asked for, or else the usual ones that fit, in rising order. Each model has its own `questions`."""
    tasks = sorted({some.name for some in questions})
    require(
        len(tasks) == 1,
        f"These models were made for {' and '.join(tasks)}. Give one --task or --input for all.",
    )
    lengths = sorted(set(asked))
    if not lengths:
        usual = EMBEDDED_CANVASES if all(spec.is_embedded for spec in specs) else PAPER_CANVASES
        room = min(spec.context for spec in specs) - max(some.longest for some in questions)
        lengths = [length for length in usual if length <= room]
        if len(lengths) < 2:
            lengths = sorted({max(2, room // 4), max(2, room // 2), max(2, room)})
        if lengths != list(usual):
            say(
                f"The context leaves room for {room} slots, so the canvases are {', '.join(map(str, lengths))}."
            )
    for spec, some in zip(specs, questions, strict=True):
        some.check_fits(spec, lengths[-1])
    return lengths


def _model(run: str, flags: ModelSettings) -> ModelSettings:
    if run in MODEL_SOURCES:
        copy = flags.model_path if run == flags.model_type else None
        return override(flags, {"model_type": run, "model_path": copy})
    folder = Path(run).expanduser()
    if (folder / "config.json").exists() and not (folder / "adapter_config.json").exists():
        return replace(flags, model_type=None, model_path=run)
    return replace(flags, lora_path=run)
