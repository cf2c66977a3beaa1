"""A command that is killed keeps its finished answers, and the same command decodes only the rest."""

import errno
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from benchmark_tools import write_benchmarks
from trials.forks import on_two_ranks

from helpers import LLADA, read_jsonl, write_jsonl
from rainbow_padding import cost
from rainbow_padding.eval.core import answers
from rainbow_padding.eval.core.model import Model
from rainbow_padding.method.sampler.loop import Sampler

MODEL = f"--model_path={LLADA}", "--temperature=1", "--batch_size=2"
GENERATE = "generate", *MODEL, "--input=prompts.jsonl", "--gen_length=4"
TO_FILE = *GENERATE, "--output=out/answers.jsonl"
COMMANDS = {
    "generate": (TO_FILE, "answers.jsonl"),
    "eval-tasks": (
        ("eval-tasks", "--task=running_sum", "--limit=10", "--gen_length=4"),
        "*_generations.json",
    ),
    "sweep": (("sweep", "--input=prompts.jsonl", "--gen_lengths=4"), "cells/*.json"),
    "benchmark": (
        ("sweep", "--task=gsm8k", "--data_dir=data", "--num_fewshot=0", "--gen_lengths=4"),
        "cells/*.json",
    ),
    "diagnose": (("diagnose", "--input=prompts.jsonl", "--limit=5", "--gen_lengths", 3, 4), "diagnose.json"),
}


@pytest.fixture(autouse=True)
def prompts(rainbow, fresh_cache, tmp_path, monkeypatch):
    """Each is asked twice, and gets two answers."""
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)
    return write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": [20 + n % 5] * 3} for n in range(10)])


@pytest.fixture
def spent(monkeypatch):
    """Counts the passes of all rows, and the answers stored. The command is killed at the `limit`-th answer."""
    spent = Counter()
    step = Sampler._step
    append = answers._append_answer

    def counted_step(self, batch, predictor):
        spent["passes"] += len(batch)
        return step(self, batch, predictor)

    def add_until_killed(path, name, answer):
        append(path, name, answer)
        if "text" not in answer:  # diagnose also stores its probes
            return
        spent.update(answers=1, kept_passes=answer["forward_passes"])
        if spent["answers"] == spent["limit"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Sampler, "_step", counted_step)
    monkeypatch.setattr(answers, "_append_answer", add_until_killed)
    return spent


def kept():
    return [path for path in Path().rglob("*.jsonl") if len(path.stem) == 32]


def result(pattern):
    (path,) = Path("out").glob(pattern)
    if path.suffix == ".jsonl":
        return read_jsonl(path)
    # Probabilities follow a batch's shape by rounding, and `metrics` holds a time.
    return json.loads(path.read_text(), parse_float=lambda text: round(float(text), 4)) | {"metrics": None}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_resume_takes_only_the_passes_that_were_left(name, rainbow, spent, monkeypatch):
    monkeypatch.setattr(cost, "QUIET_BELOW_TOKENS", 0)
    write_benchmarks(Path("data"))
    command, pattern = COMMANDS[name]
    command += () if name == "generate" else (*MODEL, "--output_dir=out")
    printed = rainbow(*command)
    whole = spent.copy()
    expected = result(pattern)
    assert f"Work: {whole['answers']} answers" in printed and "with other results" in printed
    shutil.rmtree("out")
    spent.clear()
    spent["limit"] = whole["answers"] * 4 // 5
    rainbow(*command, status=130)
    assert not [*Path("out").glob(pattern), *Path("out").glob("*.partial")]
    left = whole["passes"] - spent["kept_passes"]
    spent.clear()
    assert "Reusing" in rainbow(*command)
    assert 0 < spent["passes"] == left
    assert result(pattern) == expected
    assert bool(kept()) == (name != "generate") and not Path("out/.unfinished").exists()


def test_printed_answers_are_kept_in_the_cache_and_a_cut_line_is_decoded_again(rainbow, spent):
    expected = rainbow(*GENERATE)
    assert "Work:" not in expected
    spent["limit"] = 18
    rainbow(*GENERATE, status=130)
    (path,) = kept()
    assert path.parts[0] == "cache"
    path.write_bytes(path.read_bytes()[:-9])
    printed = rainbow(*GENERATE, "--batch_size=3")
    assert re.sub("Reusing 7 of 10 .*\n", "", printed) == expected != printed
    assert not kept()


@pytest.mark.parametrize(
    "change", ["--seed=1", "--top_k=3", "--dtype=bfloat16", f"--lora_path={LLADA}/adapter", "prompts"]
)
def test_other_work_neither_reuses_nor_deletes_the_answers(change, rainbow, spent, prompts):
    spent["limit"] = 8
    rainbow(*TO_FILE, status=130)
    if change == "prompts":
        write_jsonl(prompts, read_jsonl(prompts)[::-1])
    assert "Reusing" not in rainbow(*TO_FILE, *[change] * (change != "prompts"))
    assert spent["answers"] == 18 and len(kept()) == 1


@pytest.mark.parametrize("name", ["generate", "eval-tasks"])
def test_a_full_disk_at_the_end_loses_nothing_and_the_resume_loads_no_weights(name, rainbow, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command, pattern = COMMANDS[name]
    command += () if name == "generate" else (*MODEL, "--output_dir=out")
    with monkeypatch.context() as full:
        full.setattr("rainbow_padding.files._flush", no_room)
        assert "disk is full" in rainbow(*command, status=2)
    monkeypatch.setattr(Model, "load", None)
    assert "Reusing 10 of 10" in rainbow(*command)
    assert result(pattern)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_cache_is_named_with_the_way_out(rainbow, monkeypatch):
    append = answers._append_answer

    def on_a_full_disk(path, name, answer):
        path.parent.mkdir(parents=True)
        path.symlink_to("/dev/full")
        append(path, name, answer)

    monkeypatch.setattr(answers, "_append_answer", on_a_full_disk)
    printed = rainbow(*GENERATE, status=2)
    assert "disk is full" in printed and "XDG_CACHE_HOME" in printed


def test_a_cache_that_cannot_be_written_costs_a_warning(rainbow):
    Path("cache").touch()
    printed = rainbow(*GENERATE)
    assert "[10]" in printed and "XDG_CACHE_HOME" in printed
    assert "Warning: " + str(Path.cwd()) not in rainbow("generate", *MODEL, "--prompt=Hi", "--gen_length=4")


def test_a_copy_that_finishes_first_does_no_harm(rainbow, monkeypatch):
    append = answers._append_answer
    copies = []

    def add_and_let_a_copy_run(path, name, answer):
        append(path, name, answer)
        if not copies:
            copies.append(None)
            assert "Reusing 1 of 10" in rainbow(*TO_FILE)
            copies.append(result("answers.jsonl"))

    monkeypatch.setattr(answers, "_append_answer", add_and_let_a_copy_run)
    rainbow(*TO_FILE)
    assert result("answers.jsonl") == copies[1] and not kept()


def test_two_processes_finish_what_one_began(rainbow, spent):
    rainbow(*TO_FILE)
    expected = result("answers.jsonl")
    assert expected[0]["output_ids"] != expected[5]["output_ids"]
    shutil.rmtree("out")
    spent["limit"] = 17
    rainbow(*TO_FILE, "--device=cpu", status=130)
    with on_two_ranks(Path.cwd(), *TO_FILE, "--device=cpu") as (first, _):
        assert "Reusing 7 of 10" in first.finish()
    assert result("answers.jsonl") == expected and not kept()
