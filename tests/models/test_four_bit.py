"""--load_in_4bit, against a float model that holds the same weights as bitsandbytes decodes them."""

import sys
from importlib.util import find_spec

import peft
import pytest
import torch
from adapter_tools import all_logits, tuned
from trials.forks import Fork
from trials.small_runs import arguments, assert_same_run

from helpers import DREAM, LLADA, families, load, read_jsonl
from rainbow_padding import UserError
from rainbow_padding.flags import parse
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.models import four_bit, loading

needs_library = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@needs_library
@families
@devices
def test_logits_and_gradients_are_those_of_the_decoded_weights(folder, device):
    packed = load(folder, folder / "adapter", merge=True, load_in_4bit=True, device=device)
    plain = load(folder, folder / "adapter", device=device)
    layers = {
        path: layer for path, layer in packed.named_modules() if isinstance(layer, four_bit.FourBitLinear)
    }
    assert len(layers) == 3 * 7
    for path, layer in layers.items():
        weight = plain.get_submodule(path).weight
        decoded = four_bit.import_bitsandbytes().functional.dequantize_4bit(layer.weight, layer.scales)
        assert layer.weight.nbytes == decoded.numel() // 2
        decoded = decoded[:, : layer.in_features]
        assert (decoded - weight).norm() < 0.12 * weight.norm()
        weight.copy_(decoded)
    with torch.no_grad():
        torch.testing.assert_close(all_logits(packed), all_logits(plain), atol=2e-3, rtol=0)
    tokens = torch.arange(5, device=device)[None]
    gradients = []
    for model in (packed, plain):  # in evaluation mode and after decoding, as in RL
        adapter = [weight.requires_grad_() for name, weight in model.named_parameters() if "lora_" in name]
        gradients.append(torch.autograd.grad(model(tokens, tokens >= 0).logsumexp(dim=1).mean(), adapter))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@needs_library
@devices
@pytest.mark.parametrize(("command", "dtype"), [("sft", "bfloat16"), ("rl", "float32")])
def test_a_run_trains_resumes_and_decodes(rainbow, tmp_path, command, dtype, device):
    flags = {"load_in_4bit": True, "dtype": dtype, "device": device, "gradient_checkpointing": True}
    for name, steps in (("run", 1), ("unbroken", 2)):
        rainbow(*arguments(command, tmp_path, name, max_steps=steps, **flags))
    task = [flag for flag in arguments(command, tmp_path, "run") if flag.startswith("--task")]
    rainbow(command, "--resume_dir=run", "--max_steps=2", f"--device={device}", *task)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0.0 if device == "cpu" else 5e-3)
    rainbow(
        "generate", "--lora_path=run", "--load_in_4bit", "--prompt=Hi", "--gen_length=4", "--output=a.jsonl"
    )
    assert read_jsonl(tmp_path / "a.jsonl")[0]["forward_passes"]


@needs_library
def test_a_run_is_decoded_and_exported_on_the_weights_that_it_was_trained_on(rainbow, tmp_path):
    rainbow(*arguments("sft", tmp_path, "run", load_in_4bit=True, max_steps=1))
    trained, unquantised = (all_logits(load(DREAM, "run", load_in_4bit=is_on)) for is_on in (True, False))
    assert not torch.allclose(trained, unquantised, atol=0.1)
    torch.testing.assert_close(all_logits(load(DREAM, "run", merge=True)), trained, atol=2e-3, rtol=0)
    for name, flags, expected in (("same", [], trained), ("whole", ["--load_in_4bit=false"], unquantised)):
        rainbow("export", "--lora_path=run", f"--output_dir={name}", *flags)
        torch.testing.assert_close(all_logits(load(name)), expected, atol=2e-3, rtol=0)


@needs_library
def test_full_rank_weights_are_refused(rainbow, tmp_path):
    flags = {"load_in_4bit": True, "full_finetune": True}
    assert "cannot be tuned at full rank" in rainbow(*arguments("sft", tmp_path, "run", **flags), status=2)
    tuned(LLADA, tmp_path / "full", full_finetune=True)
    with pytest.raises(UserError, match="`export` it"):
        load(LLADA, tmp_path / "full", load_in_4bit=True)


@needs_library
@pytest.mark.skipif(peft.__version__.startswith("0.21."), reason="importing PEFT 0.21 imports bitsandbytes")
@pytest.mark.slow
def test_it_is_imported_only_when_used_and_then_silently_and_offline(tmp_path):
    (tmp_path / "kernels.py").write_text("raise SystemExit('the package that fetches kernels was imported')")
    assert Fork(tmp_path, load_both_ways, tmp_path).finish() == ""


def load_both_ways(folder):
    sys.modules.pop("kernels", None)
    sys.path.insert(0, str(folder))
    for load_in_4bit in (False, True):
        load(LLADA, LLADA / "adapter", merge=True, load_in_4bit=load_in_4bit)
        assert ("bitsandbytes" in sys.modules) == load_in_4bit


def test_without_the_library_the_message_gives_both_ways_out(rainbow, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda _: None)
    printed = rainbow(*arguments("rl", tmp_path, "run", load_in_4bit=True), status=2)
    assert "pip install bitsandbytes" in printed and "--load_in_4bit false" in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "is_on"),
    [
        ("--recipe=gsm8k", True),
        ("--recipe=sudoku --model_type=llada_instruct", True),
        ("--recipe=gsm8k --load_in_4bit false", False),
        ("--recipe=gsm8k --model_type=tiny_base", False),
        ("--recipe=any-order-gsm8k", False),
    ],
)
def test_d2s_standard_recipes_use_it(words, is_on):
    assert bool(parse(RLSettings, words.split(), "rainbow").model.load_in_4bit) == is_on
