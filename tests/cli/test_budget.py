"""--plan_for: its counts are those of real runs, its seconds those of the traces, and it needs no download."""

import re
import socket
from collections import Counter

import pytest
import torch
from huggingface_hub import constants
from trials.pretend import on_pretend_device
from trials.published import describe

from helpers import FIXTURES, write_jsonl
from rainbow_padding.budget import FACTS, budgeting
from rainbow_padding.cost import Work
from rainbow_padding.eval.bench import cost_model
from rainbow_padding.method.cost_model import Pricer
from rainbow_padding.method.outline import spec_or_outline
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

SIZES = {"million": 1e6, "billion": 1e9}
COUNT = r"([\d,.]+(?: [mb]illion)?)"
GRID = """
format_version = 1
title = "RL after SFT"
arms.tuned = { max_steps = 900 }
arms.rewarded = { command = "rl", start = "tuned", max_steps = 16 }
"""


def number(text):
    digits, _, size = text.partition(" ")
    return float(digits.replace(",", "")) * SIZES.get(size, 1)


def counts(printed, label):
    """Return the usual passes and tokens of the stages with this label, and then their bounds."""
    pattern = rf"{label}.*: about {COUNT} passes over {COUNT} tokens(?:; at most {COUNT} over {COUNT})?\.\n"
    stages = [
        [*map(number, (p, t, most_p or p, most_t or t))]
        for p, t, most_p, most_t in re.findall(pattern, printed)
    ]
    assert stages, printed
    return [sum(column) for column in zip(*stages, strict=True)]


def hours(printed):
    return [*map(number, re.search(rf"GPU-hours: {COUNT} to {COUNT}\.\n", printed).groups())]


@pytest.fixture
def fed(monkeypatch):
    """Count the sequences and the real tokens that reach the model, by what the pass is for."""
    fed = {"train": Counter(), "score": Counter(), "decode": Counter()}
    hidden = Denoiser.hidden

    def count(model, tokens, *rest, **options):
        purpose = (
            "train" if torch.is_grad_enabled() else "decode" if torch.is_inference_mode_enabled() else "score"
        )
        visible = options.get("visible")
        is_filler_hidden = visible is not None and visible.dim() == 2
        fed[purpose].update(
            passes=len(tokens), tokens=int(visible.sum()) if is_filler_hidden else tokens.numel()
        )
        return hidden(model, tokens, *rest, **options)

    monkeypatch.setattr(Denoiser, "hidden", count)
    return lambda purpose: pytest.approx([fed[purpose]["passes"], fed[purpose]["tokens"]], rel=0.1)


@pytest.fixture
def laptop(monkeypatch, tmp_path, tmp_path_factory):
    """This machine has no network and an empty cache, and nothing may be written where the command runs."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it used the network"))
    monkeypatch.setattr(Denoiser, "hidden", lambda *_, **__: pytest.fail("it ran the model"))
    yield
    assert not list(tmp_path.iterdir())


def test_the_counts_of_sft(rainbow, tmp_path, fed):
    line = "sft", "--max_steps=4", "--eval_steps=0", "--output_dir=run"
    plan = rainbow(*line, "--plan_for=H100")
    assert not (tmp_path / "run").exists()
    rainbow(*line)
    assert counts(plan, "Training")[:2] == fed("train")
    assert "plan_for" not in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize("method", ["d2-stepmerge", "diffu-grpo", "espo"])
def test_the_counts_of_rl_when_answers_fill_the_canvas(rainbow, fed, method):
    """The completions are drawn hot, since equal ones would share their passes."""
    line = (
        "rl",
        f"--method={method}",
        "--gen_length=12",
        "--temperature=2",
        "--max_steps=2",
        "--rows_per_step=16",
        "--validation_rows=8",
    )
    plan = rainbow(*line, "--plan_for=H100")
    rainbow(*line)
    assert counts(plan, "(?:Rollouts|Validation)")[:2] == fed("decode")
    if method == "d2-stepmerge":
        assert counts(plan, "Scoring")[:2] == fed("score") and counts(plan, "Training")[:2] == fed("train")
    else:  # these skip passes by chance: those with no advantage, or with no slot to score
        assert 1 <= counts(plan, "Scoring")[0] / fed("score").expected[0] <= 1.5
        assert counts(plan, "Training")[0] >= fed("train").expected[0]


@pytest.mark.slow
def test_the_counts_of_rl_when_answers_end_early(rainbow, fed):
    line = "rl", "--max_steps=12", "--validation_rows=32"
    plan = rainbow(*line, "--dry_run")
    rainbow(*line)
    assert counts(plan, "(?:Rollouts|Validation)")[:2] == fed("decode")
    assert counts(plan, "Scoring")[:2] == fed("score") and counts(plan, "Training")[:2] == fed("train")


@pytest.mark.parametrize("lengths", ["8,12", "24,48,96"])
def test_the_counts_of_a_sweep_whether_or_not_answers_end_early(rainbow, tmp_path, fed, lengths):
    line = "sweep", "--limit=16", f"--gen_lengths={lengths}"
    plan = rainbow(*line, "--plan_for=H100")
    assert not list(tmp_path.iterdir())
    rainbow(*line)
    assert counts(plan, "tiny_base")[:2] == fed("decode")
    assert counts(plan, "tiny_base")[2] == 16 * sum(map(int, lengths.split(",")))
    assert "plan_for" not in (tmp_path / "results/sweep/sweep.json").read_text()


@on_pretend_device
def test_the_price_of_a_pass_is_that_of_its_trace(tmp_path):
    """Blocks cost alike, so two and three of them tell what all cost."""
    spec = read_spec(ModelSettings(model_path=str(describe("llada", tmp_path / "llada"))))
    for name, (kind, sweeps, rows, width) in {
        "sft": ("training", 2, 6, 880),
        "rl": ("training", 2, 6, 406),
        "gsm8k": ("merged", 1, 8, 2024),
        "gsm8k_unmerged": ("unmerged", 1, 8, 2024),
    }.items():
        two, three = (cost_model.price(cost_model.WORK[name][1](layers))["estimated_ms"] for layers in (2, 3))
        seconds = Pricer(spec, "auto", kind, sweeps).seconds(
            Work(0, rows, rows * width), rows, FACTS["cards"]["H100"]
        )
        assert 1e3 * seconds == pytest.approx(two + (cost_model.LAYERS - 2) * (three - two), rel=0.1), name


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_an_outline_has_the_published_sizes_and_counts_words(tmp_path_factory, laptop, family):
    published = read_spec(ModelSettings(model_path=str(describe(family, tmp_path_factory.mktemp(family)))))
    with budgeting("H100"):
        outline = spec_or_outline(ModelSettings(model_type=f"{family}_instruct"))
    for size in (
        "family",
        "width",
        "layers",
        "heads",
        "kv_heads",
        "head_size",
        "mlp_width",
        "rows",
        "context",
    ):
        assert getattr(outline.architecture, size) == getattr(published.architecture, size)
    assert len(outline.tokenizer.encode("Natalia sold clips, and then 48 more.")) == 10


def test_the_papers_run_is_planned_with_no_download(rainbow, laptop):
    four = rainbow("--model_type=llada_base", "--plan_for=4xh100")
    assert "Fits: yes" in four and "checkpointing is off" in four and "Estimate for 4 x H100" in four
    assert "tokenizer of llada_base is not here" in four and "500,000 rows" in four
    assert "Disk: about 21.1 GB" in four  # 16.0 of weights, and four checkpoints of 1.3
    least, most = hours(four)
    assert least < 250_000 * 0.412 / 3600 < most  # so many micro-batches, at the price that `bench` traces
    assert f"Wall time: {least / 4:.1f} hours" in four

    older = rainbow("--model_type=llada_base", "--plan_for=A100-40")
    assert "Fits: yes" in older and "checkpointing is on" in older
    assert (
        1.5 * 2.1 < hours(older)[0] / least < 1.5 * 3.2
    )  # between its share of the bandwidth and of the FLOPs


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [["sft", "--model_type=dream_base"], ["rl", "--task=gsm8k", "--model_type=llada_instruct"]],
)
def test_what_is_said_to_make_a_run_fit_does(rainbow, laptop, line):
    fix = re.search(r"Fits: no\..* try (--.*?)\.\n", rainbow(*line, "--plan_for=RTX4090"))[1]
    assert "Fits: yes" in rainbow(*line, *fix.split(), "--plan_for=RTX4090")


def test_weights_that_are_too_large(rainbow, laptop):
    line = "sweep", "--model_type=dream_instruct", "--task=running_sum", "--limit=2", "--plan_for=RTX4090"
    assert "Fits: no. The weights are too large" in rainbow(*line, "--dtype=float32")
    assert "Fits: yes" in rainbow(*line, "--dtype=float32", "--load_in_4bit")
    assert "try a larger card" in rainbow("--model_type=llada_base", "--full_finetune", "--plan_for=8xH100")


@pytest.mark.slow
def test_the_papers_benchmarks_are_planned_with_no_download(rainbow, laptop):
    plan = rainbow("eval-paper", "--confirm_run_unsafe_code", "--limit=2", "--plan_for=8xH100")
    assert counts(plan, "GSM8K")[2:] == pytest.approx([2 * 1024, 2 * 1024 * 2024], rel=0.1)
    assert counts(plan, "MMLU")[0] == 57 * 2 and counts(plan, "HellaSwag")[0] == 2 * 4 * 128
    assert "Fits: yes" in plan and "rows of typical length for openai/gsm8k" in plan


def test_a_repair_is_planned_with_no_download(rainbow, tmp_path_factory, laptop):
    prompts = tmp_path_factory.mktemp("input") / "prompts.jsonl"
    write_jsonl(prompts, [{"prompt": f"Explain the number {n}."} for n in range(60)])
    plan = rainbow(
        "repair",
        "--model_type=llada_instruct",
        f"--input={prompts}",
        "--gen_lengths=64,128",
        "--plan_for=H100",
    )
    assert counts(plan, "After")[0] == 12 * (64 + 128)  # a fifth of the prompts are held out
    assert counts(plan, "Training prompts")[0] == 48 * 64
    assert counts(plan, "Training(?=:)")[0] == 4 * 48 and "Fits: yes" in plan


@pytest.mark.slow
def test_a_study_costs_what_its_runs_and_their_scoring_do(rainbow, tmp_path_factory, laptop):
    grid = tmp_path_factory.mktemp("grid") / "grid.toml"
    grid.write_text(GRID)
    model = "--model_type=dream_base", "--plan_for=2xH200"
    asked = "--task=running_sum", "--limit=200", "--gen_lengths=512"
    study = rainbow("study", f"--grid={grid}", "--seeds=1,2", *asked, *model)
    parts = [
        ["sft", "--max_steps=900"],
        ["rl", "--task=running_sum", "--max_steps=16"],
        *[["sweep", *asked]] * 2,
    ]
    ranges = [hours(rainbow(*part, *model)) for part in parts]
    assert hours(study) == pytest.approx([2 * sum(end) for end in zip(*ranges, strict=True)], rel=0.03)


@pytest.mark.parametrize("cards", ["4xV100", "0xH100", "4x", ""])
def test_an_unknown_card_is_refused_with_the_list(rainbow, cards):
    assert "L40S, A100-40" in rainbow(f"--plan_for={cards}", status=2)


def test_a_plan_takes_what_the_real_run_would_and_no_other_models_adapter(rainbow, tmp_path_factory, laptop):
    chats = tmp_path_factory.mktemp("data") / "chats.jsonl"
    write_jsonl(chats, [{"prompt": f"Say {n}.", "response": "Yes."} for n in range(12)])
    flags = f"--data={chats}", "--eval_data=owner/name", "--pad_num=40", "--epochs=1", "--plan_for=H100"
    assert counts(rainbow("sft", "--model_type=dream_base", *flags), "Training")[0] == 12
    flags = f"--lora_path={FIXTURES / 'eos-tuned'}", "--task=running_sum", "--plan_for=H100"
    assert "trained on tiny_base" in rainbow("sweep", "--model_type=llada_base", *flags, status=2)
