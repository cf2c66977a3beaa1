"""Paths and small tools that several test files share."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
LLADA, DREAM = FIXTURES / "llada-tiny", FIXTURES / "dream-tiny"


def real_data(name):
    """A public data file that is not part of the repository; skips the test when it is absent."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not on this machine")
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
