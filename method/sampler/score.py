"""Turn logits into a token and a score for each masked slot, in float32, and choose the slots to reveal."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.errors import require
from rainbow_padding.method.randomness import Stream
from rainbow_padding.method.sampler.orders import Slots
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.spec import ModelSpec

NUCLEUS_CANDIDATES = 1024
NOT_FINITE = "The model's logits are not finite. Its weights may be damaged."


class Proposal(NamedTuple):
    """Each of N slots has a token, and a score that says how much the slot should be preferred."""

    token: Tensor
    log_prob: Tensor
    """This is taken under the distribution that the token was drawn from; at temperature 0, under the model's."""
    confidence: Tensor
    """This is the token's probability, which a threshold is compared with."""
    score: Tensor
    entropy: Tensor
    """The entropy is in nats, for --entropy_bound. Without that flag it is 0."""
    unbanned_token: Tensor
    """This is the argmax before pads are banned. Without a ban it is `token`."""


def guided_logits(model: Denoiser, states: list[Tensor], chunk: slice, w: float) -> Tensor:
    """Return the logits of a chunk of slots. A second view in `states` applies classifier-free guidance."""
    if len(states) == 1:
        return model.head(states[0][chunk])
    conditional, unconditional = (model.head(view[chunk]) for view in states)
    return unconditional + (w + 1) * (conditional - unconditional)


def propose(
    logits: Tensor,
    places: Tensor,
    uniform: Callable[..., Tensor],
    order: Callable[[Slots], Tensor],
    settings: SamplerSettings,
    spec: ModelSpec,
    banned: Sequence[int] = (),
) -> Proposal:
    """`logits` [N, V] are overwritten. `uniform(stream)` gives each slot's keyed draw."""
    if settings.logits_eos_inf:
        logits[:, spec.tokens.eos] = -torch.inf
    ranked = logits
    if settings.decoder == "void":
        # On LLaDA the pads stay in the denominator, so a slot that wants one scores near 0 and goes last.
        ranked = logits.clone()
        if spec.family.ranks_as_it_draws:
            ranked[:, list(banned)] = -torch.inf
    logits[:, spec.tokens.mask] = -torch.inf
    if banned:
        unbanned_token = logits.max(dim=-1).indices
        logits[:, list(banned)] = -torch.inf
    if settings.temperature:
        drawn_from = truncate(temper(logits, settings.temperature), settings).softmax(dim=-1)
        token = draw(drawn_from, uniform(Stream.TOKEN))
    else:
        drawn_from = logits.softmax(dim=-1)
        token = logits.max(dim=-1).indices

    is_unchanged = ranked is logits and not settings.confidence_eos_eot_inf
    if is_unchanged and _ranks_by_what_is_drawn_from(settings, spec):
        p = drawn_from
    else:
        ranked = temper(ranked, settings.rank_temperature or 1)
        if settings.confidence_eos_eot_inf:
            ranked[:, list(spec.tokens.stops)] = -torch.inf
        p = (truncate(ranked, settings) if spec.family.ranks_as_it_draws else ranked).softmax(dim=-1)
    confidence = _at(p, token)
    score = order(Slots(p, confidence, places, lambda: uniform(Stream.ORDER).float()))
    is_score = isinstance(score, Tensor) and score.shape == places.shape and score.is_floating_point()
    require(is_score, f"--alg {settings.alg} must return a tensor with one float for each slot.")
    if t := settings.alg_temp:
        # The top k of score / t under Gumbel noise are k draws without replacement. No factor is above 1, so that
        # nothing overflows.
        gumbel = -(-uniform(Stream.ORDER, 1).log()).log().float()
        score = score * min(1, 1 / t) + gumbel * min(1, t)
    if settings.confidence_eos_eot_inf:
        is_stop = torch.isin(token, token.new_tensor(spec.tokens.stops))
        score = score.masked_fill(is_stop, torch.finfo(score.dtype).min)
    log_prob = _at(drawn_from, token).log()
    entropy = torch.zeros_like(score) if settings.entropy_bound is None else torch.special.entr(p).sum(dim=-1)
    return Proposal(token, log_prob, confidence, score, entropy, unbanned_token if banned else token)


def _ranks_by_what_is_drawn_from(settings: SamplerSettings, spec: ModelSpec) -> bool:
    is_truncated = bool(settings.top_p or settings.top_k)
    is_cut_alike = not is_truncated or spec.family.ranks_as_it_draws == bool(settings.temperature)
    return is_cut_alike and settings.rank_temperature == (settings.temperature or 1)


def temper(logits: Tensor, temperature: float) -> Tensor:
    """Beyond these bounds float32 would overflow, and the distribution has long stopped changing."""
    return logits / min(max(temperature, 1e-30), 1e30)


def truncate(logits: Tensor, settings: SamplerSettings) -> Tensor:
    """Apply top-p, which keeps the token that crosses p, and then top-k, which keeps ties."""
    if settings.top_p is not None and settings.top_p < 1:
        logits = _nucleus(logits, settings.top_p)
    if settings.top_k is not None:
        least = logits.topk(min(settings.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    return logits


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Sorting a whole vocabulary is slow, and only a slot whose likeliest tokens hold too little needs it."""
    if logits.shape[-1] <= NUCLEUS_CANDIDATES:
        return _keep_mass(logits, *logits.sort(dim=-1, descending=True), top_p)[0]
    kept, mass = _keep_mass(logits, *logits.topk(NUCLEUS_CANDIDATES), top_p)
    if len(flat := (mass <= top_p).nonzero()[:, 0]):
        kept[flat] = _keep_mass(logits[flat], *logits[flat].sort(dim=-1, descending=True), top_p)[0]
    return kept


def _keep_mass(logits: Tensor, best: Tensor, index: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Return the logits of the `best` tokens up to `top_p`, with -inf elsewhere, and the mass [N] of `best`."""
    mass = (best - logits.logsumexp(dim=-1, keepdim=True)).exp().cumsum(dim=-1)
    beyond = F.pad(mass[:, :-1] > top_p, (1, 0))
    kept = torch.full_like(logits, -torch.inf).scatter_(-1, index, best.masked_fill(beyond, -torch.inf))
    return kept, mass[:, -1]


def draw(p: Tensor, u: Tensor) -> Tensor:
    """Invert the cumulative distribution: one random number a slot, where Gumbel noise needs V of them."""
    cumulative = p.cumsum(dim=-1, dtype=u.dtype)
    token = torch.searchsorted(cumulative, u[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return token.clamp(max=p.shape[-1] - 1)


def choose(proposal: Proposal, slots: Tensor, count: Tensor, settings: SamplerSettings) -> Tensor:
    """Choose each row's `count` best slots, all that pass the threshold, and all within the entropy bound."""
    score = proposal.score.nan_to_num().masked_fill(~slots, -torch.inf)
    order = score.argsort(dim=1, descending=True, stable=True)
    taken = torch.arange(slots.shape[1], device=slots.device) < count[:, None]
    if settings.entropy_bound is not None:
        taken |= entropy_beyond_largest(proposal.entropy.gather(1, order)) <= settings.entropy_bound
    chosen = torch.empty_like(slots).scatter_(1, order, taken)
    if settings.threshold is not None:
        chosen |= proposal.confidence >= settings.threshold
    return slots & chosen


def entropy_beyond_largest(H: Tensor) -> Tensor:
    """Return sum(H_1..H_k) - max(H_1..H_k) [B, L] for each k, summed so that nothing cancels."""
    largest_before = F.pad(H.cummax(dim=1).values[:, :-1], (1, 0))
    return H.minimum(largest_before).cumsum(dim=1)


def _at(p: Tensor, token: Tensor) -> Tensor:
    return p.gather(-1, token[:, None])[:, 0]
