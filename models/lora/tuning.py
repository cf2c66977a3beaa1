"""Make a model trainable: LoRA or full-rank weights, and the rows of <eos> and the pads."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.constants import DUMMY_TARGET_MODULES
from safetensors.torch import save_file
from torch import Tensor, nn

from rainbow_padding.errors import require
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import seeded
from rainbow_padding.models.identity import BASE_NOTE
from rainbow_padding.models.lora.adapters import adapter_state, inject
from rainbow_padding.models.lora.files import base_tensors, read_adapter
from rainbow_padding.models.lora.parent import Parent
from rainbow_padding.models.record import ADAPTER_WEIGHTS
from rainbow_padding.models.settings import AdapterSettings

# Rows closer than this share of the usual distance between two tokens count as nearly equal.
NEARLY_EQUAL = 0.3


@dataclass(frozen=True)
class Tuning:
    """This is the trainable part of a model. `adapter.disable_adapter()` gives the model as it started."""

    model: Denoiser
    adapter: PeftModel
    config: LoraConfig
    parent: Parent | None
    carried: dict[str, Tensor]
    """These tensors of a warm start do not train, such as its copy of the embedding."""

    @property
    def trains_rows(self) -> bool:
        return bool(self.config.trainable_token_indices)

    @property
    def count(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)

    def save(self, folder: Path) -> None:
        """Write a PEFT adapter that stands alone on the base model."""
        if self.parent:
            config, weights = self.parent.stack(self.model)
        else:
            config = copy.deepcopy(self.config)
            weights = self.carried | adapter_state(self.adapter)
        spec = self.model.spec
        config.base_model_name_or_path = spec.shared_source  # run.json has the whole path
        config.inference_mode = True
        config.save_pretrained(str(folder))
        tensors = {key: tensor.detach().cpu().clone().contiguous() for key, tensor in weights.items()}
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={BASE_NOTE: " ".join(spec.weight_digests)})
        spec.tokenizer_source.save(folder)

    def into_base(self) -> Denoiser:
        """Take the low-rank updates out. Trained rows and layers may stay, so it suits only what `save` wrote."""
        self.adapter.unload()
        for path in self.parent.low_rank if self.parent else ():
            self.model.network.get_submodule(path)._forward_hooks.clear()
        return self.model


def tune(
    model: Denoiser,
    settings: AdapterSettings,
    *,
    seed: int,
    pad_ids: Sequence[int] = (),
    parent: Path | None = None,
    warm_start: Path | None = None,
) -> Tuning:
    """Add trainable weights to a base model.

    `parent` is an adapter that stays frozen underneath. `warm_start` is one whose weights train on.
    """
    frozen = Parent.freeze(model, parent) if parent else None
    config, weights = read_adapter(model, warm_start) if warm_start else (_new_config(model, settings), {})
    redraw = False
    if not (config.trainable_token_indices or config.modules_to_save):
        # PEFT makes a tied head follow its embedding.
        paths = [model.embedding_path] if model.is_tied else [model.embedding_path, model.head_path]
        # PEFT cannot train single rows of a module that has LoRA, and LoRA can tell that module's rows apart.
        paths = [path for path in paths if not check_target_module_exists(config, path)]
        paths = [path for path in paths if not (frozen and path in frozen.low_rank | frozen.full_rank)]
        paths = [path for path in paths if f"{path}.weight" not in base_tensors(weights)]
        alike = [path for path in paths if nearly_equal(_weight(model, path), pad_ids)]
        # A masked LM has never written <eos>, and a converted model has never read a mask.
        family = model.spec.family
        tokens = model.spec.tokens
        is_untaught = (family.is_masked_lm or family.is_converted) and not frozen
        if paths and {"on": True, "off": False, "auto": bool(alike) or is_untaught}[settings.train_pad_rows]:
            ids = [*([tokens.mask] if family.is_converted else []), tokens.eos, *pad_ids]
            config.trainable_token_indices = dict.fromkeys(paths, ids)
            redraw = model.embedding_path in alike
    _check_one_change_each(model, config, frozen)
    with seeded(seed, model.device):
        adapter = inject(model, config)
        if redraw:
            _spread_pad_rows(model, len(pad_ids))
    trained = adapter_state(adapter) if warm_start else {}
    if warm_start and model.device.type != "meta":
        set_peft_model_state_dict(adapter, trained | weights)
    return Tuning(
        model, adapter, config, frozen, {key: weights[key] for key in weights.keys() - trained.keys()}
    )


def nearly_equal(weight: Tensor, ids: Sequence[int]) -> bool:
    """Say whether two of these rows are so close that a model cannot learn a cycle from them."""
    if len(ids) < 2 or weight.is_meta:
        return False
    apart = torch.pdist(weight[list(ids)].cpu().float())  # Apple's GPU has no pdist
    usual = torch.pdist(weight[:: max(1, len(weight) // 256)].cpu().float())
    return bool(apart.min() < NEARLY_EQUAL * usual.median())


def _new_config(model: Denoiser, settings: AdapterSettings) -> LoraConfig:
    modules = dict(model.network.named_modules())
    targets = settings.lora_targets
    linear = [path for path, module in modules.items() if isinstance(module, nn.Linear)]
    for target in targets:
        require(
            any(_is_named(path, target) for path in linear),
            f"--lora_targets: {model.spec.name} has no linear module {target}. "
            f"It has {', '.join(sorted({path.rpartition('.')[2] for path in linear}))}.",
        )
    if not settings.full_finetune:
        return LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
            lora_dropout=settings.lora_dropout,
            target_modules=list(targets or model.lora_targets),
        )
    leaves = [path for path, module in modules.items() if not [*module.children()] and [*module.parameters()]]
    chosen = [path for path in leaves if not targets or any(_is_named(path, target) for target in targets)]
    return LoraConfig(target_modules=DUMMY_TARGET_MODULES, modules_to_save=chosen)


def _check_one_change_each(model: Denoiser, config: LoraConfig, frozen: Parent | None) -> None:
    """PEFT allows a module LoRA or trained rows, but not both. An embedding's rows are a tied head's too."""
    for path in frozen.rows if frozen else ():
        require(
            not check_target_module_exists(config, path),
            f"--lora_path has trained rows in {path}, and PEFT cannot add LoRA to the same module. "
            "Leave it out of --lora_targets.",
        )
    head = model.head_path
    has_lora = check_target_module_exists(config, head) or (frozen and head in frozen.low_rank)
    has_rows = config.trainable_token_indices or (frozen and frozen.rows)
    require(
        not (model.is_tied and has_lora and has_rows),
        f"{head} is tied to the embedding, so a run and its --lora_path cannot give it both LoRA and trained rows. "
        "Leave it out of --lora_targets, or give --train_pad_rows off.",
    )


def _is_named(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def _weight(model: Denoiser, path: str) -> Tensor:
    return model.network.get_parameter(f"{path}.weight")


@torch.no_grad()
def _spread_pad_rows(model: Denoiser, count: int) -> None:
    """Start the pads as far apart as ordinary tokens are, which small updates would take long to achieve."""
    layer = f"{model.embedding_path}.token_adapter"
    rows = model.network.get_parameter(f"{layer}.trainable_tokens_delta.default")
    spread = _weight(model, f"{layer}.base_layer")[:4096].float().std(dim=0)
    rows[-count:] += torch.randn(rows[-count:].shape).to(rows.device) * spread
