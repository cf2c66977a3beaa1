"""Choosing a device, merging for bfloat16, and compiling."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from adapter_tools import TOKENS, all_logits
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from trials.small_runs import arguments

from helpers import DREAM, LLADA, families, load
from rainbow_padding import UserError
from rainbow_padding.models import backbone, loading
from rainbow_padding.models.devices import choose_device
from rainbow_padding.models.lora.adapters import drift_if_merged, load_adapter
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec


def scaled_adapter(base, folder, share):
    """The fixture's adapter, with an update whose norm is `share` of that of the weights that it changes."""
    layers = [layer for layer in load(base, base / "adapter").modules() if isinstance(layer, LoraLayer)]
    update = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers]).norm()
    factor = share * torch.cat([layer.weight.flatten() for layer in layers]).norm() / update
    path = shutil.copytree(base / "adapter", folder) / "adapter_model.safetensors"
    save_file({key: x * factor if "lora_B" in key else x for key, x in load_file(path).items()}, path)
    return folder


def is_merged(model):
    return not any(isinstance(layer, LoraLayer) for layer in model.modules())


@families
def test_a_large_update_is_merged_into_bfloat16_at_no_loss(folder, tmp_path):
    adapter = scaled_adapter(folder, tmp_path / "adapter", 0.06)
    apart, merged = (load(folder, adapter, merge, dtype="bfloat16") for merge in (False, True))
    assert is_merged(merged) and not is_merged(apart)
    tokens = torch.arange(400).view(8, 50)
    exact = all_logits(load(folder, adapter), tokens)
    base = all_logits(load(folder), tokens)
    errors = [torch.dist(all_logits(model, tokens), exact) for model in (merged, apart)]
    assert errors[0] < 1.25 * errors[1] and errors[0] < torch.dist(base, exact)


@families
@pytest.mark.parametrize("share", [0.001, 0.02])
def test_a_small_update_stays_apart_and_whole(folder, tmp_path, share):
    adapter = scaled_adapter(folder, tmp_path / "adapter", share)
    apart, loaded = (load(folder, adapter, merge, dtype="bfloat16") for merge in (False, True))
    assert not is_merged(loaded) and {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert torch.equal(all_logits(loaded), all_logits(apart))
    assert is_merged(load(folder, adapter, merge=True))


def test_rl_on_top_of_a_large_update_stays_apart(rainbow, tmp_path):
    rainbow(*arguments("rl", tmp_path, "run", max_steps=1, steps=1, segments=1, lora_path=LLADA / "adapter"))
    assert is_merged(load(LLADA, LLADA / "adapter", merge=True, dtype="bfloat16"))
    assert not is_merged(load(LLADA, tmp_path / "run", merge=True, dtype="bfloat16"))
    export = "export", "--dtype=bfloat16", f"--model_path={LLADA}"
    rainbow(*export, f"--lora_path={LLADA / 'adapter'}", "--output_dir=parent")
    assert "--dtype float32" in rainbow(*export, "--lora_path=run", "--output_dir=child", status=2)


def test_a_small_update_of_a_bfloat16_model_is_exported_and_loaded_in_float32(rainbow, tmp_path, monkeypatch):
    base = shutil.copytree(DREAM, tmp_path / "base")
    for path in base.glob("model-*"):
        save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)
    adapter = scaled_adapter(DREAM, tmp_path / "adapter", 0.001)
    export = "export", "--model_path=base", "--lora_path=adapter", "--output_dir=out"
    assert "--dtype float32" in rainbow(*export, status=2) and not (tmp_path / "out").exists()
    rainbow(*export, "--dtype=float32")
    monkeypatch.setattr(loading, "LARGE_MODEL_PARAMETERS", 1)
    assert load(base).dtype == torch.bfloat16
    expected = all_logits(load(base, adapter, dtype="float32"))
    torch.testing.assert_close(all_logits(load("out")), expected, atol=1e-3, rtol=0)


def test_the_sampled_drift_is_that_of_an_export(rainbow, tmp_path):
    adapter = scaled_adapter(DREAM, tmp_path / "adapter", 0.01)
    flags = f"--model_path={DREAM}", f"--lora_path={adapter}", "--dtype=bfloat16", "--output_dir=out"
    rainbow("export", *flags, "--max_drift=1")
    exported = json.loads((tmp_path / "out/run.json").read_text())["export"]["drift"]
    assert drift_if_merged(load_adapter(load(DREAM, dtype="bfloat16"), adapter)) == pytest.approx(
        exported, rel=0.1
    )


def test_a_gpu_that_the_driver_cannot_run_stops_the_job(rainbow, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for command in ("sft --max_steps=1", "generate --prompt=Hi", "generate --prompt=Hi --device=cuda"):
        printed = rainbow(*command.split(), status=2)
        assert "580" in printed and "cu126" in printed and "--device cpu" in printed
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "dtype", "is_refused"),
    [
        ((7, 5), "auto", True),
        ((8, 0), "auto", False),
        ((7, 5), "float32", False),
        ((7, 5), "bfloat16", False),
    ],
)
def test_a_card_without_bfloat16_does_not_get_it_unasked(monkeypatch, capability, dtype, is_refused):
    monkeypatch.setattr(loading, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = ModelSettings(dtype=dtype)
    loading.check_loadable(read_spec(settings), settings)  # a small model runs in float32
    monkeypatch.setattr(loading, "LARGE_MODEL_PARAMETERS", 1)
    with pytest.raises(UserError, match="--dtype float32") if is_refused else nullcontext():
        loading.check_loadable(read_spec(settings), settings)


def test_apples_gpu_is_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("mps").type == "mps" != choose_device("auto").type
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="needs a Mac"):
        choose_device("mps")


def test_compiled_blocks_keep_the_logits_beyond_the_limit_of_variants(monkeypatch, request):
    request.addfinalizer(torch.compiler.reset)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(backbone, "COMPILED_VARIANTS", 1)
    compiled = load(DREAM, compile=True)
    plain = load(DREAM)
    torch.testing.assert_close(all_logits(compiled), all_logits(plain), atol=1e-4, rtol=0)
    masked = (model(TOKENS, TOKENS >= 0, visible=TOKENS != 9) for model in (compiled, plain))
    torch.testing.assert_close(*masked, atol=1e-4, rtol=0)
