"""A run of release 0.1.0 resumes on the rows that it began with, though its files now give others.

That release wrote the fixture's run, which stops at step 2 and keeps its data's paths relative. losses.json is from
its unbroken run of 4 steps. Never rewrite them.
"""

import json
import shutil

import pytest

from helpers import FIXTURES, read_jsonl

FILES = FIXTURES / "run-0.1.0-chats"


def fingerprint(run):
    return json.loads((run / "run.json").read_text())["data"]["fingerprint"]


def test_it_resumes_twice_on_its_own_rows_and_a_new_run_gets_todays(rainbow, tmp_path):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    assert "Data: 13 rows" in rainbow("--resume_dir=run", "--max_steps=3", "--dry_run")
    assert "--reasoning was keep" in rainbow("--resume_dir=run", "--reasoning=drop", status=2)
    for steps in (3, 4):  # the first resume rewrites run.json
        assert "read as it was then" in rainbow("--resume_dir=run", f"--max_steps={steps}", "--device=cpu")
    losses = [row["loss"] for row in read_jsonl("run/metrics.jsonl")]
    assert losses == pytest.approx(json.loads((FILES / "losses.json").read_text()), rel=1e-3)

    data = ["--data", "chats.jsonl", "table.csv", "--skip_broken", "--turns=each"]
    rainbow(*data, "--max_steps=1", "--rows_per_step=2", "--eval_steps=0", "--output_dir=new", "--device=cpu")
    assert fingerprint(tmp_path / "new") != fingerprint(tmp_path / "run") == fingerprint(FILES / "run")
