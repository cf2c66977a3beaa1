"""Padding schemes that are functions: the shipped examples, their faults, and the shortcuts that they allow."""

import json
import pickle
import random
import shutil
from itertools import cycle
from pathlib import Path

import pytest
import torch

import rainbow_padding as rp
from helpers import LLADA, ROOT, load, read_jsonl, write_jsonl
from rainbow_padding.method.any_order.sft import padded_answer
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import denoising_loss, make_batch
from rainbow_padding.objects import reference_to

EXAMPLES = ROOT / "docs/examples/scheme.py"
ROWS = [
    {"input_ids": [20, 21, 30], "prompt_length": 2},
    {"input_ids": [20, 31, 32, 33, 34], "prompt_length": 1},
]


def padding_of(scheme):
    return rp.Padding(9, (1, 2, 3), reference_to(scheme) if callable(scheme) else f"{EXAMPLES}:{scheme}")


def by_answer(tail: rp.Tail):
    return [tail.eos] + [tail.pads[tail.answer[-1] % 3]] * (tail.length - 1)


def by_position(tail):
    return [tail.eos] + [tail.pads[(tail.start + slot) % 3] for slot in range(1, tail.length)]


def by_chance(tail):
    return [tail.eos, *tail.rng.choices(tail.pads, k=tail.length - 1)]


def by_a_rare_answer(tail):
    return [tail.eos] + [tail.pads[77777 in tail.answer]] * (tail.length - 1)


def eos_in_mid_cycle(tail):
    return ([tail.eos] + [tail.pads[0], tail.eos, tail.pads[1]] * tail.length)[: tail.length]


@pytest.mark.parametrize(
    ("scheme", "first", "second"),
    [
        ("countdown", [9, 2, 1, 3, 2, 1], [9, 3, 2, 1]),
        ("eos_each_cycle", [9, 1, 2, 3, 9, 1], [9, 1, 2, 3]),
        (by_answer, [9, 1, 1, 1, 1, 1], [9, 2, 2, 2]),
        (by_position, [9, 2, 3, 1, 2, 3], [9, 1, 2, 3]),
    ],
)
def test_a_function_lays_out_each_rows_tail(scheme, first, second):
    padding = padding_of(scheme)
    labels = rp.PaddingCollator(padding, 9, "fixed")(ROWS)["labels"].tolist()
    assert labels == [[-100, -100, 30, *first], [-100, 31, 32, 33, 34, *second]]
    assert padded_answer(ROWS[0] | {"truncated": False}, padding, 7, 99) == [30, *first]
    assert rp.PaddingCollator(padding, 5, "fixed")(ROWS)["input_ids"][1].tolist() == ROWS[1]["input_ids"]


def test_draws_follow_the_key_and_a_padding_can_go_to_a_loaders_worker():
    padding = padding_of(by_chance)
    assert padding.tail(40, "a") == pickle.loads(pickle.dumps(padding)).tail(40, "a") != padding.tail(40, "b")


def test_python_takes_the_function_itself():
    padding = rp.padding_for(load(LLADA), 3, by_answer)
    assert padding.tail(3, answer=[5]) == [padding.eos, padding.pad_ids[2], padding.pad_ids[2]]


def test_only_the_first_eos_counts_as_the_end_of_an_answer():
    model = load(LLADA)
    padding = rp.padding_for(model, 3, f"{EXAMPLES}:eos_each_cycle")
    collator = rp.PaddingCollator(padding, 14, "fixed")
    batch = make_batch(ROWS, [0, 1], 0, collator, model.spec.family, SFTSettings(fully_masked=0.999999))
    with torch.no_grad():
        tally = denoising_loss(model, batch, padding.pad_ids)[1]
    counts = {name: int(count) for name, (_, count) in tally.items()}
    assert counts == {"content_loss": 1 + 4, "eos_loss": 2, "pad_loss": 10 + 8}


@pytest.mark.parametrize(
    "scheme", ["countdown", by_answer, by_position, by_chance, by_a_rare_answer, eos_in_mid_cycle]
)
def test_a_tail_that_is_no_fixed_cycle_is_neither_filled_nor_grown(scheme):
    spec = load(LLADA).spec
    padding = padding_of(scheme)
    fast = SamplerSettings(fast=True).for_model(spec, padding)
    assert (fast.fill_tail, fast.start_length, fast.cache, fast.threshold) == (False, 128, "live", 0.9)
    for flags in ({"fill_tail": True}, {"start_length": 32}):
        with pytest.raises(rp.UserError, match="need a fixed cycle"):
            SamplerSettings(**flags).for_model(spec, padding)


def test_a_function_that_is_a_fixed_cycle_keeps_every_shortcut():
    padding = padding_of("eos_each_cycle")
    fast = SamplerSettings(fast=True).for_model(load(LLADA).spec, padding)
    assert (fast.fill_tail, fast.start_length, padding.repeated_ids) == (True, 32, (1, 2, 3, 9))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda tail: [tail.eos, *tail.pads], "exactly that many"),
        (lambda tail: [tail.eos] * min(tail.length, 500), "length 1000, must return exactly"),
        (lambda tail: cycle([tail.eos]), "exactly that many"),
        (lambda tail: [tail.pads[0]] * tail.length, "must begin with tail.eos"),
        (lambda tail: [tail.eos] + [7] * (tail.length - 1), "only tail.eos and tail.pads"),
        (lambda tail: [float(tail.eos)] * tail.length, "no list of token ids"),
        (lambda tail: tail.size, "AttributeError"),
        (lambda tail: [tail.eos, *random.choices(tail.pads, k=tail.length - 1)], "tail.rng"),
    ],
)
def test_a_faulty_function_is_refused_before_any_row(function, cause):
    with pytest.raises(rp.UserError, match=cause):
        padding_of(function)


@pytest.mark.slow
def test_a_countdown_run_resumes_exactly_and_needs_its_file_only_to_train(rainbow):
    shutil.copy(EXAMPLES, "own.py")
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Say {n}", "response": "so " * n} for n in (1, 2, 3)])
    data = "--data=rows.jsonl", "--eval_steps=0", "--rows_per_step=2", "--lora_rank=2"
    scheme = "--scheme=own.py:countdown"
    rainbow(*data, scheme, "--max_steps=2", "--output_dir=whole")
    rainbow(*data, scheme, "--max_steps=1", "--output_dir=run")
    rainbow("--resume_dir=run", scheme, "--max_steps=2")
    assert read_jsonl("run/metrics.jsonl")[1]["loss"] == read_jsonl("whole/metrics.jsonl")[1]["loss"]
    rainbow("any-order-sft", *data, scheme, "--max_steps=1")

    Path("own.py").unlink()
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"decoding": {"fill_tail": True}}))
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    for model in ("--lora_path=run", "--model_path=merged"):
        generate = "generate", model, "--prompt=Hi", "--gen_length=40"
        rainbow(*generate, "--fast")
        assert "need a fixed cycle" in rainbow(*generate, "--fill_tail", status=2)
    rainbow("sweep", "--runs=run", "--limit=1", "--gen_lengths=4")
    rainbow("rl", "--lora_path=run", "--max_steps=1", "--group_size=2", "--rows_per_step=2", "--eval_steps=0")
    for command in ("sft", "any-order-sft"):
        assert "--scheme (own.py:countdown)" in rainbow(command, *data, "--lora_path=run", status=2)
