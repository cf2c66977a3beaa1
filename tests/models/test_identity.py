"""Models are the same or not by their contents, whatever their files are called."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import LLADA, write_jsonl
from rainbow_padding.data.padding import Padding
from rainbow_padding.models import identity
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

WEIGHTS = {name: tensor for path in LLADA.glob("model-*") for name, tensor in load_file(path).items()}


def copy_of_base(folder, weights=WEIGHTS):
    """In one shard, where the original has three."""
    shutil.copytree(LLADA, folder, ignore=shutil.ignore_patterns("model*", "adapter*", "expected*"))
    save_file(weights, folder / "model.safetensors")
    return folder


def identity_of(base, adapter=None):
    settings = ModelSettings(model_path=str(base), lora_path=adapter and str(adapter))
    return identity.model_identity(read_spec(settings))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_paths_shards_and_file_formats_play_no_part(tmp_path):
    base = copy_of_base(tmp_path / "base")
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    targets = json.loads((adapter / "adapter_config.json").read_text())["target_modules"]
    edit(adapter / "adapter_config.json", target_modules=targets[::-1], base_model_name_or_path="elsewhere")
    assert identity_of(base, adapter) == identity_of(LLADA, LLADA / "adapter") != identity_of(LLADA)


def test_every_tensor_both_configs_and_the_template_play_a_part(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "VALUES_PER_TENSOR", 256)  # so that these small tensors are sampled too
    base = copy_of_base(tmp_path / "base")
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    spec = read_spec(ModelSettings(model_path=str(base)))
    seen = set()
    for name, tensor in WEIGHTS.items():
        save_file(WEIGHTS | {name: tensor * 1.001}, base / "model.safetensors")
        seen.add(identity.base_identity(spec))
    seen.add(identity_of(base, adapter))
    edit(adapter / "adapter_config.json", lora_alpha=3)
    seen.add(identity_of(base, adapter))
    edit(base / "config.json", rope_theta=7.0)
    seen.add(identity_of(base, adapter))
    edit(base / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    seen.add(identity_of(base, adapter))
    assert len(seen) == len(WEIGHTS) + 4


@pytest.fixture
def run(rainbow, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    rainbow(f"--model_path={LLADA}", f"--data={data}", "--output_dir=run", "--max_steps=1", "--eval_steps=0")


def test_a_run_resumes_on_a_copy_of_its_base_but_not_on_other_blocks(rainbow, run, tmp_path):
    copy_of_base(tmp_path / "same")
    copy_of_base(tmp_path / "other", {n: w.flip(0) if ".blocks." in n else w for n, w in WEIGHTS.items()})
    resume = "--resume_dir=run", "--max_steps=2"
    assert "other contents of --model_path" in rainbow(*resume, "--model_path=other", status=2)
    assert "from step 1" in rainbow(*resume, "--model_path=same")


def test_an_adapter_on_its_own_export_is_warned_of(rainbow, run):
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    ask = "generate", "--prompt=a", "--gen_length=2", "--lora_path=run"
    assert "other base weights" not in rainbow(*ask)
    assert "other base weights" in rainbow(*ask, "--model_path=merged")


@pytest.mark.parametrize(
    ("place", "pad_num"),
    [
        ("rainbow-padding-llada", 7),
        ("models--quasar529--rainbow-padding-llada/snapshots/abc", 7),
        ("models--someone--rainbow-padding-llada/snapshots/abc", 0),
        ("rainbow-padding-llada-repro/eos", 0),
        ("rainbow-padding-llada/mine", 0),
    ],
)
def test_the_published_adapter_is_known_by_its_whole_name(tmp_path, place, pad_num):
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / place)
    spec = read_spec(ModelSettings(model_path=str(LLADA), lora_path=str(adapter)))
    assert len(Padding.for_decoding(spec).pad_ids) == pad_num
