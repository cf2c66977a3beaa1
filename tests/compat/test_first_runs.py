"""Two more runs that the first release stored, in tests/fixtures. Never rewrite them to make a test pass."""

import json
import shutil

import pytest

import rainbow_padding as rp
from helpers import FIXTURES, read_jsonl

WITHOUT_SCHEME = FIXTURES / "run-format-1"
"""This run is older than --scheme. expected.json holds what its release computed with it."""
OTHER_ROWS = FIXTURES / "run-0.1.0-chats"
"""Its release read other rows from this run's data files than are read today."""
EXPECTED = json.loads((WITHOUT_SCHEME / "expected.json").read_text())


def test_a_run_without_a_scheme_loads():
    model = rp.load(lora_path=WITHOUT_SCHEME, device="cpu")
    assert list(rp.padding_for(model).pad_ids) == EXPECTED["pad_ids"]
    answer = rp.generate(model, EXPECTED["prompt"], gen_length=8, alg="left_to_right")
    assert answer.log_probs == pytest.approx(EXPECTED["log_probs"], abs=1e-3)


def test_a_run_without_a_scheme_resumes(rainbow, tmp_path):
    run = shutil.copytree(WITHOUT_SCHEME, tmp_path / "moved")
    assert "from step 2" in rainbow("--resume_dir=moved", "--max_steps=4", "--device=cpu")
    losses = [row["loss"] for row in read_jsonl(run / "metrics.jsonl")]
    assert len(losses) == 4 and losses[:2] == pytest.approx(EXPECTED["losses"][:2])
    assert json.loads((run / "run.json").read_text())["settings"]["scheme"] == "rainbow"


def test_a_run_whose_rows_have_changed_goes_on_as_a_parent(rainbow, tmp_path):
    shutil.copytree(OTHER_ROWS, tmp_path, dirs_exist_ok=True)
    assert "--lora_path" in rainbow("--resume_dir=run", "--max_steps=3", "--device=cpu", status=2)
    assert (tmp_path / "run/run.json").read_bytes() == (OTHER_ROWS / "run/run.json").read_bytes()
    flags = "--max_steps=1", "--rows_per_step=2", "--eval_steps=0", "--output_dir=new", "--device=cpu"
    rainbow("--lora_path=run", "--data=chats.jsonl", "--skip_broken", *flags)
    assert json.loads((tmp_path / "new/run.json").read_text())["start"] == "parent"
