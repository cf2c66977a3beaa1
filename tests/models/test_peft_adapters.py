"""Other people's adapters give PEFT's own logits on every path, or are refused."""

import json
import shutil

import pytest
import torch
from adapter_tools import TOKENS, all_logits, one_still_step, stock_logits, stock_qwen
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM

from helpers import DREAM, FAULTS, LLADA, edit_json, families, load
from rainbow_padding import UserError
from rainbow_padding.cli import main
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings

WEIGHTS = "adapter_model.safetensors"
PLAIN = {
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"layers.1.self_attn.v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    "some_layers": {"layers_to_transform": [1], "exclude_modules": ["v_proj"]},
    "regex": {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    "all_biases": {"bias": "all"},
    "saved_head": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    "saved_block": {"modules_to_save": ["mlp"]},
    "lora_on_head": {"target_modules": ["lm_head"]},
    "token_rows": {"trainable_token_indices": [5, 9]},
    "rslora_rows": {"trainable_token_indices": [5, 9], "use_rslora": True, "layers_to_transform": [1]},
    "copied_embedding": {},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
}
VARIANTS = {
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "lora_bias": {"lora_bias": True, "target_modules": ["v_proj", "up_proj"]},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.PeftWarning")


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def made_by_peft(network, folder, copies=False, **options):
    """Save an adapter whose every weight has moved, and return the model that has it."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]} | options)
        model = get_peft_model(network, config)
        for name, weight in model.named_parameters():
            if weight.requires_grad or (copies and ("embed" in name or "lm_head" in name)):
                weight.data += 0.03 * torch.randn(weight.shape)
    model.save_pretrained(folder, save_embedding_layers=copies or "auto")
    return model.eval()


def trained_on(folder, target, base=DREAM, **start):
    """Save a new adapter that has not moved from its parent or warm start."""
    settings = AdapterSettings(lora_rank=2, train_pad_rows="on" if "parent" in start else "off")
    model = load(base)
    target.mkdir()
    tune(model, settings, seed=0, pad_ids=(), **dict.fromkeys(start, folder)).save(target)
    return target


def export(base, adapter, target):
    main(["export", f"--model_path={base}", f"--lora_path={adapter}", f"--output_dir={target}"])
    return load(target)


@pytest.mark.parametrize("kind", PLAIN | VARIANTS)
def test_an_adapter_gives_pefts_logits_on_every_path_or_is_refused(kind, tmp_path):
    adapter = tmp_path / "adapter"
    options = (PLAIN | VARIANTS)[kind]
    expected = stock_logits(made_by_peft(stock_qwen(), adapter, kind == "copied_embedding", **options))
    assert not torch.allclose(expected, stock_logits(stock_qwen()), atol=1e-2)
    for merge in (False, True):
        close(all_logits(load(DREAM, adapter, merge)), expected)
    low = all_logits(load(DREAM, adapter, merge=True, dtype="bfloat16"))
    assert (low - expected).norm() / expected.norm() < 0.15

    runs = [trained_on(adapter, tmp_path / "warm", warm_start=True)]
    if kind in PLAIN:
        runs.append(trained_on(adapter, tmp_path / "child", parent=True))
        runs.append(trained_on(runs[-1], tmp_path / "grandchild", parent=True))
        close(all_logits(export(DREAM, adapter, tmp_path / "out")), expected)
        close(all_logits(export(DREAM, runs[-1], tmp_path / "out2")), expected)
        runs.append(tmp_path / "alone")
        main(
            [
                "export",
                f"--model_path={DREAM}",
                f"--lora_path={adapter}",
                f"--output_dir={runs[-1]}",
                "--layout=adapter",
            ]
        )
    else:
        with pytest.raises(UserError, match="Only plain LoRA"):
            trained_on(adapter, tmp_path / "child", parent=True)
        with pytest.raises(SystemExit, match="2"):
            export(DREAM, adapter, tmp_path / "out")
    for run in runs:
        close(all_logits(load(DREAM, run, merge=True)), expected)
        close(stock_logits(PeftModel.from_pretrained(stock_qwen(), run)), expected)


@pytest.mark.parametrize(
    ("name", "base"), [("svd_init", DREAM), ("lora_bias", LLADA), ("trained_biases", DREAM)]
)
def test_stored_adapters_give_their_stored_logits(name, base):
    expected = load_file(FAULTS / name / "expected.safetensors")
    actual = all_logits(load(base, FAULTS / name, merge=True), expected["input_ids"])
    close(actual, expected["logits"].flatten(0, -2))


def test_a_run_keeps_its_parents_trained_biases(rainbow):
    one_still_step(rainbow, f"--model_path={DREAM}", f"--lora_path={FAULTS / 'trained_biases'}")
    expected = load_file(FAULTS / "trained_biases/expected.safetensors")
    close(all_logits(load(DREAM, "run"), expected["input_ids"]), expected["logits"].flatten(0, -2))


@families
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", "base_model.model.model."),
        ("base_model.model.model.", "base_model.model."),
        ("base_model.model.", ""),
        ("base_model.model.", "module._orig_mod.base_model.model."),
        (".1.", ".1._checkpoint_wrapped_module."),
        (".weight", ".default.weight"),
    ],
)
def test_a_wrappers_names_are_taken_off(folder, old, new, tmp_path):
    adapter = shutil.copytree(folder / "adapter", tmp_path / "adapter")
    weights = load_file(adapter / WEIGHTS)
    save_file({key.replace(old, new): tensor for key, tensor in weights.items()}, adapter / WEIGHTS)
    assert torch.equal(all_logits(load(folder, adapter)), all_logits(load(folder, folder / "adapter")))


def test_the_patterns_of_a_wrapped_network_keep_their_meaning(tmp_path):
    qwen = stock_qwen()
    wrapper = torch.nn.Module()
    adapter = tmp_path / "adapter"
    wrapper.model = qwen
    made_by_peft(
        wrapper,
        adapter,
        target_modules=r"model\.model\.layers\.[01]\.self_attn\.[qv]_proj",
        alpha_pattern={"model.model.layers.0.self_attn.v_proj": 50},
        rank_pattern={r"^model\.model\.layers\.1\..*": 2},
        modules_to_save=["model.lm_head"],
    )
    runs = [trained_on(adapter, tmp_path / role, **{role: True}) for role in ("parent", "warm_start")]
    for model in (
        *(load(DREAM, folder) for folder in (adapter, *runs)),
        export(DREAM, adapter, tmp_path / "out"),
    ):
        close(all_logits(model), stock_logits(qwen))


@pytest.mark.parametrize("changed", ["lora_on_head", "saved_embedding", "saved_head"])
def test_a_change_to_one_of_two_tied_weights_leaves_the_other(masked_lm, changed, tmp_path):
    model = load(masked_lm)
    tokens = TOKENS % 60
    options = {
        "lora_on_head": {"target_modules": [model.head_path]},
        "saved_embedding": {
            "target_modules": model.lora_targets[:1],
            "modules_to_save": [model.embedding_path],
        },
        "saved_head": {"target_modules": model.lora_targets[:1], "modules_to_save": [model.head_path]},
    }[changed]
    adapter = tmp_path / "adapter"
    stock = made_by_peft(AutoModelForMaskedLM.from_pretrained(masked_lm), adapter, **options)
    for actual in (load(masked_lm, adapter, merge=True), export(masked_lm, adapter, tmp_path / "out")):
        close(all_logits(actual, tokens), stock(input_ids=tokens).logits[0].detach())


@pytest.mark.parametrize(
    "change",
    [
        {"layer_replication": [[0, 2], [1, 3]]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
        {"init_lora_weights": "corda"},
        {"lora_alpha": "16"},
        {"r": None},
        {"use_rslora": "false"},
    ],
    ids=json.dumps,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(change, tmp_path):
    adapter = shutil.copytree(DREAM / "adapter", tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(UserError, match=f"adapter_config.json sets {next(iter(change))}"):
        load(DREAM, adapter)


def test_a_resized_embedding_is_named(tmp_path):
    qwen = stock_qwen()
    qwen.resize_token_embeddings(520, mean_resizing=False)
    made_by_peft(qwen, tmp_path, copies=True)
    with pytest.raises(UserError, match="resized"):
        load(DREAM, tmp_path)
