"""VoidPadding's decoder chooses a canvas (VoidExpansion, arXiv 2606.17999) once, before anything is revealed.

Departures from its release: each row gets its own length, as if the batch were 1; the probes count as passes; and v,
its one pad, stands for all the pads of the scheme.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.predict import Predictor

WINDOW = 16
"""This many slots at the canvas's end are read. It is the paper's w."""


def choose_canvas(batch: Batch, predictor: Predictor, pads: Sequence[int]) -> None:
    """Give each all-mask row the first length, in whole blocks, at whose end the model expects nothing but pads."""
    settings = predictor.settings
    model = predictor.model
    assert settings.void_limits
    c_max, g_min = settings.void_limits
    b = settings.slots_per_block
    longest = settings.gen_length // b * b
    rows = torch.arange(len(batch), device=batch.size.device)
    for L in range(min(math.ceil(settings.slots_at_start / b) * b, longest), longest + 1, b):
        batch.size[rows] = L
        batch.end[rows] = L
        batch.passes[rows] += 1
        batch.tokens_processed[rows] += batch.prompt_length[rows] + L
        window = ((batch.slot < L) & (batch.slot >= L - WINDOW)).expand(len(rows), -1)
        states = predictor.run(batch[rows], window, hide_prompt=False)
        shares = [_pad_and_content(model.head(states[chunk]), pads) for chunk in model.chunks(len(states))]
        V, C = torch.cat(shares).view(len(rows), -1, 2).mean(dim=1).unbind(dim=1)
        rows = rows[(c_max < C) | (g_min > V - C)]
        if not len(rows):
            return


def _pad_and_content(logits: Tensor, pads: Sequence[int]) -> Tensor:
    """Return [N, 2]: the probability of the pads together, and that of the likeliest other token."""
    p = logits.softmax(dim=-1)
    pads = list(set(pads))
    V = p[:, pads].sum(dim=-1)
    p[:, pads] = 0
    return torch.stack([V, p.amax(dim=-1)], dim=-1)
