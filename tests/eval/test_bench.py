"""The benchmark's baselines must be the published algorithms. Nothing here asserts a speed."""

import json

import pytest
import torch
from safetensors.torch import load_file

from helpers import LLADA, load, reference_cases
from rainbow_padding.eval.bench import reinforcement, release, training
from rainbow_padding.eval.bench.baselines import fast_dllm, official
from rainbow_padding.eval.bench.plain import PlainLLaDA
from rainbow_padding.eval.bench.settings import BenchSettings


def is_plain(case):
    extras = ("cfg_scale", "logits_eos_inf", "confidence_eos_eot_inf")
    return len(case["prompt_ids"]) == 1 and not any(case["settings"].get(name) for name in extras)


@pytest.mark.parametrize(
    ("folder", "case"), [p for p in reference_cases("sampling", [LLADA]) if is_plain(p.values[1])]
)
def test_baselines_give_the_reference_outputs(folder, case):
    model, sampler = PlainLLaDA(load(folder)), official if case["sampler"] == "llada" else fast_dllm
    names = ("gen_length", "steps", "block_length", "cache", "threshold")
    settings = {name: value for name, value in case["settings"].items() if name in names}
    assert sampler(model, torch.tensor(case["prompt_ids"]), **settings).tolist() == case["output_ids"]
    assert model.passes == case["forward_passes"]


def test_the_any_order_baseline_gives_the_reference_output():
    (case,) = [
        p.values[1] for p in reference_cases("any_order") if p.values[1]["name"] == "any_order_left_first"
    ]
    sizes = case["settings"]["gen_length"], case["settings"]["block_length"]
    canvas = release.any_order_rollouts(PlainLLaDA(load(LLADA)), torch.tensor(case["prompt_ids"]), *sizes, 0)
    assert canvas.tolist() == case["output_ids"]


def test_the_plain_model_applies_lora():
    x, expected = (
        load_file(LLADA / "expected.safetensors")[f"adapter.{name}"] for name in ("input_ids", "logits")
    )
    torch.testing.assert_close(PlainLLaDA(load(LLADA, LLADA / "adapter"))(x)[0], expected, atol=1e-3, rtol=0)


def test_a_stepmerge_round_takes_the_passes_that_the_docs_count(monkeypatch):
    T, N, mu = 4, 2, 3
    for name, value in {"L": 8, "T": T, "N": N, "MU": mu, "BLOCK_LENGTH": 4, "PROMPT_LENGTH": 16}.items():
        monkeypatch.setattr(reinforcement, name, value)
    rows = reinforcement.stepmerge(BenchSettings(device="cpu"))[1].values()
    distinct = N - 1 + 1 / reinforcement.G  # the group shares its first segment
    passes = [T + 3 * mu * N, T + (1 + mu) * distinct, T + (3 * mu - 1) * N]
    assert [row["passes"] for row in rows] == pytest.approx(passes)
    assert [row["tokens"] for row in rows] == pytest.approx([count * (16 + 8) for count in passes])


def test_bench_writes_ratios_that_follow_from_its_timings(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "TIMED_STEPS", 1)
    rainbow("--max_steps=1", "--eval_steps=0", "--output_dir=run")
    rainbow(
        "bench",
        "--parts",
        "decode",
        "canvas",
        "--lora_path=run",
        "--gen_length=8",
        "--limit=2",
        "--repeats=1",
        "--output=b.json",
    )
    result = json.loads((tmp_path / "b.json").read_text())
    rows = result["raw"]["decode"]
    assert result["decode_vs_official"] == rows["official"]["timings"][0] / rows["--fast"]["timings"][0]
    assert (rows["official"]["passes"], rows["exact"]["same_text"]) == (8, 1)
    assert result["raw"]["canvas"]["grouped"]["tokens"] < result["raw"]["canvas"]["paper"]["tokens"]
    assert (tmp_path / "b.png").exists()
