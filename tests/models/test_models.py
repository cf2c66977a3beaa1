"""Loading, adapters and masked LMs."""

import json
import shutil

import pytest
import torch
from adapter_tools import KINDS, TOKENS, all_logits, stock_logits, stock_qwen, tuned
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM

from helpers import DREAM, LLADA, families, load
from rainbow_padding import UserError, generate
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings


@families
def test_adapters_are_saved_under_the_published_names(folder, tmp_path):
    targets = json.loads((folder / "adapter" / "adapter_config.json").read_text())["target_modules"]
    tuned(folder, tmp_path / "a", lora_targets=tuple(targets), lora_rank=4, train_pad_rows="off")
    actual, official = (
        load_file(path / "adapter_model.safetensors") for path in (tmp_path / "a", folder / "adapter")
    )
    assert {key: value.shape for key, value in actual.items()} == {
        key: value.shape for key, value in official.items()
    }


@families
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("lora", "rows"),
        ("rows", "rows"),
        ("qkv", "lora"),
        ("lora", "qkv"),
        ("rows", "full"),
        ("full", "rows"),
    ],
)
def test_a_saved_adapter_stands_alone_even_on_top_of_another(folder, first, second, tmp_path):
    parent = tuned(folder, tmp_path / "parent", **KINDS[first])
    child = tuned(folder, tmp_path / "child", tmp_path / "parent", **KINDS[second])
    assert not torch.allclose(all_logits(parent.model), all_logits(child.model), atol=1e-2)
    for name, tuning in (("parent", parent), ("child", child)):
        for merge in (False, True):
            loaded = load(folder, tmp_path / name, merge)
            torch.testing.assert_close(all_logits(loaded), all_logits(tuning.model), atol=1e-3, rtol=0)


def test_stock_peft_loads_our_adapter_into_stock_transformers(tmp_path):
    tuned(DREAM, tmp_path / "parent", **KINDS["rows"])
    actual = tuned(DREAM, tmp_path / "child", tmp_path / "parent", **KINDS["lora"]).model
    stock = PeftModel.from_pretrained(stock_qwen(), tmp_path / "child")
    torch.testing.assert_close(all_logits(actual), stock_logits(stock), atol=1e-3, rtol=0)


def test_pad_rows_are_trained_when_they_cannot_be_told_apart():
    def rows_after(model, **flags):
        return tune(
            model, AdapterSettings(**flags), seed=0, pad_ids=(452, 453)
        ).config.trainable_token_indices

    assert rows_after(load(LLADA)) is None
    assert list(rows_after(load(LLADA), train_pad_rows="on")) == [
        "model.transformer.wte"
    ]  # the head has LoRA
    model = load(LLADA)
    model.network.part("embedding").weight[453] = model.network.part("embedding").weight[452] * 1.01
    assert rows_after(model) == {"model.transformer.wte": [449, 452, 453]}
    assert torch.cosine_similarity(*model.network.part("embedding")(torch.tensor([452, 453])), dim=0) < 0.9


@families
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bfloat16_stays_close_to_float32(folder, device):
    low, exact = (
        all_logits(load(folder, folder / "adapter", dtype=dtype, device=device))
        for dtype in ("bfloat16", "float32")
    )
    assert low.dtype == torch.float32
    assert 0 < (low - exact).norm() / exact.norm() < 0.15


def test_a_masked_lm_gives_its_own_logits_and_batches_exactly(masked_lm, tmp_path):
    model = load(masked_lm)
    tokens = TOKENS % 60
    expected = AutoModelForMaskedLM.from_pretrained(masked_lm)(tokens).logits[0]
    torch.testing.assert_close(all_logits(model, tokens), expected)
    prompts = [[20, 21], [22, 23, 24, 25, 26]]
    single, batched = (generate(model, prompts, gen_length=8, batch_size=size) for size in (1, 2))
    assert [answer.canvas for answer in single] == [answer.canvas for answer in batched]
    tuning = tune(model, AdapterSettings(lora_rank=2), seed=0, pad_ids=model.spec.tokens.free[:2])
    assert tuning.trains_rows
    for weight in model.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.linspace(-1, 1, weight.shape[-1])
    tuning.save(tmp_path)
    for merge in (False, True):
        torch.testing.assert_close(
            all_logits(load(masked_lm, tmp_path, merge), tokens), all_logits(model, tokens), atol=1e-4, rtol=0
        )


def test_an_adapter_for_another_base_is_refused(tmp_path):
    for base, other in ((LLADA, DREAM), (DREAM, LLADA)):
        with pytest.raises(UserError, match="does not fit"):
            load(base, other / "adapter")
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="lacks 1 tensor,"):
        load(LLADA, adapter)


def test_a_pickled_adapter_may_hold_tensors_only(tmp_path):
    adapter = shutil.copytree(
        LLADA / "adapter", tmp_path / "adapter", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save(load_file(LLADA / "adapter" / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    assert torch.equal(all_logits(load(LLADA, adapter)), all_logits(load(LLADA, LLADA / "adapter")))
    torch.save({"weight": AdapterSettings()}, adapter / "adapter_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load(LLADA, adapter)


SHARD = "model-00002-of-00003.safetensors"


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        (SHARD, None, f"has no {SHARD}"),
        (SHARD, lambda data: data[:-100], "is damaged"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data.replace(b'"alibi": false', b'"alibi": true'), "sets alibi"),
        ("config.json", lambda data: data.replace(b": 160", b": 128"), "does not fit its config"),
        ("config.json", lambda data: data.replace(b'"llada"', b'"gpt2"'), "holds a gpt2 model"),
        ("config.json", lambda data: data.replace(b": 160", b': "160"'), "config.json sets mlp_hidden_size"),
        ("config.json", lambda data: data.replace(b'"n_heads": 4', b'"n_heads": 5'), "cannot have 5 heads"),
        ("config.json", lambda data: data.replace(b": 472", b": 9472"), "config.json sets mask_token_id"),
        ("tokenizer.json", None, "no tokenizer files.*--tokenizer_path"),
        ("tokenizer.json", lambda data: data[:900], "tokenizer.json is not valid JSON"),
        ("tokenizer.json", lambda data: b"{}", "cannot be read.*tokenizer.json"),
        ("generation_config.json", lambda data: data[:9], "generation_config.json is not valid"),
        ("model.safetensors.index.json", lambda data: b"{}", "index.json is damaged"),
        (
            "model.safetensors.index.json",
            lambda data: b'{"weight_map": {"a": 1}}',
            "index.json sets weight_map.a",
        ),
    ],
)
def test_a_broken_model_folder_is_named(tmp_path, name, edit, cause):
    path = shutil.copytree(LLADA, tmp_path / "model") / name
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    with pytest.raises(UserError, match=cause):
        load(path.parent)


def test_trained_rows_are_written_into_bfloat16_weights_at_no_loss(tmp_path):
    tuned(DREAM, tmp_path / "a", lora_alpha=1e-3, **KINDS["rows"])  # LoRA that is too small to merge
    apart, merged = (load(DREAM, tmp_path / "a", merge, dtype="bfloat16") for merge in (False, True))
    assert merged.network.part("head").token_adapter.merged
    assert torch.equal(all_logits(merged), all_logits(apart))
    assert not any(weight.requires_grad for weight in merged.parameters())
