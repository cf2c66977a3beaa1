"""Choosing a device, merging for bfloat16, and compiling."""

import json
import shutil
from functools import partial

import pytest
import torch
from adapter_tools import TOKENS, all_logits
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from trials.small_runs import arguments

from helpers import DREAM, LLADA, families, load
from rainbow_padding import UserError
from rainbow_padding.models import backbone
from rainbow_padding.models.devices import choose_device
from rainbow_padding.models.lora.adapters import drift_if_merged, load_adapter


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
def test_an_update_of_sft_size_is_merged_into_bfloat16_at_no_loss(folder, tmp_path):
    adapter = scaled_adapter(folder, tmp_path / "adapter", 0.02)
    apart, merged = (load(folder, adapter, merge, dtype="bfloat16") for merge in (False, True))
    assert is_merged(merged) and not is_merged(apart)
    tokens = torch.arange(400).view(8, 50)
    exact = all_logits(load(folder, adapter), tokens)
    base = all_logits(load(folder), tokens)
    errors = [torch.dist(all_logits(model, tokens), exact) for model in (merged, apart)]
    assert errors[0] < 1.25 * errors[1] and errors[0] < torch.dist(base, exact)


@families
def test_an_update_of_rl_size_stays_apart_and_whole(folder, tmp_path):
    adapter = scaled_adapter(folder, tmp_path / "adapter", 0.001)
    apart, loaded = (load(folder, adapter, merge, dtype="bfloat16") for merge in (False, True))
    assert not is_merged(loaded) and {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert torch.equal(all_logits(loaded), all_logits(apart))
    assert is_merged(load(folder, adapter, merge=True))


def test_rl_on_top_of_a_large_update_stays_apart(rainbow, tmp_path):
    rainbow(*arguments("rl", tmp_path, "run", max_steps=1, steps=1, segments=1, lora_path=LLADA / "adapter"))
    assert is_merged(load(LLADA, LLADA / "adapter", merge=True, dtype="bfloat16"))
    assert not is_merged(load(LLADA, tmp_path / "run", merge=True, dtype="bfloat16"))


def test_the_sampled_drift_is_that_of_an_export(rainbow, tmp_path):
    adapter = scaled_adapter(DREAM, tmp_path / "adapter", 0.01)
    rainbow(
        "export", f"--model_path={DREAM}", f"--lora_path={adapter}", "--dtype=bfloat16", "--output_dir=out"
    )
    exported = json.loads((tmp_path / "out/run.json").read_text())["export"]["drift"]
    assert drift_if_merged(load_adapter(load(DREAM, dtype="bfloat16"), adapter)) == pytest.approx(
        exported, rel=0.1
    )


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
