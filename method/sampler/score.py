"""From logits to a token and a score for each masked slot. All of it is in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.sampler.orders import ORDERS, Slots
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.spec import ModelSpec


class Proposal(NamedTuple):
    """For each of N slots: a token, and how much the slot should be preferred."""

    token: Tensor
    log_prob: Tensor
    """Under the distribution that the token was drawn from; at temperature 0, under the model's."""
    confidence: Tensor
    """The token's probability, which a threshold is compared with."""
    score: Tensor
    unbanned_token: Tensor
    """The argmax before pads are banned; without a ban, `token`."""


def guide(conditional: Tensor, unconditional: Tensor, w: float) -> Tensor:
    """Classifier-free guidance."""
    return unconditional + (w + 1) * (conditional - unconditional)


def propose(
    logits: Tensor,
    keys: tuple[Tensor, Tensor, Tensor],
    settings: SamplerSettings,
    spec: ModelSpec,
    banned: Sequence[int] = (),
) -> Proposal:
    """`logits` [N, V] are overwritten. `keys` are each slot's row key, step and place on the canvas."""
    logits[:, spec.tokens.mask] = -torch.inf
    if settings.logits_eos_inf:
        logits[:, spec.tokens.eos] = -torch.inf
    if banned:
        unbanned_token = logits.max(dim=-1).indices
        logits[:, list(banned)] = -torch.inf
    if settings.temperature:
        drawn_from = truncate(logits / settings.temperature, settings).softmax(dim=-1)
        token = draw(drawn_from, uniform(settings.seed, Stream.TOKEN, *keys))
    else:
        drawn_from = logits.softmax(dim=-1)
        token = logits.max(dim=-1).indices

    is_truncated = spec.family.ranks_as_it_draws and (settings.top_p or settings.top_k)
    if (
        settings.temperature
        or settings.rank_temperature != 1
        or is_truncated
        or settings.confidence_eos_eot_inf
    ):
        logits = logits / (settings.rank_temperature or 1)
        if settings.confidence_eos_eot_inf:
            logits[:, list(spec.tokens.stops)] = -torch.inf
        p = (truncate(logits, settings) if is_truncated else logits).softmax(dim=-1)
    else:
        p = drawn_from
    confidence = _at(p, token)
    slots = Slots(p, confidence, keys[2], lambda: uniform(settings.seed, Stream.ORDER, *keys).float())
    score = ORDERS[str(settings.alg)](slots)
    if settings.alg_temp:  # the top k under Gumbel noise are k draws without replacement
        gumbel = -(-uniform(settings.seed, Stream.ORDER, *keys, 1).log()).log().float()
        score = score / settings.alg_temp + gumbel
    if settings.confidence_eos_eot_inf:
        is_stop = torch.isin(token, token.new_tensor(spec.tokens.stops))
        score = score.masked_fill(is_stop, torch.finfo(score.dtype).min)
    return Proposal(
        token, _at(drawn_from, token).log(), confidence, score, unbanned_token if banned else token
    )


def truncate(logits: Tensor, settings: SamplerSettings) -> Tensor:
    """Top-p, which keeps the token that crosses p, and then top-k, which keeps ties."""
    if settings.top_p is not None and settings.top_p < 1:
        ordered, index = logits.sort(dim=-1, descending=True)
        beyond = (ordered.softmax(dim=-1).cumsum(dim=-1) > settings.top_p).roll(1, dims=-1)
        beyond[:, 0] = False
        logits = logits.masked_fill(beyond.scatter(-1, index, beyond), -torch.inf)
    if settings.top_k is not None:
        least = logits.topk(min(settings.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    return logits


def draw(p: Tensor, u: Tensor) -> Tensor:
    """Invert the cumulative distribution: one random number a slot, where Gumbel noise needs V of them."""
    cumulative = p.cumsum(dim=-1, dtype=torch.float64)
    token = torch.searchsorted(cumulative, u[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return token.clamp(max=p.shape[-1] - 1)


def _at(p: Tensor, token: Tensor) -> Tensor:
    return p.gather(-1, token[:, None])[:, 0]
