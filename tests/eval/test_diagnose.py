"""The analyses against closed forms, on a model that knows its training distribution exactly."""

import json

import pytest
import torch
from sampler_tools import Scripted, logits

from helpers import DREAM, LLADA, load
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.eval.commands.diagnose import analyses as diagnostics
from rainbow_padding.eval.commands.diagnose.report import typical_prompt
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser

LONGEST, WORDS = 11, [70, 71, 72]


class Ideal(Denoiser):
    """The exact posterior when a prompt is one token, an answer's length is uniform on 0..LONGEST, and each of
    its tokens is uniform on WORDS."""

    def __init__(self, pad_num):
        spec = load(LLADA).spec
        super().__init__(spec, torch.nn.Linear(1, 1))
        self.padding = Padding.for_model(spec, PaddingSettings(pad_num=pad_num))

    def encode(self, tokens, positions, visible, cache, at):
        canvas = tokens[:, 1:]
        size = canvas.shape[1]
        p = torch.zeros(LONGEST + 1, size, self.spec.rows)
        for n in range(LONGEST + 1):
            p[n, :n, WORDS] = 1 / len(WORDS)
            p[n, range(n, size), self.padding.tail(size - n)] = 1
        likelihood = p[:, torch.arange(size), canvas].masked_fill(canvas == self.spec.tokens.mask, 1).prod(-1)
        posterior = torch.einsum("nb,ngv->bgv", likelihood / likelihood.sum(0), p)
        return torch.nn.functional.pad(posterior.log(), (0, 0, 1, 0))[at]

    def head(self, hidden):
        return hidden.clone()

    def enable_gradient_checkpointing(self): ...


def test_the_prior_is_the_distribution_of_the_length():
    cumulative = [min(1, (i + 1) / (LONGEST + 1)) for i in range(16)]
    assert diagnostics.prior(Ideal(0), [[5], [6]], 16) == pytest.approx(cumulative)
    density = [(i <= LONGEST) / (LONGEST + 1) for i in range(16)]
    assert diagnostics.prior(Ideal(7), [[5]], 16) == pytest.approx(density)


def test_the_cascade_follows_bayes_rule():
    found = diagnostics.cascade(Ideal(0), [[5], [6]], [2, 4], gen_length=21, batch_size=4)
    assert found["k"] == [1, 2, 4, 8, 16]
    expected = [sum((i + 1) / (min(i + k, LONGEST) + 1) for i in (2, 4)) / 2 for k in found["k"]]
    assert found["p_eos"] == pytest.approx(expected)
    assert found["unconditional"] == pytest.approx(4 / (LONGEST + 1))
    assert diagnostics.cascade(Ideal(7), [[5]], [2], gen_length=16, batch_size=8)["p_eos"] == [0] * 4


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_the_prior_is_read_at_the_slots_that_the_sampler_fills(folder):
    model, prompt = load(folder), [5, 9, 40]
    (answer,) = Sampler(model, SamplerSettings(gen_length=6, steps=1, full_trace=True))([prompt])
    for slot, token in enumerate(answer.canvas):
        object.__setattr__(model.spec.tokens, "eos", token)
        object.__setattr__(model.spec.tokens, "end_of_turn", None)
        expected = torch.tensor(answer.log_probs[slot]).exp().item()
        assert diagnostics.prior(model, [prompt], 6)[slot] == pytest.approx(expected, rel=1e-4)


def test_diagnose_tells_the_two_paddings_apart(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(Arm, "load", lambda arm: Ideal(int(arm.label)))
    (tmp_path / "prompts.jsonl").write_text('{"input_ids": [5]}\n{"input_ids": [6]}\n')
    printed = rainbow(
        "diagnose", "--runs", LLADA, LLADA / "adapter", "--model_path", LLADA, "--labels", 0, 7, "--pad_num=7",
        "--input=prompts.jsonl", "--gen_lengths", 40, 20,
    )  # fmt: skip
    assert [line.partition(":")[0] for line in printed.strip().splitlines()[-3:-1]] == [
        "OVERFLOW (0)",
        "NO OVERFLOW (7)",
    ]
    assert "length alone" in printed.strip().splitlines()[-1]
    folder = tmp_path / "results" / "diagnose"
    eos, pads = json.loads((folder / "diagnose.json").read_text())["runs"]
    assert [(c["gen_length"], c["early_share"], c["empty_share"]) for c in eos["canvases"]] == [
        (20, 1, 1),
        (40, 1, 1),
    ]
    assert eos["choice_of_k"]["n"] == 0
    # Content wins while (LONGEST - i) / 3 > 1, and at i = 8 it ties with <eos> and with the pads after it.
    short, long = pads["canvases"]
    assert short["mean_length"] >= 8 and long["mean_length"] >= 8
    assert long["early_share"] <= 1 / 20
    item = long["items"][0]
    assert item["kinds"] == ("c" * item["length"] + "e" + "0123456" * 6)[:40]
    assert sorted(item["reveal_step"]) == list(range(40))
    assert pads["choice_of_k"]["share_below"]["1"] == 1 and pads["choice_of_k"]["share_below"]["7"] == 0
    assert (folder / "report.html").read_text().count("data:image/png") == 2


def test_what_a_ban_forces_into_the_tail_is_no_sign_of_overflow(rainbow, tmp_path, monkeypatch):
    tokens = load(LLADA).spec.tokens
    text = [{70: 0.9, 71: 0.1}] * 3 + [{tokens.eos: 0.9, 71: 0.1}]
    tail = {tokens.free[0]: 0.98, tokens.eos: 0.015, 71: 0.005}
    model = Scripted(lambda _, slot, __: logits(text[slot] if slot < len(text) else tail))
    monkeypatch.setattr(Arm, "load", lambda arm: model)
    (tmp_path / "prompts.jsonl").write_text('{"input_ids": [5]}\n')
    rainbow(
        "diagnose", "--model_path", LLADA, "--scheme=void", "--input=prompts.jsonl", "--gen_lengths", 8, 24
    )
    (found,) = json.loads((tmp_path / "results/diagnose/diagnose.json").read_text())["runs"]
    assert found["canvases"][-1]["items"][0]["kinds"] == "ccc" + "e" * 21
    assert (found["canvases"][-1]["early_share"], found["verdict"]) == (1 / 4, "no overflow")


@pytest.mark.parametrize(
    ("length", "high", "long", "verdict"),
    [
        (10, -2, {"early_share": 0.9}, "overflow"),
        (10, -2, {}, "overflow"),  # a single pad token overflows too, with no early <eos>
        (10, 3, {"early_share": 0.9}, "at risk"),
        (19, -0.5, {"early_share": 0.9}, "at risk"),
        (19, -0.5, {}, "no overflow"),
        (40, 30, {}, "no overflow"),
        (10, 3, {}, "inconclusive"),
        (10, None, {}, "inconclusive"),
        (96, 80, {"out_of_canvas_share": 1}, "inconclusive"),
        (20, 0, {"empty_share": 1}, "inconclusive"),
        (20, 0, {"empty_share": 1, "early_share": 1}, "overflow"),
    ],
)
def test_the_verdict(length, high, long, verdict):
    healthy = {
        "gen_length": 96,
        "mean_length": length,
        "early_share": 0,
        "empty_share": 0,
        "out_of_canvas_share": 0,
    }
    short = {"gen_length": 24, "mean_length": 20}
    assert diagnostics.judge(short, healthy | long, {"high": high})[0] == verdict


def test_the_picture_shows_the_median_prompt():
    canvases = [
        {"items": [{"length": n} for n in lengths]} for lengths in ([9, 9, 9, 9, 9], [0, 9, 1, 5, 12])
    ]
    assert typical_prompt({"canvases": canvases}) == 3


@pytest.mark.parametrize("masked_lm", ["distilbert"], indirect=True)
def test_a_masked_lm_needs_no_flag_but_its_name(rainbow, masked_lm, tmp_path):
    printed = rainbow("diagnose", "--model_path", masked_lm, "--limit=1", "--tokens_per_step=8")
    assert "The context leaves room for" in printed
    (found,) = json.loads((tmp_path / "results/diagnose/diagnose.json").read_text())["runs"]
    assert found["verdict"] != "overflow" and found["length_change"]["low"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gen_lengths", 8, 8], "two or more"),
        (["--gen_lengths", 8, 10**6], "--gen_lengths"),
        (["--fast"], "--fast"),
    ],
)
def test_mistakes_are_named(rainbow, flags, message):
    assert message in rainbow("diagnose", "--model_path", LLADA, *flags, status=2)
