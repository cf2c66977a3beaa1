"""The optimiser is AdamW (or Muon), with a schedule, and a state that is plain tensors."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from rainbow_padding.method.train.settings import TrainingSettings


def learning_rate(settings: TrainingSettings, step: int, total_steps: int) -> float:
    """Return the rate of `step`, counted from 0."""
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]


class Optimizer:
    """Optimise every weight of `model` that requires a gradient. Those named in `muon` use Muon."""

    def __init__(self, model: nn.Module, settings: TrainingSettings, muon: Collection[str] = ()) -> None:
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        decayed: list[Tensor] = []
        undecayed: list[Tensor] = []
        for name, weight in self.weights.items():
            if name not in muon:
                (decayed if weight.ndim > 1 and "trainable_tokens" not in name else undecayed).append(weight)
        decay = settings.weight_decay
        groups = [{"params": decayed, "weight_decay": decay}, {"params": undecayed, "weight_decay": 0.0}]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=settings.adam_betas, fused=True)
        ]
        if muon:
            matrices = [weight for name, weight in self.weights.items() if name in muon]
            self.parts.append(torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))

    def gradients(self) -> list[Tensor]:
        """Return a gradient for each weight, even in a process that had no rows."""
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def clip(self, max_norm: float) -> float:
        """Clip the gradient, and return its norm before that."""
        return float(nn.utils.clip_grad_norm_(self.weights.values(), max_norm or math.inf))

    def step(self, rate: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Return the weights and their moments, as `weight/NAME`, `exp_avg/NAME` and so on."""
        state: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            state[f"weight/{name}"] = weight
            for part in self.parts:
                state |= {f"{kind}/{name}": tensor for kind, tensor in part.state.get(weight, {}).items()}
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        owner = {
            weight: part for part in self.parts for group in part.param_groups for weight in group["params"]
        }
        for key, tensor in state.items():
            kind, _, name = key.partition("/")
            weight = self.weights[name]
            if kind == "weight":
                weight.copy_(tensor)
            else:
                owner[weight].state[weight][kind] = tensor.to(weight.device, copy=True)
