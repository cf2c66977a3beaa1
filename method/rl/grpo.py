"""These pure functions make up the GRPO objective. R is a reward, A an advantage and c the completion mask."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

STD_FLOOR = 1e-6
MAX_LOG_RATIO = 20.0
"""At a low temperature an unlikely token's ratio can overflow float32."""


class TokenLoss(NamedTuple):
    loss: Tensor
    kl: Tensor
    clipped: Tensor
    """This is true where clipping takes the policy's gradient away."""
    ratio: Tensor


def advantages(R: Tensor, *, scale: bool) -> Tensor:
    """Return R [groups, G] less its group's mean, and with `scale` over its deviation. Equal rewards give 0."""
    R = R.double()
    A = (R - R.mean(dim=1, keepdim=True)) * (R[:, :1] != R).any(dim=1, keepdim=True)
    return (A / (R.std(dim=1, keepdim=True) + STD_FLOOR) if scale else A).float()


def leave_one_out(A: Tensor, G: int) -> Tensor:
    """Turn R less the mean of its group of G into R less the mean of the others."""
    return A * G / (G - 1)


def completion_mask(x: Tensor, stops: Collection[int], pads: Collection[int]) -> Tensor:
    """Return c [B, L], which is true up to and including the leftmost of `stops`, less any pads before it."""
    is_stop = torch.isin(x, x.new_tensor([*stops]))
    return (is_stop.cumsum(dim=1) - is_stop.long() == 0) & ~torch.isin(x, x.new_tensor([*pads]))


def token_weights(c: Tensor, G: int) -> Tensor:
    """Return weights [B, L] that add up to 1: a mean over each group's tokens, and then over the groups."""
    groups = c.reshape(-1, G, c.shape[1])
    return (groups / (groups.sum(dim=(1, 2), keepdim=True).clamp(min=1) * len(groups))).flatten(0, 1)


def token_loss(new: Tensor, old: Tensor, ref: Tensor, A: Tensor, epsilon: float, beta: float) -> TokenLoss:
    """Return -min(rho A, clip(rho) A) + beta (exp(delta) - delta - 1), from three policies' log-probabilities [N]."""
    delta = (ref - new).clamp(max=MAX_LOG_RATIO)
    return _clipped(new - old, A, epsilon, epsilon, beta, delta.expm1() - delta)


def sequence_loss(
    new: Tensor, old: Tensor, ref: Tensor, L: Tensor, A: Tensor, low: float, high: float, beta: float
) -> TokenLoss:
    """Return -min(rho A, clip(rho) A) + beta (new - ref)^2 / 2L from sums over L tokens; rho = exp((new - old) / L)."""
    return _clipped((new - old) / L, A, low, high, beta, (new - ref) ** 2 / (2 * L))


def _clipped(log_rho: Tensor, A: Tensor, low: float, high: float, beta: float, kl: Tensor) -> TokenLoss:
    rho = log_rho.clamp(max=MAX_LOG_RATIO).exp()
    plain = rho * A
    clipped = rho.clamp(1 - low, 1 + high) * A
    return TokenLoss(beta * kl - torch.where(clipped < plain, clipped, plain), kl, clipped < plain, rho)
