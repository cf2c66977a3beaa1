"""`study`: arms that are not trained, and the table for a paper."""

import csv
import json
import re
import shutil

import pytest

from helpers import LLADA, ROOT, write_jsonl
from rainbow_padding.eval.commands.study.plan import StudyPlan
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.flags import from_values
from rainbow_padding.method.train.metrics import read_metrics

TASK = """
from rainbow_padding.data.tasks.task import Item, Task

class Letters(Task):
    def read(self, split):
        return [Item(f"{split} {n}", n) for n in range(6)]

    def grade(self, item, text):
        return {"correct": len(text) % 2 == 0, "n_letters": len(text)}
"""
ASK = ("--model_path", LLADA, "--task=task.py", "--gen_lengths", 4, 6)
STUDY = ("study", "--grid=mine.toml", "--output_dir=out", "--data=chats.jsonl", *ASK)


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"say {n}", "response": "a b"} for n in range(4)])


@pytest.fixture
def study(rainbow, tmp_path):
    def run(grid):
        (tmp_path / "mine.toml").write_text(grid)
        rainbow(*STUDY)
        return json.loads((tmp_path / "out/mine/study.json").read_text())

    return run


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_a_study_of_one_seed_gives_the_numbers_of_a_sweep(study, rainbow, tmp_path):
    report = study(
        "seeds = [1]\n[sft]\nmax_steps = 1\nlearning_rate = 0.05\neval_steps = 0\n"
        '[arms]\n"<base>" = { train = false }\n"a_b & 5%" = {}\n'
        '[[tables]]\nall_canvases = true\nmetrics = ["n_letters", "accuracy"]'
    )
    rainbow("sweep", *ASK, "--runs", LLADA, report["runs"][0]["folder"], "--output_dir=sweep")
    sweep = json.loads((tmp_path / "sweep/sweep.json").read_text())
    rows = report["tables"][0]["rows"][1::2]
    for row, cell, change in zip(rows, sweep["cells"][2:], sweep["comparisons"], strict=True):
        for name in ("accuracy", "length", "n_letters"):
            assert row[name] == cell["intervals"][name] | {"change": change[name]}
    change = rows[1]["n_letters"]["change"]
    assert change["low"] < change["high"]
    assert float(read_csv(tmp_path / "sweep/report_changes.csv")[1]["n_letters low"]) == round(
        change["low"], 3
    )
    assert "Accuracy % stderr" in read_csv(tmp_path / "sweep/report_scores.csv")[0]

    lines = read_csv(tmp_path / "out/mine/report_table1.csv")
    assert [(line["Measure"], line["Arm"]) for line in lines[:4]] == [
        ("n_letters", "<base>"),
        ("n_letters", "a_b & 5%"),
        ("n_letters, change", "a_b & 5%"),
        ("Accuracy (%)", "<base>"),
    ]
    assert float(lines[2]["Canvas 6 high"]) == round(change["high"], 3)
    tex = (tmp_path / "out/mine/report_table1.tex").read_text()
    assert r"Arm & Canvas 4 & Canvas 6 \\" in tex and tex.count("\n" + r"a\_b \& 5\% & ") == 4
    assert re.search(
        r"\\caption\{.*Changes are from \\textless.*95\\% confidence.*not the training seed", tex
    )


def test_the_caption_compares_training_tokens_with_those_of_the_start(study, tmp_path):
    arms = "seeds = [1]\n[sft]\nmax_steps = 1\neval_steps = 0\n[arms]\na = {}\nb = { lora_rank = 2 }\n"
    tables = '[[tables]]\narms = ["a", "b"]\n[[tables]]\narms = ["a", "c"]'
    report = study(f'{arms}c = {{ start = "a" }}\n{tables}')
    folder = report["runs"][0]["folder"]
    tokens = read_metrics(tmp_path / folder)[0]["tokens"]
    equal, unequal = (table["caption"] for table in report["tables"])
    assert (
        "had equal" in equal
        and f"unequal numbers of tokens (a: {tokens:.0f}; c: {2 * tokens:.0f})" in unequal
    )
    (table,) = study(f"[arms]\nold = {{ lora_path = '{folder}' }}")["tables"]
    assert table["caption"].endswith(f"Training tokens (old: {tokens:.0f}).")


def test_a_grid_may_train_nothing_and_decodes_greedily_once(study, rainbow, tmp_path):
    report = study(
        f"seeds = [1, 2]\n[arms]\nbase = {{ train = false }}\nbare = {{ lora_path = '{LLADA}/adapter', pad_num = 3 }}\n"
        '[decodings]\n"4 blocks" = { blocks = 4 }\nwarm = { temperature = 1 }'
    )
    rows = report["tables"][0]["rows"]
    seeds = {(row["decoding_label"], len(row["length"]["by_seed"])) for row in rows}
    assert seeds == {("up to 4 blocks", 1), ("warm", 2)}
    assert not re.search("(?<!up to )4 blocks", (tmp_path / "out/mine/report.html").read_text())
    assert not report["runs"] and not list(tmp_path.glob("out/runs/[!.]*"))
    assert "bare: not known" in report["tables"][0]["caption"]

    flags = "--lora_path", LLADA / "adapter", "--pad_num=3", "--blocks=4", "--output_dir=sweep"
    rainbow("sweep", *ASK, *flags)
    cell = json.loads((tmp_path / "sweep/sweep.json").read_text())["cells"][0]
    assert rows[1]["items_files"] == [cell["items_file"]] and report["untrained"][1]["pad_num"] == 3


def test_an_adapter_can_be_a_start_and_is_asked_with_its_own_template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    (tmp_path / "mine.toml").write_text(
        '[arms]\nnew = {}\nold = { lora_path = "adapter", chat_template = "plain" }\ntop = { start = "old" }'
    )
    flags = {"grid": "mine.toml", "model_path": LLADA, "task": "task.py", "data": "chats.jsonl", "seeds": 1}
    new, old, top = StudyPlan(from_values(StudySettings, flags)).jobs
    assert top.settings.model.lora_path == str(adapter) and new.settings.model.lora_path is None
    assert ["User:" in job.questions.entries[0].rendered for job in (new, old, top)] == [
        False,
        True,
        True,
    ]


def test_the_caption_counts_the_weights_that_are_scored(study, rainbow, tmp_path):
    flags = "--data=chats.jsonl", "--max_steps=2", "--save_steps=1", "--log_steps=1", "--eval_steps=0"
    rainbow("sft", "--model_path", LLADA, *flags, "--output_dir=run")
    tokens = read_metrics(tmp_path / "run")[0]["tokens"]
    grid = "[arms]\nearly = { lora_path = 'run/checkpoints/step-000001' }"
    assert study(grid)["tables"][0]["caption"].endswith(f"(early: {tokens:.0f}).")
    printed = " ".join(rainbow(*STUDY, "--lora_path=run").split())
    assert "llada-tiny with run on" in printed and "early: not known" in printed


def test_an_arm_that_could_not_write_its_starts_padding_is_refused_before_any_training(rainbow, tmp_path):
    scheme = ROOT / "docs/examples/scheme.py"
    (tmp_path / "mine.toml").write_text(
        f'[arms]\na = {{ scheme = "{scheme}:countdown" }}\nb = {{ start = "a" }}'
    )
    assert "Give it a scheme" in rainbow(*STUDY, f"--allow_code={scheme}", status=2)
    assert not (tmp_path / "out").exists()
