"""`export`: the merged model is the base plus the adapter, in the base's own layout."""

import json
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
from adapter_tools import KINDS, TOKENS, all_logits, one_still_step, tuned
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from stock_models import write_causal
from trials.small_runs import arguments

from helpers import DREAM, LLADA, edit_json, families, load, read_jsonl, write_jsonl
from rainbow_padding import padding_for
from rainbow_padding.commands import export
from rainbow_padding.models.companions import new_folder
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import D2_STAGE_2, AdapterSettings

LLADA_ADAPTER = f"--model_path={LLADA}", f"--lora_path={LLADA / 'adapter'}", "--output_dir=out"


def layout(folder):
    shards = folder.glob("model*.safetensors")
    return {(path.name, name): tensor.shape for path in shards for name, tensor in load_file(path).items()}


def read(path):
    return json.loads(path.read_text())


@families
@pytest.mark.parametrize("kind", KINDS)
def test_the_export_gives_the_logits_of_base_plus_adapter(rainbow, tmp_path, folder, kind):
    model = tuned(folder, tmp_path / "adapter", **KINDS[kind]).model
    assert "0.0% of the adapter's update" in rainbow(
        "export", f"--model_path={folder}", "--lora_path=adapter", "--output_dir=out"
    )
    torch.testing.assert_close(all_logits(load(tmp_path / "out")), all_logits(model), atol=1e-3, rtol=0)
    assert layout(tmp_path / "out") == layout(folder)
    index = "model.safetensors.index.json"
    assert read(tmp_path / "out" / index) == read(folder / index)


def test_an_adapter_that_carries_a_copy_of_a_base_weight(rainbow, tmp_path):
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    head = 2 * load(LLADA).network.part("head").weight
    copy = {"base_model.model.model.transformer.ff_out.base_layer.weight": head}
    save_file(load_file(adapter / "adapter_model.safetensors") | copy, adapter / "adapter_model.safetensors")
    rainbow("export", f"--model_path={LLADA}", "--lora_path=adapter", "--output_dir=out")
    expected = all_logits(load(LLADA, adapter))
    torch.testing.assert_close(all_logits(load(tmp_path / "out")), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("flags", [{"lora_rank": 2}, {"full_finetune": True}], ids=["lora", "full"])
def test_a_masked_lm_is_exported(rainbow, tmp_path, masked_lm, flags):
    model = load(masked_lm)
    tuning = tune(model, AdapterSettings(**flags), seed=0, pad_ids=model.spec.tokens.free[:2])
    for weight in model.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn(weight.shape)
    tuning.save(tmp_path)
    rainbow("export", f"--model_path={masked_lm}", "--lora_path=.", "--output_dir=out")
    actual, expected = (all_logits(model, TOKENS % 60) for model in (load(tmp_path / "out"), model))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_the_reported_drift_is_that_of_the_files(rainbow, tmp_path):
    assert "Drift" in rainbow("export", *LLADA_ADAPTER, "--dtype=bfloat16")
    base, exact, stored = (
        model.network.state_dict()
        for model in (load(LLADA), load(LLADA, LLADA / "adapter", merge=True), load(tmp_path / "out"))
    )
    changed = [name for name in base if not torch.equal(base[name], exact[name])]
    error, update = (
        torch.cat([(state[name] - exact[name]).flatten() for name in changed]).norm()
        for state in (stored, base)
    )
    assert read(tmp_path / "out/run.json")["export"]["drift"] == pytest.approx(
        float(error / update), rel=1e-2
    )
    assert read(tmp_path / "out/config.json")["torch_dtype"] == "bfloat16"
    assert {t.dtype for t in load_file(next(tmp_path.glob("out/*.safetensors"))).values()} == {torch.bfloat16}


def test_an_export_remembers_how_to_decode_and_names_no_local_path(rainbow, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "response": "Hello"}])
    base = shutil.copytree(DREAM, tmp_path / "base")
    edit_json(base / "config.json", _name_or_path=str(base))
    edit_json(base / "tokenizer_config.json", name_or_path=str(base))
    flags = "--data=chats.jsonl", "--pad_num=3", "--max_steps=1", "--eval_steps=0", "--output_dir=run"
    rainbow("any-order-sft", f"--model_path={base}", *flags)
    rainbow("export", "--lora_path=run", "--output_dir=out")
    model = load(tmp_path / "out")
    assert padding_for(model).pad_ids == (480, 481, 482) and "any_order" in model.spec.run
    assert "[480, 481, 482]" in ModelCard.load(tmp_path / "out/README.md").text
    for path in [*Path("out").iterdir(), *Path("run").rglob("adapter_config.json"), Path("run/README.md")]:
        assert not any(str(place).encode() in path.read_bytes() for place in (tmp_path, DREAM))


def test_an_export_has_its_runs_pads_and_thinking_or_says_unknown(rainbow):
    one_still_step(rainbow, "--pad_num=7")
    edit_json(Path("run/run.json"), enable_thinking=True)
    assert "contradicts" in rainbow("export", "--lora_path=run", "--pad_num=3", "--output_dir=out", status=2)
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("run.json", "checkpoints"))
    for name, flags in {"run": [], "bare": [], "told": ["--lora_path=bare", "--pad_num=7"]}.items():
        rainbow("export", f"--lora_path={name}", f"--output_dir={name}-out", *flags)
    run, bare, told = (read(Path(f"{name}-out/run.json")) for name in ("run", "bare", "told"))
    assert run["padding"] == told["padding"] == read(Path("run/run.json"))["padding"]
    assert run["enable_thinking"] and bare["padding"]["scheme"] == "unknown"


@pytest.mark.parametrize(("source", "kept"), [("/data/test.csv", "./test.csv"), ("me/puzzles", "me/puzzles")])
def test_an_export_names_the_items_that_its_run_trained_on(rainbow, source, kept):
    one_still_step(rainbow)
    edit_json(Path("run/run.json"), settings={"task": "sudoku", "train_data": source})
    rainbow("export", "--lora_path=run", "--output_dir=out")
    assert read(Path("out/run.json"))["settings"]["train_data"] == kept


@pytest.mark.parametrize("save_steps", [2, 4])
def test_a_kill_just_after_the_last_checkpoint_leaves_no_stale_export(rainbow, tmp_path, save_steps):
    rainbow(*arguments("sft", tmp_path, "run", max_steps=4, save_steps=save_steps))
    expected = all_logits(load(DREAM, "run"))
    for path in Path("run").glob("adapter_*"):
        path.unlink()
    for path in Path("run").glob("checkpoints/step-000002/adapter_*"):
        shutil.copy(path, "run")
    assert "unfinished" not in rainbow("export", "--lora_path=run", "--output_dir=out")
    torch.testing.assert_close(all_logits(load("out")), expected, atol=1e-3, rtol=0)
    assert torch.equal(all_logits(load(DREAM, "run")), expected)


def test_a_second_job_is_kept_out_of_the_folder(rainbow, tmp_path):
    write_causal(tmp_path / "causal", "llama")
    with new_folder(tmp_path / "out") as first:
        for command in (["export", *LLADA_ADAPTER], ["convert", "--model_path=causal", "--output_dir=out"]):
            assert f"Another job is writing to {tmp_path / 'out'}." in rainbow(*command, status=2)
        (first / "mine").touch()
    assert {path.name for path in [*tmp_path.iterdir(), *Path("out").iterdir()]} == {"causal", "out", "mine"}


def test_mistakes_leave_nothing_behind(rainbow, tmp_path):
    broken = shutil.copytree(LLADA, tmp_path / "broken")
    (broken / "model-00003-of-00003.safetensors").write_bytes(b"cut short")
    config = broken / "adapter/adapter_config.json"
    config.write_text(json.dumps(read(config) | {"use_dora": True}))
    for flag, cause in [
        (f"--model_path={DREAM}", "does not fit"),
        ("--model_path=broken", "is damaged"),
        ("--lora_path=broken/adapter", "Only plain LoRA"),
        ("--output_dir=broken", "not an empty folder"),
    ]:
        assert cause in rainbow("export", *LLADA_ADAPTER, flag, status=2)
        assert list(tmp_path.iterdir()) == [broken]


def test_it_pushes_only_when_asked_and_a_failed_push_loses_nothing(rainbow, tmp_path, monkeypatch):
    hub = create_autospec(HfApi, instance=True)
    hub.create_repo.return_value.repo_id = "me/tuned"
    monkeypatch.setattr(export, "HfApi", lambda: hub)
    rainbow("export", *LLADA_ADAPTER, "--output_dir=local")
    assert not hub.mock_calls
    rainbow("export", *LLADA_ADAPTER, "--push_to_hub=tuned")
    hub.create_repo.assert_called_once_with("tuned", private=True, exist_ok=True)
    hub.upload_folder.assert_called_once_with(repo_id="me/tuned", folder_path=Path("out"))
    hub.upload_folder.side_effect = ConnectionError("no route")
    printed = rainbow("export", *LLADA_ADAPTER, "--output_dir=kept", "--push_to_hub=tuned", status=2)
    assert "hf upload me/tuned kept" in printed and layout(tmp_path / "kept") == layout(LLADA)


def test_an_unfinished_run_is_exported_with_a_warning(rainbow, tmp_path):
    one_still_step(rainbow)
    assert "unfinished" not in rainbow("export", "--lora_path=run", "--output_dir=whole")
    edit_json(tmp_path / "run/run.json", total_steps=40)
    assert "step 1 of 40" in rainbow("export", "--lora_path=run", "--output_dir=part")


@pytest.fixture
def cached_d2(tmp_path, monkeypatch):
    """The hub's cache as an offline machine has it: the weights and the small files, but none of the code."""
    folder = shutil.copytree(LLADA, tmp_path / "snapshot")

    def offline(source, allow_patterns, **_):
        if "*.py" in allow_patterns:
            raise LocalEntryNotFoundError("The cached snapshot is incomplete.")
        return folder

    monkeypatch.setattr("rainbow_padding.models.sources.snapshot_download", offline)
    return f"--model_path={D2_STAGE_2}"


def test_an_export_works_offline_and_keeps_d2s_attention(rainbow, tmp_path, cached_d2):
    assert "*.py" in rainbow("export", *LLADA_ADAPTER, cached_d2)
    model = load(tmp_path / "out")
    assert model.spec.any_order_block_length == 32
    torch.testing.assert_close(
        all_logits(model), all_logits(load(LLADA, LLADA / "adapter")), atol=1e-3, rtol=0
    )


def test_d2s_checkpoints_decode_with_any_order_attention_unasked(rainbow, tmp_path, cached_d2):
    def answer(*flags):
        Path("answer.jsonl").unlink(missing_ok=True)
        rainbow("generate", "--prompt=Hi", "--gen_length=32", "--output=answer.jsonl", *flags)
        return read_jsonl("answer.jsonl")[0]["output_ids"]

    shutil.copytree(LLADA, download := Path(D2_STAGE_2).name)
    requested = answer(f"--model_path={LLADA}", "--any_order")
    assert (
        answer(cached_d2)
        == answer(f"--model_path={download}")
        == requested
        != answer(f"--model_path={LLADA}")
    )
    rainbow("diagnose", cached_d2, "--limit=1", "--gen_lengths=32,64", "--output_dir=out")
    assert read(tmp_path / "out/diagnose.json")["runs"][0]["canvases"][0]["settings"]["any_order"]
