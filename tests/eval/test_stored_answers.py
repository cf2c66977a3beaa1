"""Stored answers go to the model that wrote them and to no other, and say how they were asked and graded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from benchmark_tools import write_benchmarks
from safetensors.torch import load_file

from helpers import LLADA
from rainbow_padding.files import digest, stamps

COMMANDS = {
    "sweep": ("--task=running_sum", "--gen_lengths=4", "--output_dir=out"),
    "eval-tasks": ("--task=running_sum", "--gen_length=4", "--output_dir=out"),
    "eval": ("--tasks=running_sum", "--gen_length=4", "--use_cache=out"),
}


@pytest.fixture(params=COMMANDS)
def is_reused(request, rainbow, monkeypatch):
    """Where the other commands decode again, `eval-tasks` refuses to replace its file."""
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)

    def run(base, adapter, *, is_other=False):
        status = 2 if is_other and request.param == "eval-tasks" else 0
        flags = (*COMMANDS[request.param], f"--model_path={base}", f"--lora_path={adapter}", "--limit=1")
        printed = rainbow(request.param, *flags, status=status)
        assert ("generations of other weights" in printed) == bool(status)
        return any(word in printed for word in ("reused 1", "Reusing", "Resuming"))

    return run


def pickled_adapter(folder, scale):
    weights = shutil.copytree(LLADA / "adapter", Path(folder)) / "adapter_model.safetensors"
    torch.save({name: scale * one for name, one in load_file(weights).items()}, weights.with_suffix(".bin"))
    weights.unlink()
    return folder


def test_another_pickled_adapter_of_the_same_name_gets_its_own_answers(is_reused):
    assert not is_reused(LLADA, pickled_adapter("a/final", 1))
    assert is_reused(LLADA, "a/final")
    assert not is_reused(LLADA, pickled_adapter("b/final", -1), is_other=True)


def test_an_edited_adapter_config_is_another_model(is_reused):
    path = shutil.copytree(LLADA / "adapter", Path("run")) / "adapter_config.json"
    assert not is_reused(LLADA, "run")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    assert not is_reused(LLADA, "run", is_other=True)


def test_a_moved_base_finds_its_answers(is_reused):
    assert not is_reused(LLADA, LLADA / "adapter")
    assert is_reused(shutil.copytree(LLADA, "elsewhere", copy_function=shutil.copyfile), LLADA / "adapter")


def test_a_benchmarks_cells_follow_the_contents_of_its_files(rainbow, monkeypatch):
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)
    flags = ("--model_path", LLADA, "--task=gsm8k", "--num_fewshot=0", "--gen_lengths=4", "--limit=1")
    rainbow("sweep", *flags, "--data_dir", write_benchmarks(Path("data")))
    assert "reused 1" in rainbow("sweep", *flags, "--data_dir", write_benchmarks(Path("copy")))
    path = Path("copy/gsm8k/test.jsonl")
    path.write_text(path.read_text().replace("#### 2", "#### 3"))
    assert "reused" not in rainbow("sweep", *flags, "--data_dir=copy")


@pytest.mark.parametrize("is_of_0_1_0", [False, True])
def test_a_cell_of_many_turns_is_found_only_for_many_turns(rainbow, monkeypatch, is_of_0_1_0):
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)
    flags = ("--model_path", LLADA, "--task=gsm8k", "--num_fewshot=1", "--gen_lengths=4", "--limit=1")
    flags += ("--data_dir", write_benchmarks(Path("data")), "--output_dir=out")
    if is_of_0_1_0:
        # The name that 0.1.0 gave the cell, spelled out here.
        model = [str(LLADA), stamps(LLADA.iterdir()), [], [], False]
        asked = ["gsm8k", 1, 1, stamps(Path("data/gsm8k").iterdir())]
        sampler = {
            "gen_length": 4,
            "steps": 4,
            "block_length": 4,
            "alg": "confidence",
            "rank_temperature": 1.0,
        }
        sampler |= {"ban_pads": False, "fill_tail": False, "start_length": 4, "batch_size": 1}
        old_name = digest([[model, "cpu", "float32", asked], sampler])
    rainbow("sweep", *flags, "--fewshot_as_multiturn")
    if is_of_0_1_0:
        (cell,) = Path("out/cells").glob("*.json")
        cell.rename(cell.with_stem(old_name))
    assert "reused" not in rainbow("sweep", *flags)
    assert "reused 1" in rainbow("sweep", *flags, "--fewshot_as_multiturn", "true")


def test_two_results_named_gsm8k_say_whose_prompt_and_grader_they_had(rainbow):
    base = shutil.copytree(LLADA, Path("base"))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_sequence_length": 2048}))
    Path("grid.toml").write_text('[arms]\nsft = { max_steps = 1, eval_steps = 0 }\nrl = { command = "rl" }')
    Path("chats.jsonl").write_text('{"prompt": "Hi", "response": "Hello"}\n')
    flags = ("--model_path=base", "--task=gsm8k", "--data_dir", write_benchmarks(Path("data")), "--limit=1")
    turns = {"fewshot_as_multiturn": False, "chat_template": True}
    grader = "lm-eval 0.4.13 exact_match,flexible-extract"
    lm_eval = {"prompt": "lm-eval gsm8k", "grader": grader, "shots": 2} | turns
    d2 = {"prompt": "d2-style gsm8k", "grader": "rainbow-padding gsm8k", "shots": 0} | turns
    study = "study --grid=grid.toml --arms=sft --seeds=1 --data=chats.jsonl --gen_lengths=4"
    for line, pattern, expected in [
        ("sweep --num_fewshot=2 --gen_lengths=4", "sweep.json", lm_eval),
        (study, "grid/study.json", d2),
        ("eval-tasks --gen_length=4", "*_results.json", d2),
    ]:
        folder = Path(line.split()[0])
        printed = rainbow(*line.split(), *flags, f"--output_dir={folder}")
        (path,) = folder.glob(pattern)
        result = json.loads(path.read_text())
        assert (result["task"], result.get("protocol")) == ("gsm8k", expected)
        for text in (printed, *(page.read_text() for page in folder.rglob("report.html"))):
            asked = f"{expected['prompt']}, {expected['shots']}-shot, one user turn, chat template"
            assert f"{asked}. Grader: {expected['grader']}" in text
