"""Build a run on top of a run: the parent adapter stays frozen, and is folded into every adapter that is saved."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils.constants import DUMMY_TARGET_MODULES
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from rainbow_padding.errors import require
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.lora.adapters import factors, load_adapter, merge_token_rows
from rainbow_padding.models.lora.files import KEY_PREFIX, base_tensors, read_adapter, require_plain


@dataclass(frozen=True)
class LowRank:
    """This is the update B @ A, with its scale folded into B. As a forward hook, it adds itself to its layer."""

    A: Tensor
    B: Tensor

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if isinstance(layer, nn.Embedding):
            return output + (self.B[inputs[0]] @ self.A).to(output.dtype)
        return output + F.linear(F.linear(inputs[0], self.A), self.B).to(output.dtype)

    def __add__(self, other: "LowRank") -> "LowRank":
        return LowRank(torch.cat([self.A, other.A]), torch.cat([self.B, other.B], dim=1))

    def stored(self, model: Denoiser, path: str) -> dict[str, Tensor]:
        """Return the factors as PEFT's file holds them for the module at `path`."""
        if path == model.embedding_path:
            return {f"{path}.lora_embedding_A": self.B.T, f"{path}.lora_embedding_B": self.A.T}
        return {f"{path}.lora_A.weight": self.A, f"{path}.lora_B.weight": self.B}


@dataclass(frozen=True)
class Parent:
    """This holds what an adapter changes, by module path."""

    low_rank: dict[str, LowRank]
    rows: dict[str, dict[int, Tensor]]
    full_rank: dict[str, dict[str, Tensor]]
    carried: dict[str, Tensor] = field(default_factory=dict)
    """It also replaces these tensors of the base, such as trained biases. They are keyed by tensor name."""

    @classmethod
    def freeze(cls, model: Denoiser, folder: Path) -> "Parent":
        """Make a saved adapter part of the base, so that PEFT's switch for the new one leaves it on.

        Low-rank updates stay apart from the weights, since bfloat16 would round them away.
        """
        require_plain(folder, "built upon")
        replaced = base_tensors(read_adapter(model, folder)[1])
        adapter = load_adapter(model, folder)
        parent = cls.read(model)
        parent.carried.update(replaced)
        merge_token_rows(model)
        adapter.unload()
        for path, state in parent.full_rank.items():
            model.network.get_submodule(path).load_state_dict(state, assign=True)
        model.requires_grad_(False)
        for path, update in parent.low_rank.items():
            model.network.get_submodule(path).register_forward_hook(update)
        return parent

    @classmethod
    def read(cls, model: Denoiser) -> "Parent":
        """Collect the changes that the PEFT layers now in `model` make."""
        changes = cls({}, {}, {})
        module: Any
        for path, module in model.network.named_modules():
            if isinstance(module, LoraLayer):
                require(
                    ("default" in module.lora_A or path == model.embedding_path) and not module.lora_variant,
                    f"Only plain LoRA can be built upon or exported, and {path} has another kind.",
                )
                A, B = factors(module)
                changes.low_rank[path] = LowRank(A, B * module.scaling["default"])
            elif isinstance(module, TrainableTokensWrapper) and not module.token_adapter.tied_adapter:
                layer = module.token_adapter
                values = layer.trainable_tokens_delta["default"].detach()
                changes.rows[path] = dict(zip(layer.token_indices["default"], values, strict=True))
            elif isinstance(module, ModulesToSaveWrapper):
                # By leaf, so that a later adapter can change one layer of a whole block.
                for name, leaf in module.modules_to_save["default"].named_modules(prefix=path):
                    if not [*leaf.children()] and (state := leaf.state_dict()):
                        changes.full_rank[name] = state
        return changes

    def move(self, device: torch.device) -> None:
        """Move the tensors in place, since the model's hooks hold these very tensors."""
        factors = [side for update in self.low_rank.values() for side in (update.A, update.B)]
        groups: list[dict[Any, Tensor]] = [*self.rows.values(), *self.full_rank.values()]
        for tensor in [*factors, *(tensor for group in groups for tensor in group.values())]:
            tensor.data = tensor.data.to(device)

    def stack(self, model: Denoiser) -> tuple[LoraConfig, dict[str, Tensor]]:
        """Return one adapter that equals this parent plus the adapter now in `model`."""
        child = self.read(model)
        full_rank = {path: dict(state) for path, state in (self.full_rank | child.full_rank).items()}
        low_rank = dict(self.low_rank)
        for path, update in child.low_rank.items():
            low_rank[path] = low_rank[path] + update if path in low_rank else update
        rows = {path: self.rows.get(path, {}) | child.rows.get(path, {}) for path in self.rows | child.rows}
        for path, state in full_rank.items():  # PEFT allows a module one kind of change
            if absorbed := low_rank.pop(path, None):
                state["weight"] = state["weight"] + absorbed.B @ absorbed.A
            rows.pop(path, None)  # the weight was copied after the parent's rows went in

        weights = {
            f"{path}.{name}": value for path, state in full_rank.items() for name, value in state.items()
        }
        for path, update in low_rank.items():
            weights |= update.stored(model, path)
        for path, values in rows.items():
            weights[f"{path}.token_adapter.trainable_tokens_delta"] = torch.stack([*values.values()])
        # A module that PEFT has wrapped holds the base's tensors under longer names.
        inner = dict.fromkeys(low_rank, ".base_layer") | dict.fromkeys(rows, ".token_adapter.base_layer")
        for name, tensor in self.carried.items():
            path, _, kind = name.rpartition(".")
            if path not in full_rank:
                weights[f"{path}{inner.get(path, '')}.{kind}"] = tensor
        ranks = {path: len(update.A) for path, update in low_rank.items()}
        usual = max(ranks.values(), default=1)
        unusual = {path: rank for path, rank in ranks.items() if rank != usual}
        config = LoraConfig(
            r=usual,
            lora_alpha=usual,
            rank_pattern=unusual,
            alpha_pattern=unusual,
            target_modules=[*ranks] or DUMMY_TARGET_MODULES,
            modules_to_save=[*full_rank] or None,
            trainable_token_indices={path: [*values] for path, values in rows.items()} or None,
        )
        return config, {KEY_PREFIX + key: value for key, value in weights.items()}
