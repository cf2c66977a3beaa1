"""Paths and small tools that several test files share."""

import json
import os
from pathlib import Path

import pytest

from rainbow_padding.models.loading import load_model
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
LLADA = FIXTURES / "llada-tiny"
DREAM = FIXTURES / "dream-tiny"
FAULTS = FIXTURES / "faults"
families = pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)


def real_data(name):
    """A public data file that is not part of the repository; skips the test when it is absent."""
    path = Path(os.environ.get("RAINBOW_TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"the public data set {name} is absent: set RAINBOW_TEST_DATA to a folder that holds it")
    return path


def reference_cases(kind, folders=(LLADA, DREAM)):
    """The outputs of the official code on the tiny checkpoints, as pytest parameters (folder, case)."""
    return [
        pytest.param(folder, case, id=f"{folder.name}-{case['name']}")
        for folder in folders
        for case in json.loads((folder / "cases.json").read_text()).get(kind, [])
    ]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, adapter=None, merge=False, **flags):
    settings = ModelSettings(
        model_path=str(folder), lora_path=adapter and str(adapter), **{"device": "cpu"} | flags
    )
    return load_model(read_spec(settings), settings, merge=merge)
