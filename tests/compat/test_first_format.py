"""A run folder of format version 1 must always load and resume. Never rewrite the fixture to make this pass.

It was written by `rainbow sft --lora_rank=2 --lora_targets=q_proj --train_pad_rows=on --rows_per_step=4
--warmup_steps=0 --lr_schedule=constant --eval_steps=0 --max_steps=2`. expected.json holds what the same release
went on to compute.
"""

import json
import shutil

import pytest

import rainbow_padding as rp
from helpers import FIXTURES, read_jsonl

RUN = FIXTURES / "run-format-1"
EXPECTED = json.loads((RUN / "expected.json").read_text())


@pytest.mark.parametrize("place", [RUN, RUN / "checkpoints/step-000002"], ids=["run", "checkpoint"])
def test_it_loads(place, capsys):
    model = rp.load(lora_path=place, device="cpu")
    assert list(rp.padding_for(model).pad_ids) == EXPECTED["pad_ids"]
    answer = rp.generate(model, EXPECTED["prompt"], gen_length=8, alg="left_to_right")
    assert answer.log_probs == pytest.approx(EXPECTED["log_probs"], abs=1e-3)
    assert "other base weights" not in capsys.readouterr().err


def test_it_resumes_as_the_unbroken_run_went_on(rainbow, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "moved")
    assert "from step 2" in rainbow("--resume_dir=moved", "--max_steps=4", "--device=cpu")
    losses = [row["loss"] for row in read_jsonl(run / "metrics.jsonl")]
    assert losses == pytest.approx(EXPECTED["losses"], rel=1e-3)
