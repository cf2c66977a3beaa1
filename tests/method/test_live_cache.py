"""--cache live, against whole passes into which the stored keys and values are put."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from sampler_tools import PROMPTS, decode

from helpers import families, load
from rainbow_padding import Padding
from rainbow_padding.method.sampler import predict


class Substituting:
    """One layer of a whole pass: the columns that are not `fresh` keep their old keys and values."""

    old = None

    def update(self, k, v):
        if self.old:
            k, v = (
                torch.where(self.fresh[:, None], new, old) for new, old in zip((k, v), self.old, strict=True)
            )
        self.old = k, v
        return k, v


def plain_decode(model, prompt, L, block_length, live, between, cfg_scale):
    """One token a pass. Returns the canvas, its log-probabilities, and the tokens that a real cache would feed."""
    mask = model.spec.tokens.mask
    P = len(prompt)
    x = torch.tensor(prompt + [mask] * L)
    log_probs = [0.0] * L
    fed = 0
    column = torch.arange(P + L)
    caches = [SimpleNamespace(layers=defaultdict(Substituting)) for _ in range(2)]
    for step in range(L):
        block = step // block_length * block_length
        in_block = (column >= P + block) & (column < P + block + block_length)
        fresh = (column >= P - live) & (column < P) | in_block | (column == P + block - 1) & model.shifted
        if step == block:
            fresh = column >= (0 if block % between == 0 else P - live)
        slots = (x == mask) & in_block
        views = []
        for cache, tokens in zip(caches, (x, x.masked_fill(column < P, mask)), strict=True):
            for layer in cache.layers.values():
                layer.fresh = fresh
            views.append(model(tokens[None], slots[None], cache=cache))
        logits = views[1] + (cfg_scale + 1) * (views[0] - views[1])
        best = logits.index_fill(1, torch.tensor(mask), -torch.inf).log_softmax(dim=-1).max(dim=1)
        choice = best.values.argmax()
        at = slots.nonzero()[choice, 0]
        x[at] = best.indices[choice]
        log_probs[at - P] = float(best.values[choice])
        fed += int(fresh.sum()) * (2 if cfg_scale else 1)
    return x[P:].tolist(), log_probs, fed


@families
@pytest.mark.parametrize("cfg_scale", [0.0, 0.5])
def test_a_ragged_batch_equals_whole_passes_with_the_stored_keys_put_in(folder, cfg_scale, monkeypatch):
    monkeypatch.setattr(predict, "SLOTS_BETWEEN_WHOLE_PASSES", 8)
    model = load(folder)
    flags = {"gen_length": 14, "block_length": 4, "live_length": 4, "cfg_scale": cfg_scale}
    answers = decode(model, cache="live", threshold=1.0, full_trace=True, batch_size=3, **flags)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        canvas, log_probs, fed = plain_decode(model, prompt, 14, 4, 4, 8, cfg_scale)
        assert (answer.canvas, answer.tokens_processed) == (canvas, fed)
        assert answer.log_probs == pytest.approx(log_probs, abs=1e-3)


@families
@pytest.mark.parametrize(
    "flags", [{}, {"steps": 5, "cfg_scale": 1.0}, {"threshold": 0.3, "temperature": 1.0, "start_length": 4}]
)
def test_with_the_whole_prompt_live_and_one_block_the_text_is_the_uncached_text(folder, flags):
    model = load(folder)
    live, plain = (decode(model, gen_length=12, cache=cache, **flags) for cache in ("live", "none"))
    assert [(row.canvas, row.reveal_step) for row in live] == [(row.canvas, row.reveal_step) for row in plain]


@families
def test_rows_that_grow_and_enter_blocks_at_their_own_pace_equal_rows_alone(folder, monkeypatch):
    monkeypatch.setattr(predict, "SLOTS_BETWEEN_WHOLE_PASSES", 8)
    model = load(folder)
    padding = Padding(model.spec.tokens.eos, model.spec.tokens.free[:3])
    flags = {
        "fast": True,
        "threshold": 0.3,
        "gen_length": 24,
        "start_length": 6,
        "block_length": 4,
        "live_length": 3,
    }
    together, alone = (decode(model, padding=padding, batch_size=size, **flags) for size in (4, 1))
    assert len({answer.forward_passes for answer in alone}) > 1
    assert [(row.canvas, row.tokens_processed) for row in together] == [
        (row.canvas, row.tokens_processed) for row in alone
    ]


def test_fast_is_live_unless_a_flag_or_a_masked_lm_says_otherwise(masked_lm):
    model = load(masked_lm)
    flags = {"gen_length": 8, "fast": True}
    assert decode(model, [[20, 21]], **flags) == decode(model, [[20, 21]], cache="none", **flags)
