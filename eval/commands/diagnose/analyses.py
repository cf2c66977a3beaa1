"""The analyses of <eos> overflow in arXiv 2510.03680, and a verdict drawn from them.

Departures: the paper's choice of K looks at the first 20 steps, in which a model that overflows reveals no
content, so here it is the first 20 steps that reveal some. The verdict's rule is this project's own.
"""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from rainbow_padding.eval.core.intervals import Interval
from rainbow_padding.method.sampler.loop import Generation, Prompts
from rainbow_padding.models.denoiser import Denoiser

EARLY_STEPS = 20
PAPER_PAD_NUMS = (1, 3, 7, 20)
MATERIAL_SHRINK = 0.1
MOST = 0.5

Verdict = Literal["overflow", "at risk", "no overflow", "inconclusive"]


@torch.no_grad()
def p_eos(model: Denoiser, prompt: Sequence[int], canvases: Tensor, slots: Tensor) -> Tensor:
    """[N] the probability of an end token at the true entries of `slots` [B, G], on `canvases` [B, G]."""
    prefix = torch.tensor(prompt).expand(len(canvases), -1)
    tokens = torch.cat([prefix, canvases], dim=1).to(model.device)
    asked = torch.cat([torch.zeros_like(prefix, dtype=torch.bool), slots], dim=1).to(model.device)
    hidden, parts = model.hidden(tokens, asked), []
    for chunk in model.chunks(len(hidden)):
        logits = model.head(hidden[chunk])
        logits[:, model.spec.tokens.mask] = -torch.inf  # as in the sampler
        parts.append(logits.softmax(dim=-1)[:, list(model.spec.tokens.stops)].sum(dim=-1))
    return torch.cat(parts).cpu()


def prior(model: Denoiser, prompts: Prompts, gen_length: int) -> list[float]:
    """p(x_i = <eos>) at each slot i of an all-mask canvas, as a mean over the prompts."""
    blank = torch.full((1, gen_length), model.spec.tokens.mask)
    rows = [p_eos(model, prompt, blank, torch.ones_like(blank, dtype=torch.bool)) for prompt in prompts]
    return torch.stack(rows).mean(dim=0).tolist()


def cascade(
    model: Denoiser, prompts: Prompts, slots: Sequence[int], gen_length: int, batch_size: int
) -> dict[str, Any]:
    """p(x_i = <eos> | x_(i+k) = <eos>) against k, and with nothing revealed. `slots` has each prompt's i."""
    tokens, room = model.spec.tokens, gen_length - 1 - max(slots)
    distances, rows = [2**power for power in range(room.bit_length())], []
    for prompt, i in zip(prompts, slots, strict=True):
        canvases = torch.full((1 + len(distances), gen_length), tokens.mask)
        canvases[range(1, len(canvases)), [i + k for k in distances]] = tokens.eos
        asked = torch.arange(gen_length) == i
        parts = [p_eos(model, prompt, some, asked.expand_as(some)) for some in canvases.split(batch_size)]
        rows.append(torch.cat(parts))
    unconditional, *conditional = torch.stack(rows).mean(dim=0).tolist()
    return {"slots": list(slots), "k": distances, "p_eos": conditional, "unconditional": unconditional}


def early_share(answers: Sequence[Generation], stops: Collection[int], steps: int, ban_pads: bool) -> float:
    """The share of <eos> among the tokens revealed in the first half of the steps.

    Under a ban, the steps after the text is final do not count: they fill the tail with second choices.
    """
    early: list[bool] = []
    for answer in answers:
        last = max(answer.reveal_step[: answer.length + 1]) if ban_pads else steps
        revealed = zip(answer.canvas, answer.reveal_step, strict=True)
        early += [token in stops for token, step in revealed if step < steps / 2 and step <= last]
    return fmean(early) if early else 0.0


def early_confidences(answer: Generation, pads: Collection[int]) -> list[float]:
    """The probabilities with which the answer's first content tokens were revealed."""
    content = [slot for slot, token in enumerate(answer.output_ids) if token not in pads]
    steps = sorted({answer.reveal_step[slot] for slot in content})[:EARLY_STEPS]
    return [math.exp(answer.log_probs[slot]) for slot in content if answer.reveal_step[slot] in steps]


def choice_of_k(confidences: Sequence[float]) -> dict[str, Any]:
    """A pad of unknown phase has probability 1/K, and is revealed before any content that is less sure."""
    if not confidences:
        return {"n": 0, "percentiles": [], "share_below": {}}
    levels = torch.linspace(0, 1, 101)
    return {
        "n": len(confidences),
        "percentiles": torch.tensor(confidences).quantile(levels).tolist(),
        "share_below": {str(K): fmean(p < 1 / K for p in confidences) for K in PAPER_PAD_NUMS},
    }


def judge(short: dict[str, Any], long: dict[str, Any], change: Interval) -> tuple[Verdict, str]:
    """The verdict and its reason, from the shortest and the longest canvas and the paired change in length.

    More room is no reason to write less, so answers that shrink are the fault itself. <eos> that is revealed
    first is its cause, which can be there before any harm shows.
    """
    before, after, far = short["mean_length"], long["mean_length"], long["gen_length"]
    lengths = (
        f"from {before:.1f} to {after:.1f} tokens as the canvas grows from {short['gen_length']} to {far}"
    )
    early = f"<eos> is {long['early_share']:.0%} of the tokens revealed early"
    is_material = after < (1 - MATERIAL_SHRINK) * before
    if is_material and change["high"] is not None and change["high"] < 0:
        return "overflow", f"answers shrink {lengths}, and {early}"
    if long["empty_share"] >= MOST and long["early_share"] >= MOST:
        return (
            "overflow",
            f"{long['empty_share']:.0%} of the answers on a canvas of {far} are empty, and {early}",
        )
    if long["early_share"] >= MOST:
        return "at risk", f"{early}, but answers do not clearly shrink: they go {lengths}"
    if long["empty_share"] >= MOST:
        return "inconclusive", f"most answers on a canvas of {far} are empty, yet {early}"
    if long["out_of_canvas_share"] >= MOST:
        return (
            "inconclusive",
            f"most answers do not end within {far} tokens; try longer canvases or a tuned model",
        )
    if is_material:
        return "inconclusive", f"answers shrink {lengths}, which is within noise; try more prompts"
    return "no overflow", f"answers go {lengths}, and {early}"
