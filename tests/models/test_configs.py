"""A key or a tensor in a model's files is used, refused or named."""

import random
import shutil
import string

import pytest
import torch
from adapter_tools import all_logits, stock_logits, stock_qwen
from safetensors.torch import load_file, save_file

from helpers import DREAM, FAULTS, LLADA, edit_json, families, load
from rainbow_padding import UserError


@pytest.fixture
def dream(tmp_path):
    return shutil.copytree(DREAM, tmp_path / "model")


@families
def test_the_published_files_need_no_warning(folder, capsys):
    load(folder, folder / "adapter")
    assert capsys.readouterr().err == ""


def test_a_masked_lms_own_files_need_no_warning(masked_lm, capsys):
    load(masked_lm)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        {"rope_theta": 300, "rope_scaling": {"type": "default"}},
        {"head_dim": 16, "layer_types": ["full_attention"] * 3, "sliding_window": 2, "is_causal": False},
    ],
    ids=lambda change: "+".join(change),
)
def test_newer_keys_give_the_logits_of_transformers(dream, change, capsys):
    edit_json(dream / "config.json", **change)
    torch.testing.assert_close(all_logits(load(dream)), stock_logits(stock_qwen(dream)), atol=1e-3, rtol=0)
    assert "Warning" not in capsys.readouterr().err


def test_two_values_of_rope_theta_are_refused_until_they_agree(dream):
    shutil.copy(FAULTS / "rope_parameters/config.json", dream)
    with pytest.raises(UserError, match=r"rope_theta to 10000.0 and rope_parameters.rope_theta to 1000000.0"):
        load(dream)
    edit_json(dream / "config.json", rope_theta=1e6)
    expected = load_file(FAULTS / "rope_parameters/expected.safetensors")
    actual = all_logits(load(dream), expected["input_ids"])
    torch.testing.assert_close(actual, expected["logits"].flatten(0, -2), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope_parameters", {"rope_type": "yarn", "factor": 4.0}),
        ("rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("partial_rotary_factor", 0.5),
        ("head_dim", 32),
        ("layer_types", ["sliding_attention"] * 3),
        ("use_sliding_window", True),
        ("is_causal", True),
        ("rms_norm_eps", "1e-6"),
        ("num_hidden_layers", 3.5),
        ("eos_token_id", "<|endoftext|>"),
    ],
)
def test_a_key_that_would_change_the_logits_is_refused(dream, key, value):
    edit_json(dream / "config.json", **{key: value})
    with pytest.raises(UserError, match=f"config.json sets {key}"):
        load(dream)


def test_two_sets_of_weights_in_one_folder_are_refused(dream):
    save_file(load(DREAM).network.state_dict(), dream / "model.safetensors")
    with pytest.raises(UserError, match="has both"):
        load(dream)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", lambda path: edit_json(path, num_hidden_layers="two", n_layers="two")),
        ("config.json", lambda path: edit_json(path, vocab_size=None)),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9])),
    ],
)
def test_a_damaged_masked_lm_is_named(masked_lm, tmp_path, name, damage):
    damage(shutil.copytree(masked_lm, tmp_path / "model") / name)
    with pytest.raises(UserError, match=name.removeprefix("model.")):
        load(tmp_path / "model")


@pytest.mark.parametrize("seed", range(12))
def test_an_unknown_key_or_tensor_is_named(masked_lm, tmp_path, capsys, seed):
    draw = random.Random(f"{seed} {masked_lm.name[0]}")
    folder = shutil.copytree([LLADA, DREAM, masked_lm][seed % 3], tmp_path / "model")
    adapter = folder / "adapter" if (folder / "adapter").exists() else None
    part = adapter if adapter and seed % 2 else folder
    word = "".join(draw.choices(string.ascii_lowercase, k=9))
    if seed < 6:
        (config,) = part.glob("adapter_config.json" if part == adapter else "config.json")
        edit_json(config, **{word: draw.choice([True, False, None, 0.5, "on", [1], {"a": 2}])})
    else:
        shard = draw.choice(sorted(part.glob("*model*.safetensors")))
        tensors = load_file(shard)
        like = draw.choice(sorted(tensors))
        names = like.split(".")
        names.insert(draw.randrange(len(names) + 1), word)
        save_file(tensors | {".".join(names): tensors[like].clone()}, shard, metadata={"format": "pt"})
    try:
        load(folder, adapter)
        message = capsys.readouterr().err
    except UserError as error:
        message = str(error)
    assert word in message
