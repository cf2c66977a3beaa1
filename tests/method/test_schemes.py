"""Random pads, Void, and the two switches that combine with any scheme."""

import json
from dataclasses import replace

import pytest
import torch
from sampler_tools import Scripted, decode, logits

from helpers import DREAM, LLADA, load, read_jsonl, write_jsonl
from rainbow_padding import Padding, PaddingCollator, UserError
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.method.rl import grpo
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import make_batch
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.families import FAMILIES

EOS = 449
PADS = (452, 453, 454)
SCHEMES = [Padding(EOS), Padding(EOS, PADS), Padding(EOS, PADS, "random"), Padding(EOS, PADS[:1], "void")]
VOID = SCHEMES[-1]


def test_random_pads_are_uniform_independent_and_repeatable():
    padding = Padding(EOS, PADS, "random")
    eos, *pads = padding.tail(9001, "a key")
    pads = torch.tensor(pads) - PADS[0]
    assert eos == EOS and padding.tail(0) == []
    assert (3 * pads[:-1] + pads[1:]).bincount().sub(1000).abs().max() < 120
    assert padding.tail(40, "a key") == padding.tail(40, "a key") != padding.tail(40, "another")


def test_equal_rows_get_random_pads_of_their_own():
    rows = [{"input_ids": [20, 30], "prompt_length": 1}] * 2
    collator = PaddingCollator(Padding(EOS, PADS, "random"), 40, "fixed")
    first, second = collator(rows)["input_ids"].tolist()
    assert first[:3] == second[:3] == [20, 30, EOS] and first != second
    assert collator(rows)["input_ids"].tolist() == [first, second]


@pytest.mark.parametrize("padding", SCHEMES, ids=lambda padding: padding.scheme)
def test_an_always_masked_eos_weighs_one_and_changes_no_other_slot(padding):
    rows = [{"input_ids": [20] * 2 + [30] * (1 + i % 5), "prompt_length": 2} for i in range(30)]
    rows[0]["truncated"] = True
    collator = PaddingCollator(padding, 12, "fixed")
    plain = make_batch(rows, range(30), 0, collator, FAMILIES["llada"], SFTSettings())
    always = make_batch(rows, range(30), 0, collator, FAMILIES["llada"], SFTSettings(always_mask_eos=True))
    end = torch.zeros_like(plain.masked)
    end[range(1, 30), [len(row["input_ids"]) for row in rows[1:]]] = True
    assert always.masked[end].all() and not plain.masked[end].all()
    torch.testing.assert_close(always.weight[end], torch.full((29,), 1 / (10 * 30)))
    assert torch.equal(always.masked[~end], plain.masked[~end])
    assert torch.equal(always.weight[~end], plain.weight[~end])


def sure_of_the_tail(length, slot, canvas):
    """`length` words, of which it is less sure than of the <eos> and the pads after them."""
    length = min(length, canvas - 2)
    if slot < length:
        return logits({70: 0.6, 71: 0.4})
    return logits({EOS: 0.9, 71: 0.1} if slot == length else {PADS[0]: 0.98, 72: 0.01, 73: 0.01})


def test_void_bans_its_pad_unless_told_not_to():
    model = Scripted(lambda *where: logits({PADS[0]: 0.7, 70: 0.2, 71: 0.1}))
    (banned,), (free,) = (decode(model, [[1]], VOID, gen_length=4, ban_pads=ban) for ban in (None, False))
    assert (banned.canvas, free.canvas) == ([70] * 4, [PADS[0]] * 4)
    torch.testing.assert_close(torch.tensor(banned.log_probs).exp(), torch.full((4,), 2 / 3))
    assert decode(model, [[1]], Padding(EOS, PADS[:1]), gen_length=4)[0].canvas == free.canvas


@pytest.mark.parametrize("padding", SCHEMES, ids=lambda padding: padding.scheme)
@pytest.mark.parametrize("flags", [{}, {"threshold": 0.9}, {"full_trace": True}], ids=str)
def test_under_a_ban_nothing_after_eos_is_revealed_before_the_text(padding, flags):
    script = {3: {EOS: 1.0}, 4: {72: 0.8, 73: 0.2}, 5: {72: 0.8, 73: 0.2}}
    model = Scripted(lambda _, slot, __: logits(script.get(slot, {70: 0.6, 71: 0.4})))
    (answer,) = decode(model, [[1]], padding, gen_length=6, ban_pads=True, **flags)
    assert answer.output_ids == [70] * 3
    assert answer.reveal_step == [1, 2, 3, 0, *([4, 5] if "full_trace" in flags else [-1, -1])]


def test_under_a_ban_the_canvas_grows_by_what_the_model_wanted():
    answers = decode(Scripted(sure_of_the_tail), [[5], [20]], VOID, gen_length=64, start_length=16)
    assert [(answer.length, len(answer.canvas)) for answer in answers] == [(5, 16), (20, 32)]


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_rl_scores_the_banned_policy_that_drew_the_rollouts(folder):
    model = load(folder)
    prompts = [[5, 6, 7], [20, 21]]
    void = Padding(model.spec.tokens.eos, model.spec.tokens.free[:1], "void")
    sampler = Sampler(model, SamplerSettings(gen_length=8, steps=4, temperature=3.0), void)
    answers = sampler(prompts)
    rows = Trajectories.of(prompts, [a.canvas for a in answers], [a.reveal_step for a in answers])
    c = grpo.completion_mask(rows.x, model.spec.tokens.stops, ())
    drawn = torch.tensor([answer.log_probs for answer in answers])

    def error(estimator):
        where, values = estimator.log_probs(model, rows, c, estimator.passes(rows, c))
        return (values - drawn[where]).abs().max()

    assert error(StepMerge(3.0, 4, 4, banned=sampler.banned)) < 1e-3 < error(StepMerge(3.0, 4, 4))


@pytest.mark.parametrize(
    ("recorded", "flags", "training", "decoding"),
    [
        (None, {"scheme": "void"}, ("void", 1), ("void", 1)),
        (None, {"scheme": "random"}, ("random", 7), ("random", 7)),
        (None, {"pad_num": 0}, ("eos", 0), ("eos", 0)),
        (None, {}, ("rainbow", 7), ("eos", 0)),
        (("void", 1), {}, ("void", 1), ("void", 1)),
        (("void", 1), {"pad_num": 1}, ("rainbow", 1), ("void", 1)),
        (("void", 1), {"scheme": "rainbow"}, ("rainbow", 7), None),
        (("random", 7), {"pad_num": 7}, ("rainbow", 7), ("random", 7)),
        (("rainbow", 3), {"scheme": "random"}, ("random", 3), None),
        (("eos", 0), {"scheme": "rainbow"}, ("rainbow", 7), None),
    ],
)
def test_flags_and_a_runs_record_choose_the_scheme(recorded, flags, training, decoding):
    spec = load(LLADA).spec
    if recorded:
        spec = replace(
            spec, run={"padding": {"scheme": recorded[0], "pad_ids": spec.tokens.free[: recorded[1]]}}
        )
    padding = Padding.for_model(spec, PaddingSettings(**flags))
    assert (padding.scheme, len(padding.pad_ids)) == training
    if decoding is None:  # more training may change the scheme, but decoding may not
        with pytest.raises(UserError, match="--scheme contradicts the run"):
            Padding.for_decoding(spec, PaddingSettings(**flags))
    else:
        padding = Padding.for_decoding(spec, PaddingSettings(**flags))
        assert (padding.scheme, len(padding.pad_ids)) == decoding


@pytest.mark.parametrize(
    ("scheme", "pad_num", "cause"),
    [
        ("void", 7, "--pad_num 1, not 7"),
        ("eos", 2, "--pad_num 0"),
        ("random", 1, "2 or more"),
        ("x", 1, "one of"),
    ],
)
def test_a_scheme_with_the_wrong_pads_is_refused(scheme, pad_num, cause):
    with pytest.raises(UserError, match=cause):
        PaddingSettings(scheme=scheme, pad_num=pad_num)
    with pytest.raises(UserError, match=cause):
        Padding(EOS, range(pad_num), scheme)


def test_void_is_remembered_by_the_run_its_resume_and_its_export(rainbow, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"say {i}", "response": "a" * i} for i in range(1, 7)])
    flags = ("--model_path", LLADA, "--data=chats.jsonl", "--max_steps=1", "--eval_steps=0")
    rainbow("sft", *flags, "--scheme=void")
    (run,) = (tmp_path / "model").glob("*/*_pad1_void_*")
    assert "alwaysmaskeos" not in run.name
    rainbow("sft", "--resume_dir", run, "--max_steps=2")
    assert "--scheme was void" in rainbow("sft", "--resume_dir", run, "--scheme=rainbow", status=2)
    assert all("eos_loss" in row for row in read_jsonl(run / "metrics.jsonl"))
    record = json.loads((run / "run.json").read_text())
    assert record["settings"]["always_mask_eos"] and record["padding"]["scheme"] == "void"
    rainbow("export", "--lora_path", run, "--output_dir=merged")
    for model in (load(LLADA, run), load(tmp_path / "merged")):
        assert Sampler(model, SamplerSettings()).settings.ban_pads
    assert "Choose another --scheme" in rainbow("any-order-sft", *flags, "--lora_path", run, status=2)
