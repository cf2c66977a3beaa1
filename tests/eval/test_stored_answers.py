"""Stored answers go to the model that wrote them and to no other, and say how they were prompt and graded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from benchmark_tools import write_benchmarks
from safetensors.torch import load_file

from helpers import LLADA

COMMANDS = {
    "sweep": ("--task=running_sum", "--gen_lengths=4", "--output_dir=out"),
    "eval-tasks": ("--task=running_sum", "--gen_length=4", "--output_dir=out"),
    "eval": ("--tasks=running_sum", "--gen_length=4", "--use_cache=out"),
}


@pytest.fixture(params=COMMANDS)
def is_reused(request, rainbow, monkeypatch):
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)

    def run(base, adapter):
        flags = (*COMMANDS[request.param], f"--model_path={base}", f"--lora_path={adapter}", "--limit=1")
        return "Reusing" in rainbow(request.param, *flags)

    return run


def pickled_adapter(folder, scale):
    weights = shutil.copytree(LLADA / "adapter", Path(folder)) / "adapter_model.safetensors"
    torch.save(
        {name: scale * tensor for name, tensor in load_file(weights).items()}, weights.with_suffix(".bin")
    )
    weights.unlink()
    return folder


def test_another_pickled_adapter_of_the_same_name_gets_its_own_answers(is_reused):
    assert not is_reused(LLADA, pickled_adapter("a/final", 1))
    assert is_reused(LLADA, "a/final")
    assert not is_reused(LLADA, pickled_adapter("b/final", -1))


def test_an_edited_adapter_config_is_another_model(is_reused):
    path = shutil.copytree(LLADA / "adapter", Path("run")) / "adapter_config.json"
    assert not is_reused(LLADA, "run")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    assert not is_reused(LLADA, "run")


def test_a_moved_base_finds_its_answers(is_reused):
    assert not is_reused(LLADA, LLADA / "adapter")
    assert is_reused(shutil.copytree(LLADA, "elsewhere", copy_function=shutil.copyfile), LLADA / "adapter")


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
            prompt = f"{expected['prompt']}, {expected['shots']}-shot, one user turn, chat template"
            assert f"{prompt}. Grader: {expected['grader']}" in text
