"""The `score` command."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, read_jsonl, real_data, write_jsonl

FAULTS = ROOT / "tests/fixtures/faults"
# The lines on which d2's scorer fails a right answer, by cause (model-labelled). It credits no wrong one.
MISSED_BY_D2 = {
    "gsm8k": {
        "a thousands separator cuts the number short": [30, 48, 66, 94, 135, 154, 210, 231, 252],
        "the gold answer is negative": [81, 84, 90, 110, 250],
        "the box has a line break": [46, 62, 171],
        "the first box is read, not the last": [216],
    },
    "math500": {
        "the same value in another form": [53, 57, 62, 118, 257],
        "C for (C)": [2, 59],
        "the same roots in another order": [77],
        "the gold's unit is in an mbox": [88],
        "the gold begins with `x \\in`": [121, 164],
        "the box lacks its closing brace": [122],
    },
    "countdown": {},
}


def scored(rainbow, tmp_path, source, *flags):
    rainbow("score", "--input", source, "--output", "out.jsonl", *flags)
    return read_jsonl(tmp_path / "out.jsonl")


def disagreements(rainbow, tmp_path, file, column, reference_column):
    path = real_data(f"generations/{file}.jsonl")
    pairs = enumerate(zip(scored(rainbow, tmp_path, path), read_jsonl(path), strict=True), start=1)
    return {line: row[column] for line, (row, given) in pairs if row[column] != given[reference_column]}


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
    assert "--data_dir" in rainbow("score", "--input", source, status=2)
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k" / "test.jsonl", [{"question": "2 + 2?", "answer": "#### -4"}])
    assert [row["correct"] for row in scored(rainbow, tmp_path, source, "--data_dir=.")] == [True, False]


def test_a_spreadsheet_export(rainbow, tmp_path):
    text = "Question;Generations;Ground Truth\r\nq;2*3+4;[[2, 3, 4], 10]\r\nq;;[[2, 3, 4], 10]\r\n"
    (tmp_path / "countdown.csv").write_text(text, encoding="utf-16", newline="")
    assert [row["correct"] for row in scored(rainbow, tmp_path, "countdown.csv")] == [True, False]
    assert "no text to grade" in rainbow("score", "--input=countdown.csv")


def test_only_its_own_earlier_output_is_replaced(rainbow, tmp_path):
    first = d2_file(tmp_path / "gsm8k_a.json", r"\boxed{3}")
    assert not scored(rainbow, tmp_path, first)[0]["correct"]
    assert scored(rainbow, tmp_path, d2_file(first, r"\boxed{4}"))[0]["correct"]
    (tmp_path / "notes.txt").write_text("Keep me.")
    for source, output in ((first, "notes.txt"), (d2_file(tmp_path / "gsm8k_b.json", "5"), "out.jsonl")):
        before = (tmp_path / output).read_text()
        assert "Choose another --output" in rainbow("score", "--input", source, "--output", output, status=2)
        assert (tmp_path / output).read_text() == before


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("hashes", "--task=gsm8k"),
        ("forms", "--task=math500"),
        ("code", "--task=humaneval --data_dir=. --confirm_run_unsafe_code"),
        ("thinking", "--task=my_sums --include_path=task"),
    ],
)
def test_answers_as_models_write_them(rainbow, tmp_path, monkeypatch, file, flags):
    shutil.copytree(FAULTS / "score", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    rows = scored(rainbow, tmp_path, f"{file}.jsonl", *flags.split())
    assert [row["correct"] for row in rows] == [row["want"] for row in read_jsonl(f"{file}.jsonl")]


def test_mistakes(rainbow, tmp_path):
    source = d2_file(tmp_path / "mine.json", "4")
    write_jsonl(tmp_path / "gsm8k.jsonl", [{"question": "?", "ground_truth": 1}])
    for flags, message in [
        (["--input=mine.json"], "Add --task"),
        (["--input=mine.json", "--task=chess"], "no task 'chess'"),
        (["--input=mine.json", "--task=sudoku", "--output=out.jsonl"], "row 1"),
        (["--input=mine.json", "--task=gsm8k", "--output", source], "Choose another --output"),
        (["--input=gsm8k.jsonl"], "--generation_column"),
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


@pytest.mark.parametrize(
    ("file", "task", "verdicts", "phrases"),
    [
        ("math500_with_output", "math500", [False, False], ["column output of", "columns solution."]),
        ("gsm8k_text_prompt", "gsm8k", [True], ["column response of", "columns text."]),
    ],
)
def test_the_graded_and_the_unused_columns_are_named(rainbow, tmp_path, file, task, verdicts, phrases):
    printed = rainbow("score", f"--input={FAULTS / file}.jsonl", f"--task={task}", "--output=out.jsonl")
    assert [row["correct"] for row in read_jsonl(tmp_path / "out.jsonl")] == verdicts
    assert all(words in printed for words in phrases)


@pytest.mark.parametrize("file", ["wrapped_answers.jsonl", "tiny_values.jsonl"])
def test_wrapped_and_tiny_values(rainbow, tmp_path, file):
    verdicts = [row["correct"] for row in scored(rainbow, tmp_path, FAULTS / file, "--task=math500")]
    assert verdicts == [row["right_verdict"] for row in read_jsonl(FAULTS / file)]


RIGHT = r"So $\boxed{7}$."
WRONG = r"\boxed{8}"


@pytest.mark.parametrize(
    "row",
    [
        {"solution": RIGHT, "answer": "7", "My Model": WRONG},
        {"solution": RIGHT, "ground_truth": "7", "My Model": WRONG},
        {"answer": "7", "response": RIGHT, "completion": "", "My Model": WRONG, "output": WRONG},
        {"answer": "7", "text": RIGHT, "response": WRONG, "My Model": WRONG},
    ],
)
def test_a_doubtful_column_is_refused_until_it_is_named(rainbow, tmp_path, row):
    write_jsonl(tmp_path / "math.jsonl", [{"problem": "3 + 4?"} | row])
    assert "--generation_column" in rainbow("score", "--input=math.jsonl", status=2)
    assert scored(rainbow, tmp_path, "math.jsonl", "--generation_column=My Model")[0]["extracted"] == "8"


def test_the_ground_truth_is_found_or_named(rainbow, tmp_path):
    write_jsonl(tmp_path / "math.jsonl", [{"problem": "?", "solution": RIGHT, "label": 8, "output": WRONG}])
    assert not scored(rainbow, tmp_path, "math.jsonl")[0]["correct"]
    assert scored(rainbow, tmp_path, "math.jsonl", "--ground_truth_column=label")[0]["correct"]
    for flags, message in [
        (["--generation_column=solution"], "--ground_truth_column"),
        (["--generation_column=solution", "--ground_truth_column=solution"], "against itself"),
        (["--generation_column=reply"], "problem, solution, label, output"),
    ]:
        assert message in rainbow("score", "--input=math.jsonl", *flags, status=2)


def test_verls_generations_are_graded(rainbow, tmp_path):
    prompt = [{"role": "user", "content": "What is 2 + 3?"}]
    row = {"prompt": prompt, "reward_model": {"style": "rule", "ground_truth": "5"}}
    write_jsonl(tmp_path / "verl.jsonl", [row | {"responses": [f"#### {answer}"]} for answer in (5, 6)])
    rainbow("score", "--task=gsm8k", "--input=verl.jsonl", "--output=out.jsonl")
    assert [row["correct"] for row in read_jsonl(tmp_path / "out.jsonl")] == [True, False]
