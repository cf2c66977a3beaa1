"""What the reference cases leave open: batching, odd sizes, sampling and the shortcuts."""

import itertools
from functools import partialmethod

import pytest
import torch
from sampler_tools import PROMPTS, Scripted, decode, logits

from helpers import DREAM, LLADA, families, load
from rainbow_padding import Padding, UserError, generate
from rainbow_padding.commands.generate import draw
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.orders import ORDERS
from rainbow_padding.method.sampler.schedule import Schedule
from rainbow_padding.method.sampler.score import truncate
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch
from rainbow_padding.models.backbone import Block
from rainbow_padding.models.families import FAMILIES

PADDING = Padding(449, (452, 453, 454))


def answering(length, slot, canvas):
    """Writes `length` tokens, or as many as leave room for a tail; less sure the further right."""
    tokens = [70] * min(length, canvas - PADDING.min_tail_length) + PADDING.tail(canvas)
    sure = 0.8 - slot / 4000
    return logits({tokens[min(slot, canvas - 1)]: sure, 71: 1 - sure})


@families
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"steps": 7, "block_length": 5, "cfg_scale": 1.0},
        {"temperature": 1.0, "top_p": 0.9, "alg": "random"},
        {"temperature": 0.5, "alg": "origin", "steps": 9},
        {"alg": "margin", "alg_temp": 0.3},
        {"cache": "prefix", "block_length": 5, "threshold": 0.4, "cfg_scale": 0.5},
        {"cache": "dual", "block_length": 5, "steps": 12},
        {"fast": True, "cache": "dual", "block_length": 4, "start_length": 6, "threshold": 0.4},
    ],
    ids=str,
)
def test_batched_decoding_matches_single(folder, flags):
    model = load(folder)
    model.network.part("head").weight[model.spec.tokens.eos] *= 2.5  # so that rows end at different times
    single, *batched = (decode(model, gen_length=18, batch_size=size, **flags) for size in (1, 2, 5))
    assert (
        len({answer.forward_passes for answer in single}) > 1 or len({answer.length for answer in single}) > 1
    )
    for answers in batched:
        for answer, other in zip(single, answers, strict=True):
            for name in ("canvas", "reveal_step", "forward_passes", "tokens_processed"):
                assert getattr(answer, name) == getattr(other, name)


@families
@pytest.mark.parametrize("cache", ["none", "dual"])
def test_any_length_block_and_step_count(folder, cache):
    model = load(folder)
    for length, block, steps in itertools.product((1, 7), (1, 3, 9), (1, 4, 11)):
        flags = {
            "gen_length": length,
            "block_length": block,
            "steps": steps,
            "cache": cache,
            "full_trace": True,
        }
        (answer,) = decode(model, PROMPTS[:1], **flags)
        assert len(answer.canvas) == length and model.spec.tokens.mask not in answer.canvas
        assert answer.forward_passes == max(steps, -(-length // block))
        blocks = [answer.reveal_step[start : start + block] for start in range(0, length, block)]
        assert all(max(left) < min(right) for left, right in itertools.pairwise(blocks))


def test_the_text_holds_no_mask_or_pad():
    script = {0: {472: 0.9, 32: 0.1}, 1: {453: 1.0}, 2: {33: 1.0}, 3: {500: 1.0}, 4: {484: 1.0}}
    (answer,) = decode(
        Scripted(lambda _, slot, __: logits(script.get(slot, {34: 1.0}))), [[1]], PADDING, gen_length=7
    )
    assert (answer.text, answer.output_ids, answer.pad_count, answer.ended) == (
        "AB",
        [32, 453, 33, 500],
        1,
        True,
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"temperature": 1.0}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [25 / 36.5, 9 / 36.5, 2.25 / 36.5, 0.25 / 36.5]),
        ({"temperature": 1.0, "top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1.0, "top_k": 3}, [10 / 19, 6 / 19, 3 / 19, 0]),
    ],
)
def test_tokens_follow_the_tempered_distribution(flags, expected):
    fixed = logits({0: 0.5, 1: 0.3, 2: 0.15, 3: 0.05})
    answers = decode(Scripted(lambda *_: fixed), [[1]] * 8, gen_length=500, steps=1, **flags)
    tokens = torch.tensor([answer.canvas for answer in answers])
    expected = torch.tensor(expected)
    torch.testing.assert_close(tokens.flatten().bincount(minlength=4) / 4000, expected, atol=0.025, rtol=0)
    torch.testing.assert_close(torch.tensor([answer.log_probs for answer in answers]), expected.log()[tokens])
    assert not torch.equal(tokens[0], tokens[1])


def test_origin_reveals_each_mask_with_probability_one_minus_s_over_t():
    settings = SamplerSettings(gen_length=100, steps=4, alg="origin")
    due = Schedule(settings, FAMILIES["dream"]).for_rows(torch.arange(100))
    times = torch.linspace(1, 1e-3, 5)
    hazard = torch.tensor([(due == step).sum() / (due >= step).sum() for step in range(3)])
    torch.testing.assert_close(hazard, 1 - times[1:4] / times[:3], atol=0.02, rtol=0)


def test_orders_ties_and_rank_temperature():
    model = Scripted(lambda _, slot, __: logits({1: 0.6 + slot / 20, 2: 0.4 - slot / 20}), DREAM)

    def order(**flags):
        return decode(model, [[1]], gen_length=4, steps=40, **flags)[0].reveal_step

    assert order() == sorted(order(), reverse=True)
    assert order(alg="left_to_right") == sorted(order())
    # Dream's published setting makes every slot tie; ranking at temperature 1 parts them again.
    assert order(temperature=0.1, top_p=0.9) == sorted(order())
    assert order(temperature=0.1, top_p=0.9, rank_temperature=1.0) == order()


def test_a_finished_row_hands_its_place_to_a_waiting_prompt():
    sizes = []
    sampler = Sampler(Scripted(answering), SamplerSettings(gen_length=40, batch_size=2), PADDING)
    answers = dict(sampler.stream([[29], [9], [9], [9]], watch=lambda batch: sizes.append(len(batch))))
    assert [answers[index].forward_passes for index in range(4)] == [30, 10, 10, 10]
    assert sizes == [2] * 30


def test_the_tail_is_filled_and_cropped_once_eos_is_placed():
    model = Scripted(lambda *where: logits({449: 1.0}) if where[1] == 5 else answering(*where))
    (answer,) = decode(model, [[5]], PADDING, gen_length=50, fill_tail=True)
    assert answer.canvas == [70] * 5 + PADDING.tail(45)
    assert answer.tokens_processed == 51 + 5 * (1 + 5 + PADDING.min_tail_length)


@pytest.mark.parametrize("block_length", [None, 8])
def test_the_canvas_grows_until_the_answer_fits(block_length):
    answers = decode(
        Scripted(answering),
        [[5], [20], [200]],
        PADDING,
        gen_length=50,
        start_length=16,
        block_length=block_length,
    )
    assert [(answer.length, len(answer.canvas)) for answer in answers] == [(5, 16), (20, 32), (46, 50)]


def test_the_live_canvas_colours_each_pad():
    text = draw([32, 472, 449, 452, 453], Sampler(load(LLADA), SamplerSettings(), PADDING))
    assert text.plain == "A·∎██"
    assert len({span.style for span in text.spans}) == 4


def test_bad_input_is_named():
    model = load(LLADA)
    with pytest.raises(UserError, match=r"Prompt 2 \(11 tokens\) plus the canvas \(1020\)"):
        decode(model, gen_length=1020)
    with pytest.raises(UserError, match="Prompt 1 has ids"):
        decode(model, [[512]])
    model.network.part("norm").weight.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        decode(model)


@families
def test_decoding_runs_every_hook_and_leaves_the_model_trainable(folder):
    model = load(folder).requires_grad_()
    calls = []
    q_proj = next(module for path, module in model.named_modules() if path.endswith("q_proj"))
    q_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    (before,) = generate(model, PROMPTS[1:2], gen_length=8, full_trace=True)
    assert len(calls) == before.forward_passes == 8
    model(torch.tensor([[1, 2]]), torch.ones(1, 2, dtype=torch.bool)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    assert generate(model, PROMPTS[1:2], gen_length=8, full_trace=True)[0].canvas != before.canvas


def test_compiled_blocks_share_their_graphs_and_keep_the_text(monkeypatch, request):
    request.addfinalizer(torch.compiler.reset)
    graphs = []
    monkeypatch.setattr(
        Block, "compile", partialmethod(Block.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    flags = {"gen_length": 12, "block_length": 4, "cache": "dual", "full_trace": True}
    compiled, eager = (decode(load(DREAM, compile=on), PROMPTS[1:2], **flags) for on in (True, False))
    assert compiled[0].canvas == eager[0].canvas
    assert 1 <= len(graphs) <= 3  # one for each kind of pass, not for each layer


def test_an_order_is_one_entry_in_the_table(monkeypatch):
    monkeypatch.setitem(ORDERS, "right_to_left", lambda slots: slots.place.float())
    (answer,) = decode(load(LLADA), PROMPTS[:1], gen_length=4, alg="right_to_left", full_trace=True)
    assert answer.reveal_step == [3, 2, 1, 0]


@pytest.mark.parametrize("flags", [{"threshold": 0.9}, {}])
def test_a_canvas_that_fills_with_pads_and_no_end_grows(flags):
    def script(_, slot, canvas):
        return answering(5, slot, canvas) if canvas > 32 else logits({452: 0.95, 70: 0.05})

    (answer,) = decode(Scripted(script), [[1]], PADDING, gen_length=96, start_length=16, **flags)
    assert (answer.output_ids, answer.ended, len(answer.canvas)) == ([70] * 5, True, 64)


def test_an_answer_that_is_followed_by_pads_did_not_run_out_of_canvas():
    model = Scripted(lambda _, slot, __: logits({70 if slot < 3 else 452: 1.0}))
    assert [decode(model, [[1]], PADDING, gen_length=n)[0].ended for n in (3, 8)] == [False, True]


@families
@pytest.mark.parametrize("name", ["alg_temp", "temperature"])
def test_a_vanishing_temperature_is_greedy_and_a_huge_one_ends(folder, name):
    model = load(folder)
    flags = {"gen_length": 6, "alg": "entropy", "rank_temperature": 1.0}
    greedy, tiny, _ = (decode(model, PROMPTS[:2], **flags, **{name: value}) for value in (0, 1e-50, 1e50))
    assert [answer.canvas for answer in tiny] == [answer.canvas for answer in greedy]
    assert decode(model, PROMPTS[:1], gen_length=2, **{name: 1e-7})


@pytest.mark.parametrize("name", ["steps", "gen_length", "cfg_scale"])
def test_an_absurd_size_is_refused_by_name(name):
    with pytest.raises(UserError, match=f"--{name} must be at most"):
        SamplerSettings(**{name: 10**12})


def test_the_entropy_bound_takes_the_longest_run_of_best_slots_that_it_allows():
    tops = [0.5, 0.999, 0.99, 0.9, 0.995, 0.6]  # entropies: 0.693, 0.008, 0.056, 0.325, 0.031, 0.673
    model = Scripted(lambda _, slot, __: logits({1: tops[slot], 2: 1 - tops[slot]}))

    def steps(**flags):
        return decode(model, [[1]], gen_length=6, **flags)[0].reveal_step

    assert steps(entropy_bound=0.0) == [5, 0, 2, 3, 1, 4]
    assert steps(entropy_bound=0.05) == [3, 0, 0, 1, 0, 2]
    assert steps(entropy_bound=0.1) == [2, 0, 0, 0, 0, 1]  # one unsure slot goes along with three sure ones
    assert steps(entropy_bound=100.0) == [0] * 6
    assert steps(entropy_bound=0.0, threshold=0.98) == [3, 0, 0, 1, 0, 2]


def test_deferred_pads_cost_no_pass():
    tail = PADDING.tail(13)
    model = Scripted(
        lambda _, slot, __: logits(
            {70: 0.4, 71: 0.3, 72: 0.3} if slot < 3 else {tail[slot - 3]: 0.8, 70: 0.2}
        )
    )
    plain, deferred = (decode(model, [[1]], PADDING, gen_length=16, defer_pads=on)[0] for on in (False, True))
    assert (plain.text, plain.forward_passes, deferred.forward_passes) == (deferred.text, 16, 4)


def test_top_p_over_a_large_vocabulary_equals_a_full_sort():
    scales = torch.tensor([0.1, 1.0, 3.0, 8.0])[:, None]  # from flat, which needs the full sort, to peaked
    scores = torch.randn(4, 2000, generator=torch.Generator().manual_seed(0)) * scales
    p = scores.double().softmax(dim=-1)
    likelier = torch.stack([(row > row[:, None]).double() @ row for row in p])
    kept = truncate(scores, SamplerSettings(top_p=0.9)).isfinite()
    assert torch.equal(kept, likelier <= 0.9) and kept[0].sum() > 1024 > kept[2].sum()


def test_running_out_of_memory_halves_the_batch_and_keeps_every_answer(capsys):
    model = load(LLADA)
    flags = {"gen_length": 6, "temperature": 1.0, "threshold": 0.2, "batch_size": 4}
    expected = decode(model, **flags)
    calls = []

    def fail(_, inputs):
        calls.append(len(inputs[0]))
        if len(calls) > 3 and calls[-1] > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.network.register_forward_pre_hook(fail)
    max_rows = 1
    assert [row.canvas for row in decode(model, **flags)] == [row.canvas for row in expected]
    assert "Going on with 1" in capsys.readouterr().err
    max_rows = 0
    with pytest.raises(torch.OutOfMemoryError):
        decode(model, **flags)


def test_a_gpu_batch_is_sized_by_its_tokens():
    def rows(width, device="cuda", **flags):
        return rows_per_batch(SamplerSettings(**flags), width, device)

    assert [rows(2024), rows(300), rows(20), rows(10**5), rows(2024, cfg_scale=1.0)] == [8, 54, 64, 1, 4]
    assert [rows(2024, cache="live"), rows(300, "cpu"), rows(300, batch_size=3)] == [24, 8, 3]
