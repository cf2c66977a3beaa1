"""The `score` command."""

import json
import subprocess
import sys

import pytest

from helpers import ROOT, read_jsonl, real_data, write_jsonl

# The lines on which d2's scorer fails a right answer, by cause (model-labelled). It credits no wrong one.
MISSED_BY_D2 = {
    "gsm8k": {
        "a thousands separator cuts the number short": [30, 48, 66, 94, 135, 154, 210, 231, 252],
        "the gold answer is negative": [81, 84, 90, 110, 250],
        "the box has a line break": [46, 62, 171],
        "the first box is read, not the last": [216],
    },
    "math500": {
        "the same value in another form": [53, 62, 118, 257],
        "C for (C)": [2, 59],
        "the same roots in another order": [77],
        "the gold's unit is in an mbox": [88],
    },
    "countdown": {},
}


def scored(rainbow, tmp_path, source, *flags):
    rainbow("score", "--input", source, "--output", "out.jsonl", *flags)
    return read_jsonl(tmp_path / "out.jsonl")


def disagreements(rainbow, tmp_path, file, ours, theirs):
    path = real_data(f"generations/{file}.jsonl")
    pairs = enumerate(zip(scored(rainbow, tmp_path, path), read_jsonl(path), strict=True), start=1)
    return {line: row[ours] for line, (row, given) in pairs if row[ours] != given[theirs]}


@pytest.mark.parametrize("task", MISSED_BY_D2)
def test_real_generations(rainbow, tmp_path, task):
    expected = {line: True for lines in MISSED_BY_D2[task].values() for line in lines}
    assert disagreements(rainbow, tmp_path, f"llada_{task}", "correct", "reference_correct") == expected


def test_real_sudoku_generations(rainbow, tmp_path):
    # On line 63, d2 reads a code fence's three backticks as cells, and a shifted digit lands right by chance.
    assert disagreements(rainbow, tmp_path, "llada_sudoku", "correct_cells", "reference_correct_cells") == {
        63: 0
    }


def test_real_generations_with_openais_labels(rainbow, tmp_path):
    assert disagreements(rainbow, tmp_path, "gsm8k_gpt3", "correct", "is_correct") == {}


def d2_file(path, *answers, truth=4.0):
    rows = [{"question": "2 + 2?", "generations": text, "ground_truth": truth} for text in answers]
    path.write_text(json.dumps({"generations": rows, "metrics": {"wall_time": 1}, "gen_length": 8}, indent=2))
    return path


def test_a_folder_pools_ranks_in_order_and_keeps_evaluations_apart(rainbow, tmp_path):
    d2_file(tmp_path / "gsm8k_mathy_8_4_8_10_generations.json", "", r"\boxed{4}<|eot_id|>\boxed{5}")
    d2_file(tmp_path / "gsm8k_mathy_8_4_8_2_generations.json", r"\boxed{3}")
    d2_file(tmp_path / "math_base_8_4_8_0_generations.json", r"\boxed{x}", truth="x")
    assert [row["extracted"] for row in scored(rainbow, tmp_path, ".")] == [3, None, 4, "x"]
    assert [row["correct"] for row in scored(rainbow, tmp_path, ".", "--task=gsm8k")] == [False, False, True]
    lines = rainbow("score", "--input=.").splitlines()
    assert any("gsm8k_mathy_8_4_8 " in line and "33.3%" in line for line in lines)


def test_a_lost_ground_truth_is_looked_up(rainbow, tmp_path):
    source = d2_file(tmp_path / "gsm8k.json", r"\boxed{-4}", "no answer", truth=None)
    assert "2 items have no ground truth" in rainbow("score", "--input", source)
    assert [row["correct"] for row in scored(rainbow, tmp_path, source)] == [False, False]
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k" / "test.jsonl", [{"question": "2 + 2?", "answer": "#### -4"}])
    assert [row["correct"] for row in scored(rainbow, tmp_path, source, "--data_dir=.")] == [True, False]


def test_a_spreadsheet_export(rainbow, tmp_path):
    text = "Question;Generations;Ground Truth\r\nq;2*3+4;[[2, 3, 4], 10]\r\nq;;[[2, 3, 4], 10]\r\n"
    (tmp_path / "countdown.csv").write_text(text, encoding="utf-16", newline="")
    assert [row["correct"] for row in scored(rainbow, tmp_path, "countdown.csv")] == [True, False]


def test_mistakes(rainbow, tmp_path):
    source = d2_file(tmp_path / "mine.json", "4")
    write_jsonl(tmp_path / "gsm8k.jsonl", [{"question": "?", "ground_truth": 1}])
    for flags, message in [
        (["--input=mine.json"], "Add --task"),
        (["--input=mine.json", "--task=chess"], "no task 'chess'"),
        (["--input=mine.json", "--task=sudoku", "--output=out.jsonl"], "row 1"),
        (["--input=mine.json", "--task=gsm8k", "--output", source], "would replace it"),
        (["--input=gsm8k.jsonl"], "needs a value for generations"),
        (["--input=absent"], "does not exist"),
        (["--input=."], "_generations.json"),
    ]:
        assert message in rainbow("score", *flags, status=2)
    assert not (tmp_path / "out.jsonl").exists()


def test_score_does_not_import_torch(tmp_path):
    for task, truth in (
        ("gsm8k", 4),
        ("math", "4"),
        ("countdown", [[2, 2], 4]),
        ("sudoku", "1234341221434321"),
    ):
        row = {"question": "0" * 16, "generations": "", "ground_truth": truth}
        write_jsonl(tmp_path / f"{task}_0_generations.json", [row])
    code = "import sys; from rainbow_padding.cli import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "score", "--input", tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize("task", ["gsm8k", "math500"])
def test_a_task_that_the_files_name_contradicts_is_warned_of(rainbow, tmp_path, task):
    (tmp_path / "gsm8k_run.csv").write_text("question,generations,ground_truth\nQ,A: 1,1\n")
    assert ("says gsm8k" in rainbow("score", "--input=gsm8k_run.csv", f"--task={task}")) == (task != "gsm8k")
