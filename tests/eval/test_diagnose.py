"""The analyses against closed forms, on a model that knows its training distribution exactly."""

import json

import pytest
import torch
from sampler_tools import Scripted, logits
from trials.forks import on_two_ranks

from helpers import DREAM, LLADA, load, write_jsonl
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.eval.commands.diagnose import analyses as diagnostics
from rainbow_padding.eval.commands.diagnose.report import typical_prompt
from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser

LONGEST = 11
WORDS = [70, 71, 72]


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
    assert diagnostics.prior(Ideal(0), [5], 16) == pytest.approx(cumulative)
    density = [(i <= LONGEST) / (LONGEST + 1) for i in range(16)]
    assert diagnostics.prior(Ideal(7), [5], 16) == pytest.approx(density)


def test_the_cascade_follows_bayes_rule():
    distances = [1, 2, 4, 8, 16]
    for i in (2, 4):
        expected = [(i + 1) / (min(i + k, LONGEST) + 1) for k in (LONGEST, *distances)]
        assert diagnostics.cascade(Ideal(0), [5], i, distances, 21) == pytest.approx(expected)
    assert diagnostics.cascade(Ideal(7), [5], 2, distances[:4], 16)[1:] == [0] * 4


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_the_prior_is_read_at_the_slots_that_the_sampler_fills(folder):
    model = load(folder)
    prompt = [5, 9, 40]
    (answer,) = Sampler(model, SamplerSettings(gen_length=6, steps=1, full_trace=True))([prompt])
    for slot, token in enumerate(answer.canvas):
        object.__setattr__(model.spec.tokens, "eos", token)
        object.__setattr__(model.spec.tokens, "end_of_turn", None)
        expected = torch.tensor(answer.log_probs[slot]).exp().item()
        assert diagnostics.prior(model, prompt, 6)[slot] == pytest.approx(expected, rel=1e-4)


def test_an_any_order_model_is_probed_with_the_attention_that_it_decodes_with():
    model = load(LLADA)
    settings = SamplerSettings(gen_length=6, steps=1, full_trace=True, any_order=True)
    (answer,) = Sampler(model, settings)([[5, 9, 40]])
    object.__setattr__(model.spec.tokens, "eos", answer.canvas[2])
    object.__setattr__(model.spec.tokens, "end_of_turn", None)
    expected = pytest.approx(torch.tensor(answer.log_probs[2]).exp().item(), rel=1e-4)
    assert diagnostics.prior(model, [5, 9, 40], 6, any_order=True)[2] == expected
    assert diagnostics.prior(model, [5, 9, 40], 6)[2] != expected


def test_diagnose_tells_the_two_paddings_apart(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "load", lambda model: Ideal(int(model.label)))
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
    assert eos["cascade"]["k"] == [1, 2, 4, 8, 16, 32] and eos["cascade"]["slots"] == [0, 0]
    assert eos["cascade"]["p_eos"] == pytest.approx([1 / 2, 1 / 3, 1 / 5, 1 / 9, 1 / 12, 1 / 12])
    assert eos["canvases"][0]["prior"] == pytest.approx([min(1, (i + 1) / 12) for i in range(20)])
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
    monkeypatch.setattr(Model, "load", lambda _: model)
    (tmp_path / "prompts.jsonl").write_text('{"input_ids": [5]}\n')
    rainbow(
        "diagnose", "--model_path", LLADA, "--scheme=void", "--input=prompts.jsonl", "--gen_lengths", 8, 24
    )
    (diagnosis,) = json.loads((tmp_path / "results/diagnose/diagnose.json").read_text())["runs"]
    assert diagnosis["canvases"][-1]["items"][0]["kinds"] == "ccc" + "e" * 21
    assert (diagnosis["canvases"][-1]["early_share"], diagnosis["verdict"]) == (1 / 4, "no overflow")


def cell_of(spec, gen_length, lengths, eos_first=False):
    """Return a cell whose answers have these lengths, and were revealed from the left or from the right."""
    steps = list(range(gen_length))[:: -1 if eos_first else 1]
    answers = []
    for length in lengths:
        canvas = [70] * length + [spec.tokens.eos] * (gen_length - length)
        if not eos_first:  # pads follow a single <eos>
            canvas[length + 1 :] = [spec.tokens.free[0]] * (gen_length - length - 1)
        answers.append(
            Generation("a" * length, canvas[:length], length < gen_length, 0, 1, 1, canvas, steps, [])
        )
    description = {
        "gen_length": gen_length,
        "blocks": 1,
        "settings": {"steps": gen_length, "ban_pads": False},
    }
    return Cell(
        description, Questions.of_tokens("", [[5]] * len(lengths), spec), answers, [{}] * len(lengths)
    )


@pytest.mark.parametrize(
    ("short", "long", "eos_first", "verdict"),
    [
        ([20, 20, 20], [9, 10, 11], True, "overflow"),
        (
            [20, 20, 20],
            [9, 10, 11],
            False,
            "overflow",
        ),  # a single pad token overflows too, with no early <eos>
        ([20, 20, 20], [1, 1, 28], True, "at risk"),
        ([20, 20, 20], [19, 19, 19], True, "at risk"),
        ([20, 20, 20], [19, 19, 19], False, "no overflow"),
        ([20, 20, 20], [40, 40, 40], False, "no overflow"),
        ([20, 20, 20], [1, 1, 28], False, "inconclusive"),
        ([20], [10], False, "inconclusive"),
        ([20, 20, 20], [96, 96, 96], False, "inconclusive"),
        ([0, 0, 0], [0, 0, 0], False, "inconclusive"),
        ([0, 0, 0], [0, 0, 0], True, "overflow"),
    ],
)
def test_the_verdict(short, long, eos_first, verdict):
    spec = load(LLADA).spec
    assert overflow.judge([cell_of(spec, 24, short), cell_of(spec, 96, long, eos_first)], spec)[0] == verdict


def test_a_canvas_that_cuts_the_answers_does_not_hide_a_later_fall():
    spec = load(LLADA).spec
    cells = [cell_of(spec, canvas, [length] * 3) for canvas, length in ((8, 8), (24, 20), (96, 9))]
    verdict, reason = overflow.judge(cells, spec)
    assert verdict == "overflow" and "from 20.0 to 9.0 tokens as the canvas grows from 24 to 96" in reason


@pytest.mark.slow
def test_two_processes_share_the_probes_and_a_second_diagnosis_loads_no_weights(
    rainbow, tmp_path, monkeypatch
):
    write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": [20 + n] * 3} for n in range(4)])
    line = ("diagnose", "--model_path", LLADA, "--input=prompts.jsonl", "--gen_lengths=4,8", "--device=cpu")
    with on_two_ranks(tmp_path, *line, "--output_dir=two"):
        rainbow(*line, "--output_dir=alone")
    files = [path.read_text() for path in tmp_path.glob("two/answers/*/*.jsonl")]
    assert [text.count('"cascade"') for text in files if "cascade" in text] == [2, 2]
    monkeypatch.setattr(Model, "load", None)
    rainbow(*line, "--output_dir=two")
    alone, two = (
        json.loads((tmp_path / name / "diagnose.json").read_text())["runs"][0] for name in ("alone", "two")
    )
    assert two["cascade"]["p_eos"] == pytest.approx(alone["cascade"]["p_eos"])
    assert two["canvases"][1]["prior"] == pytest.approx(alone["canvases"][1]["prior"])


def test_the_picture_shows_the_median_prompt():
    canvases = [
        {"items": [{"length": n, "pad_count": 0} for n in lengths]}
        for lengths in ([9, 9, 9, 9, 9], [0, 9, 1, 5, 12])
    ]
    assert typical_prompt({"canvases": canvases}) == 3


@pytest.mark.parametrize("masked_lm", ["distilbert"], indirect=True)
def test_a_masked_lm_needs_no_flag_but_its_name(rainbow, masked_lm, tmp_path):
    printed = rainbow("diagnose", "--model_path", masked_lm, "--limit=1", "--tokens_per_step=8")
    assert "The context leaves room for" in printed
    (diagnosis,) = json.loads((tmp_path / "results/diagnose/diagnose.json").read_text())["runs"]
    assert diagnosis["verdict"] != "overflow" and diagnosis["length_change"]["low"] is None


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
