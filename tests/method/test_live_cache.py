"""--cache live, against whole passes into which the stored keys and values are put."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from sampler_tools import PROMPTS, decode

from helpers import LLADA, families, load
from rainbow_padding import Padding, UserError
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.method.sampler import predict
from rainbow_padding.method.sampler.question import QuestionFinder
from rainbow_padding.method.sampler.settings import SamplerSettings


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


LONG_QUESTION = "A farmer has 12 hens.\n\nNote: each lays 3 eggs. " * 12 + "How many eggs?"
EXAMPLES = "Question: Is 1 odd?\nAnswer: Yes.\n\nQuestion: Is 2 odd?\nAnswer: No"
LAST_EXAMPLE = f"\n\nQuestion: {LONG_QUESTION}\nAnswer:"


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def frozen_text(encoder, prompt):
    return encoder.decode(prompt[: len(prompt) - QuestionFinder(encoder).question_length(prompt)])


@families
def test_only_what_comes_before_the_question_is_frozen(folder):
    encoder = ChatEncoder(load(folder).spec)
    assert "farmer" not in frozen_text(encoder, encoder.prompt(chat(LONG_QUESTION)))
    assert frozen_text(encoder, encoder.prompt(chat("Hi", "Hello", LONG_QUESTION))).endswith("Hello")
    assert frozen_text(encoder, encoder.prompt(chat(EXAMPLES + LAST_EXAMPLE))).endswith(EXAMPLES)
    assert frozen_text(encoder, encoder.text(EXAMPLES + LAST_EXAMPLE)) == EXAMPLES
    quoted_chat = encoder.decode(encoder.prompt(chat("farmer", "Hello", "Hi")), keep_special=True)
    for text in (
        LONG_QUESTION,
        f"farmer {LONG_QUESTION}\nAnswer:",
        "farmer\n```\na\n```\n\nb\n```",
        f"farmer {quoted_chat}",
        "Q: Who is the farmer?\nA: Ann\nB: Bob\n\nHint: he is tall.\nA:",
    ):
        assert frozen_text(encoder, encoder.text(text)) == ""
        assert "farmer" not in frozen_text(encoder, encoder.prompt(chat(text)))


@families
def test_a_long_question_gets_the_uncached_text(folder):
    model = load(folder)
    prompts = [ChatEncoder(model.spec).prompt(chat(LONG_QUESTION[start:])) for start in (0, 40)]
    assert min(map(len, prompts)) > 128

    def log_probs(**flags):
        return [p for answer in decode(model, prompts, gen_length=8, **flags) for p in answer.log_probs]

    assert log_probs(cache="live") == pytest.approx(log_probs(), abs=1e-3)
    assert log_probs(cache="live", live_length=128) != pytest.approx(log_probs(), abs=1e-3)


def test_fast_does_no_filling_when_the_padding_is_unknown():
    spec = load(LLADA).spec
    unknown = SimpleNamespace(is_known=False, is_cycle=False, is_void=False)
    settings = SamplerSettings(fast=True).for_model(spec, unknown)
    assert (settings.fill_tail, settings.start_length, settings.threshold) == (False, 128, 0.9)
    assert settings.for_model(spec, unknown) == settings
    for flags in ({"fill_tail": True}, {"start_length": 32}):
        with pytest.raises(UserError, match="--pad_num"):
            SamplerSettings(**flags).for_model(spec, unknown)


def test_fast_is_live_unless_a_flag_or_a_masked_lm_says_otherwise(masked_lm):
    model = load(masked_lm)
    flags = {"gen_length": 8, "fast": True}
    assert decode(model, [[20, 21]], **flags) == decode(model, [[20, 21]], cache="none", **flags)
