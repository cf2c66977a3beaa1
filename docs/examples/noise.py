"""Ways to mask and weigh a step's rows: rainbow sft --noise noise.py:mirrored"""

from dataclasses import replace

import torch


def stratified(rows):
    """The step's mask rates are spread evenly, instead of drawn one by one."""
    rank = rows.row_uniform(0).argsort(dim=0).argsort(dim=0)
    p = 0.001 + 0.999 * (rank + rows.row_uniform(1)) / len(rows)
    return replace(rows, p=p, masked=rows.slot_uniform() < p)


def mirrored(rows):
    """Each row comes twice, with masks that overlap as little as they can."""
    u = rows.slot_uniform()
    twice = rows[torch.arange(len(rows)).repeat(2)]
    return replace(twice, masked=torch.cat([u < rows.p, u > 1 - rows.p]))


def light_pads(rows):
    """A pad counts a tenth of a word."""
    return replace(rows, factor=torch.where(rows.tail > 0, 0.1, 1))


def any_pad(rows):
    """Nothing is spent on the cycle's phase."""
    return replace(rows, any_pad=rows.tail > 0)


def thinned(rows):
    """After one cycle of 7, a quarter of the pads stand for all, at their true positions."""
    far = rows.tail > 7
    return replace(rows, visible=rows.visible & ~(far & (rows.slot_uniform(1) > 0.25)), factor=1 + 3 * far)


def hidden_tail(rows):
    """<eos> and the pads are always masked, so that none gives the answer's length away."""
    tail = rows.tail >= 0
    return replace(rows, masked=rows.masked | tail, p=torch.where(tail, 1, rows.p))


def masked_suffix(rows):
    """Half of the rows are also masked from a random word on, as they are while blocks fill from the left."""
    words = rows.answer & (rows.tail <= 0)
    cut = rows.row_uniform(2) * words.sum(dim=1, keepdim=True)
    suffix = (rows.answer.cumsum(dim=1) > cut) & (rows.row_uniform(3) < 0.5)
    return replace(rows, masked=rows.masked | suffix, p=torch.where(suffix, 1, rows.p))


def next_to_text(rows):
    """A word whose left neighbour is masked too counts a tenth: a decoder seldom reveals one."""
    is_far = rows.masked.roll(1, dims=1) & (rows.tail < 0)
    return replace(rows, factor=torch.where(is_far, 0.1, 1))
