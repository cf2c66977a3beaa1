"""These are the analyses of <eos> overflow in arXiv 2510.03680. The early share is in `core/overflow.py`.

Departure: the paper's choice of K looks at the first 20 steps, in which a model that overflows reveals no
content, so here it is the first 20 steps that reveal any.
"""

import math
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.method.any_order.attention import one_pass
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser

EARLY_STEPS = 20
PAPER_PAD_NUMS = (1, 3, 7, 20)


@torch.no_grad()
def p_eos(model: Denoiser, prompt: list[int], canvases: Tensor, slots: slice, any_order: bool) -> list[float]:
    """Return the probability of an end token at the `slots` of each of `canvases` [B, G], row after row."""
    steps = (canvases == model.spec.tokens.mask).long()  # what is revealed came a step before the rest
    rows = Trajectories.of([prompt] * len(canvases), canvases.tolist(), steps.tolist()).to(model.device)
    is_probed = torch.zeros_like(rows.x, dtype=torch.bool)
    is_probed[:, slots] = True
    if any_order:
        hidden = one_pass(model, rows, is_probed)
    else:
        hidden = model.hidden(torch.cat([rows.prompt, rows.x], 1), torch.cat([~rows.in_prompt, is_probed], 1))
    probabilities = []
    for chunk in model.chunks(len(hidden)):
        logits = model.head(hidden[chunk])
        logits[:, model.spec.tokens.mask] = -torch.inf  # as in the sampler
        probabilities += logits.softmax(dim=-1)[:, list(model.spec.tokens.stops)].sum(dim=-1).tolist()
    return probabilities


def prior(model: Denoiser, prompt: list[int], gen_length: int, any_order: bool = False) -> list[float]:
    """Return p(x_i = <eos>) at each slot i of an all-mask canvas."""
    return p_eos(model, prompt, torch.full((1, gen_length), model.spec.tokens.mask), slice(None), any_order)


def cascade(
    model: Denoiser, prompt: list[int], i: int, distances: list[int], gen_length: int, any_order: bool = False
) -> list[float]:
    """Return p(x_i = <eos>) with nothing revealed, and after it p(x_i = <eos> | x_(i+k) = <eos>) for each k."""
    canvases = torch.full((1 + len(distances), gen_length), model.spec.tokens.mask)
    canvases[range(1, len(canvases)), [i + k for k in distances]] = model.spec.tokens.eos
    return [p_eos(model, prompt, canvas[None], slice(i, i + 1), any_order)[0] for canvas in canvases]


def choice_of_k(answers: Iterable[Generation], pads: Collection[int]) -> dict[str, Any]:
    """Describe the probabilities with which the answers' first content tokens were revealed.

    A pad of unknown phase has probability 1/K, and is revealed before any content that is less sure.
    """
    confidences = []
    for answer in answers:
        content = [slot for slot, token in enumerate(answer.output_ids) if token not in pads]
        steps = sorted({answer.reveal_step[slot] for slot in content})[:EARLY_STEPS]
        confidences += [math.exp(answer.log_probs[i]) for i in content if answer.reveal_step[i] in steps]
    if not confidences:
        return {"n": 0, "percentiles": [], "share_below": {}}
    return {
        "n": len(confidences),
        "percentiles": torch.tensor(confidences).quantile(torch.linspace(0, 1, 101)).tolist(),
        "share_below": {str(K): fmean(p < 1 / K for p in confidences) for K in PAPER_PAD_NUMS},
    }
