"""A run whose small files are damaged goes on from its whole checkpoint, or names the file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapter_tools import one_still_step
from safetensors.torch import load_file

from helpers import edit_json, load, read_jsonl
from rainbow_padding import padding_for
from rainbow_padding.models.settings import MODEL_SOURCES

DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:99]),
    "empty object": lambda path: path.write_text("{}"),
    "base": lambda path: edit_json(path, base="tiny_base"),
    "pads": lambda path: edit_json(path, padding={"pad_ids": "344"}),
    "settings": lambda path: edit_json(path, settings=None),
}
RECORD = Path("run/run.json")


@pytest.fixture
def run(rainbow):
    one_still_step(rainbow, "--learning_rate=1e-2", "--lr_schedule=constant", "--pad_num=3", "--max_steps=2")


def test_a_run_resumes_without_its_record_and_with_broken_metrics(rainbow, run):
    shutil.copytree("run", "stopped")
    rainbow("--resume_dir=run", "--max_steps=3", "--output_dir=whole")
    first, second = Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    cases = [("run", DAMAGE["cut"]), ("run", lambda path: path.write_text('{"format_version": 1}'))]
    for folder, damage in [*cases, ("run", Path.unlink), ("run/checkpoints/step-000002", Path.unlink)]:
        shutil.rmtree("run")
        shutil.copytree("stopped", "run")
        damage(RECORD)
        Path("run/metrics.jsonl").write_bytes(first + b'{"step": \xff\x00\n[]\n{"step": null}\n' + second)
        printed = rainbow(f"--resume_dir={folder}", "--max_steps=3")
        assert printed.count("run.json is missing or damaged") == 1 and "Line 2 of" in printed
        assert [row["step"] for row in read_jsonl("run/metrics.jsonl")] == [1, 2, 3]
        torch.testing.assert_close(
            *(load_file(f"{name}/adapter_model.safetensors") for name in ("run", "whole"))
        )


def test_decoding_names_a_damaged_record_and_finds_a_missing_one(rainbow, run):
    whole = RECORD.read_text()
    for damage in DAMAGE.values():
        RECORD.write_text(whole)
        damage(RECORD)
        assert "run/run.json" in rainbow("generate", "--lora_path=run", "--prompt=Hi", status=2)
    RECORD.unlink()
    assert len(padding_for(load(MODEL_SOURCES["tiny_base"], "run")).pad_ids) == 3


def test_a_setting_of_the_wrong_type_or_a_damaged_manifest_is_named(rainbow, run):
    whole = RECORD.read_text()
    edit_json(RECORD, settings=json.loads(whole)["settings"] | {"epochs": "many"})
    assert "run.json of run cannot be resumed: epochs" in rainbow("--resume_dir=run", status=2)
    RECORD.write_text(whole)
    edit_json(Path("run/checkpoints/step-000002/checkpoint.json"), sha256=[1])
    assert "checkpoint.json cannot be read" in rainbow("--resume_dir=run", status=2)
