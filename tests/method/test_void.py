"""VoidPadding's released decoder and canvas, against a plain decoder that is written from its rules."""

import pytest
import torch
from sampler_tools import PROMPTS, Scripted, decode, logits

from helpers import DREAM, families, load
from rainbow_padding import Padding, PaddingCollator


def probabilities(model, prompt, canvas, without=()):
    x = torch.tensor([prompt + canvas])
    scores = model(x, torch.arange(x.shape[1])[None] >= len(prompt))
    scores[:, list(without)] = -torch.inf
    return scores.softmax(dim=-1)


def plain_length(model, prompt, v, lengths, c_max, g_min):
    for probes, L in enumerate(lengths, start=1):
        p = probabilities(model, prompt, [model.spec.tokens.mask] * L)[-16:]
        V = p[:, v].mean()
        C = p.index_fill(1, torch.tensor(v), 0).amax(dim=1).mean()
        if c_max >= C and g_min <= V - C:
            return L, probes
    return L, probes


def plain_decode(model, prompt, v, L, block_length, threshold):
    """Returns the canvas and the passes. One token a step at least, and all that pass the threshold."""
    tokens = model.spec.tokens
    is_dream = model.shifted
    canvas = [tokens.mask] * L
    passes = 0
    while tokens.mask in (canvas[: canvas.index(tokens.eos)] if tokens.eos in canvas else canvas):
        p = probabilities(model, prompt, canvas, without=[v] * is_dream)
        best = p.index_fill(1, torch.tensor([v, tokens.mask]), 0).max(dim=1)
        end = (canvas.index(tokens.mask) // block_length + 1) * block_length
        open_slots = [slot for slot in range(end) if canvas[slot] == tokens.mask]
        first = max(open_slots, key=lambda slot: best.values[slot])
        for slot in open_slots:
            if slot == first or best.values[slot] >= threshold:
                canvas[slot] = int(best.indices[slot])
        passes += 1
    return canvas, passes


def with_likely_ends(folder):
    """A random model that often wants its pad or <eos>, since their rows are those of its favourite tokens."""
    model = load(folder)
    (answer,) = decode(model, PROMPTS[1:2], gen_length=24, full_trace=True)
    favourites = torch.tensor(answer.canvas).bincount().argsort(descending=True, stable=True)
    head = model.network.part("head").weight
    v = model.spec.tokens.free[0]
    head[[v, model.spec.tokens.eos]] = head[favourites[:2]] * torch.tensor([[1.3], [1.05]])
    return model, v, Padding(model.spec.tokens.eos, [v], "void")


@families
@pytest.mark.parametrize("threshold", [1.0, 0.3])
def test_the_ban_its_scores_and_the_stop(folder, threshold):
    model, v, padding = with_likely_ends(folder)
    flags = {"gen_length": 16, "block_length": 8, "threshold": threshold}
    answers = decode(model, padding=padding, decoder="void", **flags)
    plain = [plain_decode(model, prompt, v, 16, 8, threshold) for prompt in PROMPTS]
    assert [(answer.canvas, answer.forward_passes) for answer in answers] == plain
    assert [answer.canvas for answer in decode(model, padding=padding, **flags)] != [
        answer for answer, _ in plain
    ]


@families
def test_each_row_takes_the_first_canvas_that_passes_and_counts_its_probes(folder):
    model, v, padding = with_likely_ends(folder)
    first = [probabilities(model, prompt, [model.spec.tokens.mask] * 8) for prompt in PROMPTS]
    contents = sorted(float(p.index_fill(1, torch.tensor(v), 0).amax(dim=1).mean()) for p in first)
    limits = sum(contents[1:3]) / 2, -1.0  # two prompts accept the first length
    flags = {"gen_length": 30, "start_length": 5, "block_length": 8, "threshold": 1.0, "void_limits": limits}
    answers = decode(model, padding=padding, decoder="void", **flags)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        L, probes = plain_length(model, prompt, v, (8, 16, 24), *limits)
        canvas, passes = plain_decode(model, prompt, v, L, 8, 1.0)
        assert (answer.canvas, answer.forward_passes) == (canvas, passes + probes)
    assert len({len(answer.canvas) for answer in answers}) > 1


@pytest.mark.parametrize(("pads", "length"), [((480,), 96), ((480, 481, 482), 96), ((), 96), ((483,), 128)])
def test_dreams_default_limits_read_all_of_a_schemes_pads(pads, length):
    tail = pads if pads != (483,) else (480,)  # a model that pads with another token never passes
    tail = tail or (456,)

    def script(_, slot, __):
        return logits(
            {70: 1.0}
            if slot < 70
            else {456: 1.0}
            if slot == 70
            else {71: 0.01} | dict.fromkeys(tail, 1 / len(tail))
        )

    flags = {"gen_length": 140, "start_length": 64, "decoder": "void", "threshold": 0.9}
    (answer,) = decode(Scripted(script, DREAM), [[1]], Padding(456, pads), **flags)
    assert (len(answer.canvas), answer.length) == (length, 70)


def test_voids_canvas_ends_one_slot_after_the_longest_row():
    rows = [{"input_ids": [5] * n, "prompt_length": 1} for n in (2, 4)]
    batch = PaddingCollator(Padding(0, [9], "void"), canvas="void")(rows)
    assert batch["input_ids"].tolist() == [[5, 5, 0, 9, 9], [5, 5, 5, 5, 0]]
