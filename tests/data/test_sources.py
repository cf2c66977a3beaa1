"""Every command finds the same files for a split."""

import json

import pytest
from lm_eval.config.evaluate_config import EvaluatorConfig

from helpers import LLADA, write_jsonl
from rainbow_padding.data.readers.sources import find_split, local_files
from rainbow_padding.errors import UserError
from rainbow_padding.eval.harness.tasks import TaskLoader


def fill(folder, names):
    """Each file holds one sum, whose question is the file's name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"question": name, "answer": "#### 1"}])
    return folder


def names_of(paths, folder):
    return " ".join(str(path.relative_to(folder)) for path in paths)


@pytest.mark.parametrize(
    ("split", "wanted", "others"),
    [
        ("test", "test.jsonl", "test_socratic.jsonl test_100.jsonl test.csv old/test.jsonl train.jsonl"),
        ("test", "Test.csv.gz", "gsm8k_test.jsonl"),
        ("test", "4x4_test_sudoku.csv", "latest.jsonl ._test.jsonl"),
        ("test", "test.json", "train.parquet"),
        ("test", "data/test-00000-of-00002.parquet data/test-00001-of-00002.parquet", "test_hard.jsonl"),
        ("train", "train/algebra/2.json train/algebra/10.json train/geometry/1.json", "test/algebra/1.json"),
        ("train", "train_part1.jsonl train_part2.jsonl", "test.jsonl"),
        ("train", "training.jsonl", "puzzles.jsonl"),
        ("dev", "", "test.jsonl devices.jsonl"),
    ],
)
def test_the_most_exact_name_wins(tmp_path, split, wanted, others):
    assert names_of(find_split(fill(tmp_path, f"{wanted} {others}"), split), tmp_path) == wanted


@pytest.mark.parametrize(
    "names",
    [
        "easy_test.jsonl hard_test.jsonl",
        "test_100.jsonl test_500.jsonl",
        "test.csv test.tsv",
        "main/test-00000-of-00001.parquet socratic/test-00000-of-00001.parquet",
    ],
)
def test_a_choice_of_test_sets_is_refused(tmp_path, names):
    with pytest.raises(UserError, match=f"several test splits: {names.replace(' ', ', ')}"):
        find_split(fill(tmp_path, names), "test")


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("alpaca_train.jsonl dolly_train.csv", "dolly_test.csv"),
        ("a/train.jsonl a/train_extra.jsonl b/dolly_train.jsonl", ""),
        ("train.jsonl train_2.jsonl", ""),
        ("alpaca_train.jsonl train_2024.jsonl", ""),
        ("chats.jsonl training.jsonl", "val.jsonl"),
    ],
)
def test_a_corpus_pools_its_data_sets(tmp_path, wanted, others):
    assert names_of(local_files(str(fill(tmp_path, f"{wanted} {others}")), "train"), tmp_path) == wanted


@pytest.mark.parametrize(
    ("wanted", "others"), [("test.jsonl", "test_socratic.jsonl"), ("gsm8k_test.jsonl", "train.jsonl")]
)
def test_every_command_reads_the_same_test_set(rainbow, tmp_path, wanted, others):
    folder = fill(tmp_path / "sets" / "gsm8k", f"{wanted} {others}")
    model = ("--model_path", LLADA)

    flags = ("--task=gsm8k", "--bare_prompt", "--gen_length=2", "--steps=1", "--block_length=2")
    printed = rainbow("eval-tasks", *model, *flags, "--data_dir=sets", "--output_dir=out")
    (saved,) = (tmp_path / "out").glob("*_generations.json")
    assert [row["question"] for row in json.loads(saved.read_text())["generations"]] == [wanted]
    assert ("leaving out test_socratic.jsonl" in printed) == ("socratic" in others)

    task = TaskLoader(EvaluatorConfig(tasks=["gsm8k"], num_fewshot=0), folder.parent).load()["tasks"]["gsm8k"]
    assert [document["question"] for document in task.eval_docs] == [wanted]
