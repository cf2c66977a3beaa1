"""The benchmarks' files, graders and HumanEval's runner, with a model that writes what it is told to."""

import csv
import json
import os
import sys
import time
from pathlib import Path

import datasets
import psutil
import pytest
from benchmark_tools import HUMANEVAL_STYLES, load_tasks, loaded_model, scripted, write_benchmarks

from helpers import ROOT, read_jsonl, real_data, write_jsonl
from rainbow_padding.data.tasks.running_sum import held_out_questions
from rainbow_padding.errors import UserError
from rainbow_padding.eval.core.answers import AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, evaluate
from rainbow_padding.eval.core.questions import read_questions
from rainbow_padding.eval.harness import tasks
from rainbow_padding.eval.harness.humaneval import any_function
from rainbow_padding.eval.harness.programs import finishes, pass_at_k
from rainbow_padding.eval.settings import QuestionSettings
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec


@pytest.fixture
def data(tmp_path):
    return write_benchmarks(tmp_path / "data")


@pytest.mark.parametrize(
    ("task", "name", "column", "metric"),
    [
        ("gsm8k", "gsm8k", "answer", "exact_match,strict-match"),
        ("minerva_math500", "math500", "solution", "math_verify,none"),
        ("humaneval_instruct", "humaneval", "canonical_solution", "pass@1,create_test"),
    ],
)
def test_real_reference_solutions_pass_and_wrong_answers_fail(task, name, column, metric):
    for write, score in ((lambda doc: doc[column], 1), (lambda doc: "    return '#### 987654'", 0)):
        results, _ = scripted(task, real_data(name).parent, write, canvas=768, limit=2, num_fewshot=0)
        assert results["results"][task][metric] == score


def test_math_is_graded_as_by_both_versions_of_lm_eval(data):
    """The second verdicts are those of lm-eval 0.4.9.1's own `process_results`."""
    cases = [
        ("4", "4", 1, 1),
        ("4", "5", 0, 0),
        (r"3\sqrt{13}", r"3\sqrt{13}", 1, 0),
        ("3, 5, 7", "357", 0, 1),
    ]
    rows = [
        {"problem": f"{n}: {case[1]}", "solution": rf"So $\boxed{{{case[0]}}}$."}
        for n, case in enumerate(cases)
    ]
    write_jsonl(data / "math500/test.jsonl", rows)
    results, _ = scripted(
        "minerva_math500", data, lambda doc: rf"$\boxed{{{doc['problem'][3:]}}}$", num_fewshot=0
    )
    verdicts = [
        (row["math_verify"], row["math_verify_0.4.9.1"]) for row in results["samples"]["minerva_math500"]
    ]
    assert verdicts == [case[2:] for case in cases]


@pytest.mark.parametrize("style", HUMANEVAL_STYLES)
def test_humaneval_reads_bare_and_fenced_code(data, style):
    results, _ = scripted("humaneval_instruct", data, HUMANEVAL_STYLES[style], limit=1)
    scores = results["results"]["humaneval_instruct"]
    assert scores["pass@1,flexible-extract"] == 1
    assert scores["pass@1,create_test"] == style.startswith("body")


SQUARE = {"prompt": 'def square(n):\n    """Multiply n by itself."""\n', "entry_point": "square"}


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("    return times(n, n)\n\ndef times(a, b):\n    return a * b\n\nThat's all.", True),
        (
            "```\ndef square(n):\n    return n\n```\nNo, rather:\n```\ndef square(n):\n    return n * n\n```",
            True,
        ),
        (
            "```\ndef square(n):\n    return n * n\n```\nNo, rather:\n```\ndef square(n):\n    return n\n```",
            False,
        ),
        ("1. Write:\n   ```python\n   def square(n):\n       return n * n\n   ```", True),
        (
            "```\nfrom __future__ import annotations\nPOWER = 2\n```\n```\ndef square(n): return n**POWER\n```",
            True,
        ),
        (
            "import functools\n@functools.cache\ndef square(n):\n    return n * n\nx = square(2)\nprint(x)\nexit()",
            True,
        ),
        ("def square(n):\n    return n * n\nwhile True:\n    print(square(3))", True),
        (
            "def square(n):\n    return n * n\n```\nUse it so:\n```\nfrom answer import square\nreturn 4\n```",
            True,
        ),
        ("square = lambda n: n * n", True),
        ("I cannot. \0" + "(" * 500, False),
        ("x = " + "1 + " * 900 + "1", False),
        ("", False),
    ],
)
def test_the_flexible_reading_takes_all_code_but_trial_calls(answer, is_right):
    assert finishes(f"{any_function(SQUARE, answer)}\nassert square(3) == 9") == is_right


@pytest.mark.parametrize(
    ("task", "right", "wrong"),
    [
        ("mbpp", "def f(x): return x", "def f(x): return len(bytes(2**31)) and x"),
        ("cruxeval_output", "1", "min(1, len(bytes(2**31)))"),
    ],
)
def test_other_code_tasks_have_the_same_limits(monkeypatch, task, right, wrong):
    doc = {
        "text": "Return x.",
        "test_list": ["assert f(1) == 1"] * 3,
        "code": "f = abs",
        "input": "1",
        "output": "1",
    }
    documents = datasets.Dataset.from_list([doc])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(test=documents))
    for answer, expected in ((right, 1), (wrong, 0)):
        results, _ = scripted(task, None, lambda _, answer=answer: answer, num_fewshot=0)
        (sample,) = results["samples"][task]
        assert [sample[metric] for metric in sample["metrics"]] == [expected]


@pytest.mark.parametrize("name", ["*pseudo_to_code*", "longproc_countdown_2k"])
def test_a_code_task_whose_runner_cannot_be_limited_is_refused(monkeypatch, name):
    monkeypatch.setattr(tasks, "STOCK", tasks.STOCK / "longproc")
    with pytest.raises(UserError, match="with no limits"):
        load_tasks([name], confirm_run_unsafe_code=True)


def test_a_memory_hog_or_an_early_exit_fails_its_own_problem(data):
    faults = {1: "    x = bytes(2**31)\n", 3: "    raise SystemExit(0)\n"}

    def write(doc):
        return faults.get(int(doc["canonical_solution"][-2]), "") + doc["canonical_solution"]

    _, model = scripted("humaneval_instruct", data, write)
    settings = QuestionSettings(task="humaneval", data_dir=data, confirm_run_unsafe_code=True)
    questions = read_questions(settings, model.spec)
    (cell,) = evaluate(
        loaded_model(model), questions, [Decoding(SamplerSettings(steps=1))], AnswerStore(None, None)
    )
    rows = cell.rows
    assert [row["correct"] for row in rows] == [True, False, True, False, True]
    assert "Add 4." in rows[4]["prompt"]
    assert rows[4]["text"] == "    return math.floor(x) + 4\n"


def test_the_runner_s_limits():
    assert not finishes("while True: pass")
    assert not finishes("import time; time.sleep(60)", wall_seconds=0.2)
    assert finishes("print('é' * 1000)")
    assert not finishes("for _ in range(100): print('x' * 10**5)")
    assert not finishes("input()")


def test_a_program_has_its_own_folder_and_environment_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PARENT_SETTING", "1")
    report = tmp_path / "report"
    late = tmp_path / "late"
    assert finishes(
        "import json, os, sys, time\n"
        f"with open({str(report)!r}, 'w') as file: json.dump([os.getcwd(), *os.environ, *sys.modules], file)\n"
        "if not (child := os.fork()): time.sleep(60)\n"
        f"with open({str(late)!r}, 'w') as file: print(child, file=file)"
    )
    folder, *names = json.loads(report.read_text())
    assert not {"PARENT_SETTING", "torch"}.intersection(names)
    assert not Path(folder).exists()
    assert_end([int(late.read_text())])


@pytest.mark.parametrize(("fate", "wall_seconds"), [("kill", 600), ("suspend", 1)])
def test_a_program_ends_with_its_parent_and_by_its_own_clock(tmp_path, fate, wall_seconds):
    report = tmp_path / "pids"
    os.mkfifo(report)
    program = (
        "import os, signal, time\n"
        "for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGHUP): signal.signal(number, signal.SIG_IGN)\n"
        f"if child := os.fork():\n    with open({str(report)!r}, 'w') as file: print(os.getpid(), child, file=file)\n"
        "time.sleep(60)"
    )
    code = "import runpy, sys; names = runpy.run_path(sys.argv[1]); "
    code += f"names['finishes']({program!r}, {wall_seconds})"
    line = [sys.executable, "-c", code, ROOT / "eval/harness/programs.py"]
    parent = psutil.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        pids = list(map(int, report.read_text().split()))
        getattr(parent, fate)()
        assert_end(pids)
    finally:
        parent.kill()
        parent.wait()


def assert_end(pids):
    """They would sleep for twice as long as this waits."""
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_pass_at_k():
    scores = pass_at_k(["assert x"], [["x = 1", "x = 0", "x = 0", "x = 0"]], [1, 2, 4, 8])
    assert scores == {"pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}


def test_statistics_count_lengths_empty_answers_and_full_canvases(data):
    answers = {"2": "", "3": "Question: 7", "4": "4" * 40, "5": "5", "6": "6"}
    results, model = scripted("gsm8k", data, lambda doc: answers[doc["answer"][-1]], canvas=20, num_fewshot=0)
    assert results["statistics"]["gsm8k"] == {
        "forward_passes": 1,
        "mean_length": sum(min(len(tokens), 20) for tokens in model.script.values()) / 5,
        "empty_share": 0.4,
        "out_of_canvas_share": 0.2,
    }
    scores = results["results"]["gsm8k"]
    assert scores["exact_match,flexible-extract"] == 0.4
    assert scores["exact_match_stderr,flexible-extract"] == pytest.approx((0.4 * 0.6 / 4) ** 0.5)


def test_the_embedded_task_uses_the_test_split():
    results, _ = scripted("running_sum", None, lambda doc: doc["answer"][-8:], limit=3)
    assert results["results"]["running_sum"]["acc,none"] == 1
    questions = [sample["doc"]["question"] for sample in results["samples"]["running_sum"]]
    assert questions == held_out_questions("test", 3)


def documents(data, task):
    return list(load_tasks([task], data)["tasks"][task].eval_docs)


def test_a_spreadsheet_s_copy_reads_the_same(data):
    expected = documents(data, "mmlu_anatomy")
    source = data / "mmlu/anatomy/test.jsonl"
    with source.with_suffix(".csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[row["question"], row["choices"], "B"] for row in read_jsonl(source)]
        csv.writer(file, delimiter=";").writerows([["Question", "Choices", "Answer"], *rows])
    source.unlink()
    assert documents(data, "mmlu_anatomy") == expected


@pytest.mark.parametrize(
    ("task", "file", "change", "message"),
    [
        ("gsm8k", "gsm8k/train", None, "train.jsonl is missing"),
        ("gsm8k", "gsm8k/test", {"question": " "}, "line 2: 'question' must be text"),
        ("minerva_math500", "math500/test", {"solution": "4"}, "line 2: 'solution' must be text with"),
        ("mmlu", "mmlu/anatomy/test", None, "anatomy/test.jsonl is missing"),
        ("mmlu", "mmlu/anatomy/test", {"answer": 4}, "line 2: 'answer' must be a choice"),
        ("hellaswag", "hellaswag/validation", {"endings": ["a"]}, "line 2: 'endings' must be a list of 4"),
        ("hellaswag", "hellaswag/validation", {"label": ""}, "line 2: 'label' must be a choice"),
    ],
)
def test_a_bad_file_is_named(data, task, file, change, message):
    path = data / f"{file}.jsonl"
    first, second, *_ = read_jsonl(path)
    write_jsonl(path, [first, second | change]) if change else path.unlink()
    with pytest.raises(UserError, match=message):
        load_tasks([task], data)


def test_mmlu_takes_the_subjects_that_are_there(data):
    loaded = load_tasks(["mmlu"], data)
    assert (list(loaded["tasks"]), len(loaded["left_out"])) == (["mmlu_anatomy"], 56)
    with pytest.raises(UserError, match="mmlu/virology, which is missing"):
        load_tasks(["mmlu_virology"], data)


def test_prompts_are_measured_and_checked_without_weights(data):
    def longest(task, **flags):
        settings = QuestionSettings(task=task, data_dir=data, **flags)
        return max(read_questions(settings, read_spec(ModelSettings())).lengths)

    with_example = longest("gsm8k", num_fewshot=1)
    (data / "gsm8k/train.jsonl").unlink()
    assert 0 < longest("gsm8k", num_fewshot=0) < with_example
    for task, message in {"gsm8k": "is missing", "humaneval": "--confirm_run"}.items():
        with pytest.raises(UserError, match=message):
            longest(task)
