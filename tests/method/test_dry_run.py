"""--dry_run: the plan is that of the real run, and nothing large is fetched."""

import json
import re

import pytest
import torch
from trials import memory
from trials.published import describe
from trials.small_runs import arguments

from rainbow_padding.data.corpus import load
from rainbow_padding.method.train import tuning_run
from rainbow_padding.models.denoiser import Denoiser, DiffusionLM


def figure(printed, label):
    return float(re.search(rf"{label}[^\d\n]*([\d,.]+)", printed)[1].replace(",", ""))


@pytest.mark.parametrize("command", ["sft", "any-order-sft", "rl"])
def test_the_plan_is_that_of_the_run(rainbow, tmp_path, monkeypatch, command):
    line = arguments(command, tmp_path, "run", batch_size=1, train_pad_rows="on")
    plan = rainbow(*line, "--dry_run")
    assert not (tmp_path / "run").exists()

    fed = []
    hidden = Denoiser.hidden

    def count(model, tokens, *rest, **options):
        fed.append(tokens.numel() * torch.is_grad_enabled())
        return hidden(model, tokens, *rest, **options)

    monkeypatch.setattr(Denoiser, "hidden", count)
    assert figure(rainbow(*line), "Training") == figure(plan, "Trainable parameters")
    assert figure(plan, "Steps") == json.loads((tmp_path / "run/run.json").read_text())["total_steps"]
    limit = (
        2 if command == "rl" else 1.05
    )  # the plan of `rl` takes every prompt and completion as the longest
    assert 0.95 <= figure(plan, "Tokens") / sum(fed) <= limit


def test_the_disk_estimate_is_that_of_the_checkpoints(rainbow, tmp_path):
    line = arguments("sft", tmp_path, "run", lora_rank=256, save_steps=2, keep_checkpoints=0)
    plan = rainbow(*line, "--dry_run")
    rainbow(*line)
    size = sum(path.stat().st_size for path in tmp_path.glob("run/checkpoints/*/*"))
    assert figure(plan, "Checkpoints on disk") == pytest.approx(size / 1e6, rel=0.1) and "(3 x" in plan
    assert "(2 x" in rainbow(*line, "--keep_checkpoints=2", "--dry_run")
    assert "--validation_rows was" in rainbow("--resume_dir=run", "--validation_rows=0", status=2)


def test_an_8b_plan_needs_no_weights_and_no_corpus(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_download", lambda *_: pytest.fail("the corpus was fetched"))
    folder = describe("llada", tmp_path / "llada")
    plan = rainbow("--model_type=llada_base", f"--model_path={folder}", "--dry_run")
    assert "The data is not fetched" in plan and "6 x 1,024" in plan
    assert figure(plan, "Base weights") == 16.0
    assert [path.name for path in tmp_path.iterdir()] == ["llada"]


def test_dreams_plan_counts_the_copies_that_its_pad_rows_need(rainbow, tmp_path):
    line = "--model_type=dream_base", f"--model_path={describe('dream', tmp_path / 'dream')}", "--dry_run"
    embedding_gb = 152_064 * 3584 * 2 / 1e9
    assert figure(rainbow(*line), "Copies for the pad rows") == round(2 * embedding_gb, 1)
    for flag in ("--train_pad_rows=off", "--pad_num=0"):
        assert "pad rows" not in rainbow(*line, flag)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_the_estimate_is_near_the_measured_peak(tmp_path, device):
    estimate, peak = memory.compare(
        tmp_path, device, "dream", "sft", {"gradient_checkpointing": False}, width=256
    )
    assert 0.75 < estimate / peak < 1.25


def test_running_out_of_memory_names_the_flags(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(Denoiser, "hidden", lambda *_, **__: torch.empty(2**50))
    printed = rainbow(*arguments("sft", tmp_path, "run"), status=2)
    assert all(flag in printed for flag in ("--batch_size", "--gradient_checkpointing", "--load_in_4bit"))


@pytest.mark.parametrize("command", ["sft", "any-order-sft", "rl"])
def test_checkpointing_follows_the_free_memory_in_the_plan_and_in_the_run(
    rainbow, tmp_path, monkeypatch, command
):
    line = [
        word for word in arguments(command, tmp_path, "run", max_steps=1) if not word.startswith("--gradient")
    ]
    enabled = []
    monkeypatch.setattr(DiffusionLM, "enable_gradient_checkpointing", lambda _: enabled.append(True))
    for free, state in ((10**9, "off"), (10**6, "on")):
        monkeypatch.setattr(tuning_run, "free_memory", lambda _, free=free: free)
        (choice,) = re.findall(f"Gradient checkpointing is {state}: .*", rainbow(*line, "--dry_run"))
        assert choice in rainbow(*line, f"--output_dir={state}") and bool(enabled) == (state == "on")
    assert "checkpointing is off" in rainbow(*line, "--gradient_checkpointing=false", "--dry_run")


@pytest.mark.parametrize(
    ("family", "free", "state"), [("llada", 84e9, "off"), ("dream", 48e9, "on"), ("dream", None, "on")]
)
def test_an_8b_model_is_checkpointed_unless_it_is_known_to_fit(
    rainbow, tmp_path, monkeypatch, family, free, state
):
    monkeypatch.setattr(tuning_run, "free_memory", lambda _: free)
    monkeypatch.setattr(tuning_run, "choose_device", lambda _: torch.device("cuda"))
    folder = describe(family, tmp_path / family)
    assert f"checkpointing is {state}" in rainbow(
        f"--model_type={family}_base", f"--model_path={folder}", "--dry_run"
    )
