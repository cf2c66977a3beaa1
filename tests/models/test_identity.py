"""Models are the same or not by their contents, whatever their files are called."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapter_tools import all_logits
from safetensors.torch import load_file, save_file

from helpers import LLADA, load, write_jsonl
from rainbow_padding import UserError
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


@pytest.mark.parametrize(
    "command",
    [
        "generate --prompt=a --gen_length=2",
        "sweep --input=rows.jsonl --gen_lengths=2 --output_dir=out",
        "export --output_dir=out",
        "sft --data=rows.jsonl --max_steps=1 --eval_steps=0 --output_dir=out",
    ],
    ids=lambda command: command.split()[0],
)
def test_an_adapter_on_its_own_export_needs_a_flag(rainbow, run, command):
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    ask = *command.split(), "--lora_path=run", "--model_path=merged"
    assert "--allow_other_base" in rainbow(*ask, status=2) and not list(Path().glob("out/[!.]*"))
    rainbow(*ask, "--allow_other_base")
    if command.startswith("export"):
        records = [json.loads(Path(name, "run.json").read_text())["export"] for name in ("merged", "out")]
        assert [record["other_base"] for record in records] == [False, True]
        assert [load(name).spec.has_other_base for name in ("merged", "out")] == [False, True]
    if command.startswith("sft"):
        assert json.loads(Path("out/run.json").read_text())["settings"]["allow_other_base"]


@pytest.mark.parametrize("base_is_at_hand", [False, True])
def test_a_runs_adapter_files_alone_are_refused_on_its_export(rainbow, run, base_is_at_hand):
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("run.json", "checkpoints"))
    if base_is_at_hand:
        shutil.copytree(LLADA, LLADA.name)
    with pytest.raises(UserError, match="--allow_other_base"):
        load("merged", "bare")
    assert torch.equal(all_logits(load(LLADA, "bare")), all_logits(load(LLADA, "run")))


@pytest.mark.parametrize("source", ["run", "exported"])
def test_adapter_files_alone_are_refused_on_other_weights_of_the_same_shape(rainbow, run, tmp_path, source):
    rainbow("export", "--lora_path=run", "--layout=adapter", "--output_dir=exported")
    shutil.copytree(source, "bare", ignore=shutil.ignore_patterns("run.json", "checkpoints"))
    other = copy_of_base(tmp_path / "other", {name: 1.02 * weight for name, weight in WEIGHTS.items()})
    with pytest.raises(UserError, match="other base weights"):
        load(other, "bare")
    load(copy_of_base(tmp_path / "same"), "bare")


def test_a_base_that_was_edited_in_place_is_called_that(run, tmp_path):
    base = copy_of_base(tmp_path / "base")
    recorded = json.loads(Path("run/run.json").read_text())["base"]
    edit(Path("run/run.json"), base={"model_path": str(base), "identity": recorded["identity"]})
    load(base, "run")
    edit(base / "config.json", max_sequence_length=2048)
    with pytest.raises(UserError, match=r"or the config\.json of .* have changed"):
        load(base, "run")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_copy_of_the_base_in_any_dtype_is_the_base(run, tmp_path, dtype):
    same = copy_of_base(tmp_path / "same", {name: weight.to(dtype) for name, weight in WEIGHTS.items()})
    edit(same / "config.json", bos_token_id=1)
    assert not load(same, "run").spec.has_other_base
    other = copy_of_base(
        tmp_path / "other", {name: 1.02 * weight.to(dtype) for name, weight in WEIGHTS.items()}
    )
    with pytest.raises(UserError, match="other base weights"):
        load(other, "run")
    assert load(other, "run", allow_other_base=True).spec.has_other_base


def test_a_folder_with_a_model_and_an_adapter_must_say_which_is_meant(tmp_path):
    both = shutil.copytree(LLADA / "adapter", copy_of_base(tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(UserError, match="also holds an adapter"):
        load(both)
    assert torch.equal(all_logits(load(both, both)), all_logits(load(LLADA, LLADA / "adapter")))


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
