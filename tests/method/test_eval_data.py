"""`sft --eval_data` validates on rows of the user's choice, and never trains on them."""

from pathlib import Path

import pytest

import rainbow_padding as rp
from helpers import read_jsonl, write_jsonl

FLAGS = "--rows_per_step=3", "--lora_rank=2", "--sample_length=4", "--lr_schedule=constant"
ROWS = [{"prompt": f"Say {n}", "response": "so " * (1 + n % 3)} for n in range(12)]


@pytest.fixture(autouse=True)
def files(rainbow):
    for name, rows in {"all": ROWS[:10], "rest": ROWS[2:10], "eval": ROWS[:2] + ROWS[10:]}.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)


def weights(run):
    return Path(run, "adapter_model.safetensors").read_bytes()


def test_a_run_is_that_of_the_data_without_the_shared_rows_and_resumes(rainbow):
    rainbow(*FLAGS, "--data=rest.jsonl", "--validation_rows=0", "--max_steps=2", "--output_dir=plain")
    said = rainbow(*FLAGS, "--data=all.jsonl", "--eval_data=eval.jsonl", "--max_steps=1", "--output_dir=run")
    assert "2 rows that --eval_data has too" in said and "8 rows to train on and 4 to validate" in said
    assert "or --eval_data" in rainbow("--resume_dir=run", "--eval_data=rest.jsonl", status=2)
    rp.train(resume_dir="run", eval_data=ROWS[:2] + ROWS[10:], max_steps=2)
    assert weights("run") == weights("plain")


def test_the_validation_loss_follows_the_eval_data_alone(rainbow):
    def loss(data, eval_data):
        run = f"{data}_{eval_data}"
        sources = f"--data={data}.jsonl", f"--eval_data={eval_data}.jsonl"
        rainbow(*FLAGS, *sources, "--learning_rate=0", "--max_steps=1", f"--output_dir={run}")
        return read_jsonl(f"{run}/metrics.jsonl")[0]["val_loss"]

    write_jsonl(Path("other.jsonl"), [{"prompt": "Hi", "response": "Hello there"}])
    assert loss("all", "eval") == loss("other", "eval") != loss("other", "rest")


def test_another_split_of_the_same_folder_serves_and_the_same_rows_do_not(rainbow):
    Path("set").mkdir()
    Path("all.jsonl").rename("set/train.jsonl")
    Path("eval.jsonl").rename("set/test.jsonl")
    flags = "--data=set", "--eval_data=set", "--dry_run"
    assert "8 rows to train on and 4 to validate" in rainbow(*flags, "--eval_split=test")
    assert "every training row" in rainbow(*flags, status=2)
    assert "--eval_data none.jsonl: there is no such file" in rainbow("--eval_data=none.jsonl", status=2)
