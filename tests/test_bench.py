"""The benchmark's baselines must be the published algorithms. Nothing here asserts a speed."""

import json

import pytest
import torch

from helpers import LLADA, load, reference_cases
from rainbow_padding.eval.bench import decoding, training
from rainbow_padding.eval.bench.baselines import fast_dllm, official
from rainbow_padding.eval.bench.plain import PlainLLaDA
from rainbow_padding.models.linear import Linear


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


@pytest.mark.parametrize("bias", [False, True])
def test_the_cpu_kernel_equals_the_stock_one(bias):
    layer, x = (
        Linear(128, 96, bias=bias),
        torch.linspace(-1, 1, 3 * 40 * 128).view(40, 3, 128).transpose(0, 1),
    )
    with torch.no_grad():
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


def test_bench_writes_ratios_that_follow_from_its_timings(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "TIMED_PROMPTS", 1)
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
