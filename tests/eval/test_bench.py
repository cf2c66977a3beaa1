"""The benchmark's baselines must be the published algorithms. Nothing here asserts a speed."""

import json
import time
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from helpers import LLADA, load, reference_cases, write_jsonl
from rainbow_padding.eval.bench import (
    baselines,
    decoding,
    long_prompt,
    reinforcement,
    timing,
    training,
)
from rainbow_padding.eval.bench.baselines import PlainLLaDA, fast_dllm, official
from rainbow_padding.eval.bench.command import PARTS
from rainbow_padding.eval.bench.settings import FULL_SIZE_PARTS, BenchSettings


def is_plain(case):
    extras = ("cfg_scale", "logits_eos_inf", "confidence_eos_eot_inf")
    return len(case["prompt_ids"]) == 1 and not any(case["settings"].get(name) for name in extras)


@pytest.mark.parametrize(
    ("folder", "case"), [p for p in reference_cases("sampling", [LLADA]) if is_plain(p.values[1])]
)
def test_baselines_give_the_reference_outputs(folder, case):
    model = PlainLLaDA(load(folder))
    sampler = official if case["sampler"] == "llada" else fast_dllm
    names = ("gen_length", "steps", "block_length", "cache", "threshold")
    settings = {name: value for name, value in case["settings"].items() if name in names}
    assert sampler(model, torch.tensor(case["prompt_ids"]), **settings).tolist() == case["output_ids"]
    assert model.passes == case["forward_passes"]


def test_the_any_order_baseline_gives_the_reference_output():
    (case,) = [
        p.values[1] for p in reference_cases("any_order") if p.values[1]["name"] == "any_order_left_first"
    ]
    sizes = case["settings"]["gen_length"], case["settings"]["block_length"]
    canvas = baselines.any_order_rollouts(
        PlainLLaDA(load(LLADA)), torch.tensor(case["prompt_ids"]), *sizes, 0
    )
    assert canvas.tolist() == case["output_ids"]


def test_the_plain_model_applies_lora():
    x, expected = (
        load_file(LLADA / "expected.safetensors")[f"adapter.{name}"] for name in ("input_ids", "logits")
    )
    torch.testing.assert_close(PlainLLaDA(load(LLADA, LLADA / "adapter"))(x)[0], expected, atol=1e-3, rtol=0)


def test_a_stepmerge_round_takes_the_passes_that_the_docs_count(monkeypatch):
    T = 4
    N = 2
    mu = 3
    for name, value in {"L": 8, "T": T, "N": N, "MU": mu, "BLOCK_LENGTH": 4, "PROMPT_LENGTH": 16}.items():
        monkeypatch.setattr(reinforcement, name, value)
    rows = reinforcement.stepmerge(BenchSettings(device="cpu", repeats=1))[1].values()
    distinct = N - 1 + 1 / reinforcement.G  # the group shares its first segment
    passes = [T + 3 * mu * N, T + (1 + mu) * distinct, T + (3 * mu - 1) * N]
    assert [row["passes"] for row in rows] == pytest.approx(passes)
    assert [row["tokens"] for row in rows] == pytest.approx([count * (16 + 8) for count in passes])


@pytest.fixture
def clock(monkeypatch):
    """Every contender takes a second longer than the one before it: 1, 2, 3 and so on."""
    ticks = (tick for turn in count(1) for tick in (0, turn))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))


@pytest.fixture
def toy(monkeypatch):
    """Small models and canvases, in place of those that are large enough to time."""
    small = partial(timing.random_llada, width=64, layers=1)
    monkeypatch.setattr(timing, "random_llada", small)
    monkeypatch.setattr(decoding, "RANDOM_PROMPT_LENGTH", 8)
    monkeypatch.setattr(decoding, "RANDOM_SHAPE", {"gen_length": 16, "steps": 16, "block_length": 8})
    for name, value in {"PROMPT_LENGTH": 8, "CANVAS": 16, "BLOCK_LENGTH": 8}.items():
        monkeypatch.setattr(reinforcement, name, value)
    return BenchSettings(device="cpu", repeats=1)


def test_contenders_take_turns_and_the_median_counts(clock):
    rows = timing.take_turns({"a": dict, "b": dict}, 3)
    assert [(row["timings"], row["seconds"]) for row in rows.values()] == [([1, 3, 5], 3), ([2, 4, 6], 4)]


def test_each_cache_writes_its_baselines_text(toy, clock):
    ratios, rows = decoding.cached(toy)
    assert [rows[f"--cache {cache}"]["same_text"] for cache in ("none", "prefix", "dual")] == [1, 1, 1]
    assert {row["passes"] for row in rows.values()} == {16}
    # Each of two blocks runs all 24 tokens once, and then its own 8 seven times.
    assert (rows["official"]["tokens"], rows["Fast-dLLM, dual"]["tokens"]) == (16 * 24, 2 * (24 + 7 * 8))
    assert ratios == {"dual_cache_vs_fast_dllm": 3 / 6}


def test_any_order_rollouts_fill_the_canvas_on_both_sides(toy, clock):
    ratios, rows = reinforcement.any_order(toy)
    assert [(row["mean_length"], row["passes"]) for row in rows.values()] == [(16, 8)] * 2
    assert rows["ours"]["tokens"] < rows["d2's release"]["tokens"] == 4 * 16 + 4 * 24
    assert ratios == {"any_order_vs_d2": 1 / 2}


def test_both_sides_of_the_memory_comparison_compute_the_same_loss(toy, monkeypatch):
    monkeypatch.setattr(timing, "VOCABULARY", 2048)
    monkeypatch.setattr(training, "ROW_LENGTH", 96)
    ratios, rows = training.memory(toy)
    assert (
        rows["chunked"]["loss"] == pytest.approx(rows["full logits"]["loss"]) and rows["chunked"]["loss"] > 0
    )
    assert ratios.keys() == {"training_memory_share"}


def test_the_peak_of_memory_is_seen_though_it_is_freed_again():
    def loss():
        held = torch.ones(50_000_000)
        time.sleep(0.1)  # lets the sampling thread run
        return held[:1].sum() * torch.ones((), requires_grad=True)

    assert training.peak_memory(loss, torch.device("cpu"))["megabytes"] == pytest.approx(200, rel=0.1)


@pytest.mark.slow
def test_bench_compares_the_right_contenders(rainbow, tmp_path, monkeypatch, clock):
    monkeypatch.setattr(training, "TIMED_STEPS", 1)
    write_jsonl(
        tmp_path / "chats.jsonl", [{"prompt": f"Say {n}", "response": "so " * (n % 9 + 1)} for n in range(60)]
    )
    rainbow("--data=chats.jsonl", "--max_steps=1", "--eval_steps=0", "--output_dir=run")
    flags = "--parts decode canvas --lora_path=run --gen_length=8 --limit=2 --repeats=1 --output=b.json"
    rainbow("bench", *flags.split())
    result = json.loads((tmp_path / "b.json").read_text())
    rows = result["raw"]["decode"]
    # The official sampler is timed first, Fast-dLLM second, --fast eleventh and its long canvas fourteenth.
    names = (
        "decode_vs_official",
        "decode_vs_fast_dllm",
        "decode_time_at_8x_canvas",
        "grouped_vs_paper_canvas",
    )
    assert [result[name] for name in names] == [1 / 11, 2 / 11, 14 / 11, 15 / 16]
    assert (rows["official"]["passes"], rows["exact"]["same_text"]) == (8, 1)
    assert result["raw"]["canvas"]["grouped"]["tokens"] < result["raw"]["canvas"]["paper"]["tokens"]
    assert (tmp_path / "b.png").exists()


def test_at_gsm8ks_shape_fast_writes_the_script_on_under_half_of_fast_dllms_tokens():
    rows = long_prompt.time_decoders(timing.random_llada("cpu", width=8, layers=1, rows=400), 1)
    assert [row["same_text"] for row in rows.values()] == [1, 1]
    # Each of 32 blocks runs all 2,024 tokens once, and then its own 32.
    baseline = rows["Fast-dLLM"]
    fast = rows["--fast"]
    assert baseline["tokens"] == 32 * 2024 + (baseline["passes"] - 32) * 32 > 2 * fast["tokens"]
    assert fast["tokens"] / fast["passes"] < (1000 + 280) / 4


def test_the_parts_at_full_size_run_in_bfloat16_with_the_same_work_on_both_sides(rainbow, monkeypatch):
    assert "need a GPU" in rainbow("bench", "--parts=sft_8b", "--device=cpu", status=2)
    toys = {
        timing: {"WIDTH": 32, "LAYERS": 1, "VOCABULARY": 400},
        training: {"LENGTHS_AT_8B": (12, 20)},
        long_prompt: {
            "PROMPT_LENGTH": 20,
            "ANSWER_LENGTH": 9,
            "CANVAS": 32,
            "BLOCK_LENGTH": 16,
            "OFFICIAL_STEPS": 2,
        },
        reinforcement: {"L": 8, "T": 4, "N": 2, "MU": 1, "BLOCK_LENGTH": 4, "PROMPT_LENGTH": 16},
    }
    for module, values in toys.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    settings = BenchSettings(device="cpu", repeats=1)
    sft, decode, rl = (PARTS[name][1](settings)[1] for name in FULL_SIZE_PARTS)
    assert sft["ours"]["loss"] == pytest.approx(sft["full logits"]["loss"], rel=0.02)
    assert decode["exact"]["tokens"] == decode["official"]["tokens"] == 2 * 52
    assert decode["--fast"]["same_text"] == decode["Fast-dLLM"]["same_text"] == 1
    assert rl["d2's release"]["passes"] == 4 + 3 * 2 > rl["ours"]["passes"]


def test_bench_replaces_only_an_earlier_benchs_file(rainbow, tmp_path, toy):
    (tmp_path / "answers.json").write_text("[]")
    assert "--output" in rainbow("bench", "--parts=cache", "--output=answers.json", status=2)
    assert (tmp_path / "answers.json").read_text() == "[]"
    for repeats in (1, 2):
        rainbow("bench", "--parts=cache", f"--repeats={repeats}", "--output=bench.json")
    assert json.loads((tmp_path / "bench.json").read_text())["settings"]["repeats"] == 2
