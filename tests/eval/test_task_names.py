"""Every command takes every task, with a model that writes what it is told to."""

import json
from pathlib import Path

import pytest
from benchmark_tools import write_benchmarks

from helpers import LLADA, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.eval.commands import sweep
from rainbow_padding.eval.harness.as_task import HarnessTask
from rainbow_padding.eval.scoring.questions import HarnessQuestions, PromptList
from rainbow_padding.eval.settings import QuestionSettings
from rainbow_padding.eval.task_names import HarnessTaskSettings, open_task
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

YAML = """
task: {name}
custom_dataset: !function parts.load
test_split: test
validation_split: validation
doc_to_text: q
doc_to_target: a
generation_kwargs: {{until: [";"], max_gen_toks: 4}}
"""
TASKS = {
    "colours": "metric_list: [{metric: exact_match}]",
    "shared": "process_results: !function parts.shared\nmetric_list: [{metric: shared, aggregation: mean}]",
    "letters": "metric_list: [{metric: chrf}]",
    "ungraded": "metric_list: [{metric: bypass}]",
    "choice": "output_type: multiple_choice",
}
PARTS = """
from datasets import Dataset

def load(**_):
    rows = {"test": {"q": ["Sky?", "Sky?", "Sea?"], "a": ["blue", "grey", "blue green"]},
            "validation": {"q": ["Ink?", "Jay?"], "a": ["blue", "blue"]}}
    return {split: Dataset.from_dict(columns) for split, columns in rows.items()}

def shared(doc, answers):
    return {"shared": doc["a"].split().count(answers[0]) / len(doc["a"].split())}
"""
OWN = "--include_path=own"
DECODE = ChatEncoder.decode


@pytest.fixture(autouse=True)
def own_tasks(rainbow, monkeypatch):
    Path("own").mkdir()
    Path("own/parts.py").write_text(PARTS)
    for name, rest in TASKS.items():
        Path(f"own/{name}.yaml").write_text(YAML.format(name=name) + rest)
    monkeypatch.setattr(ChatEncoder, "decode", lambda *_, **__: "blue; or red")


@pytest.fixture
def swept(rainbow, monkeypatch):
    """The one cell of a sweep, and its answers."""
    monkeypatch.setattr(sweep, "publish", lambda *_: None)

    def run(*flags):
        rainbow("sweep", "--model_path", LLADA, "--gen_lengths=4", "--output_dir=out", *flags)
        (cell,) = json.loads(Path("out/sweep.json").read_text())["cells"]
        return cell, json.loads(Path("out", cell["items_file"]).read_text())["items"]

    return run


def test_a_sweep_of_an_lm_eval_task_follows_its_stops_splits_and_files(swept):
    cell, items = swept("--task=colours", OWN)
    assert [item["correct"] for item in items] == [True, False, False]
    assert (
        cell["protocol"]["prompt"] == "lm-eval colours" and "exact_match,none" in cell["protocol"]["grader"]
    )
    assert swept("--task=colours", OWN, "--split=validation")[0]["accuracy"] == 1
    assert swept("--task=colours", OWN)[0]["items_file"] == cell["items_file"]
    Path("own/colours.yaml").write_text(Path("own/colours.yaml").read_text().replace(";", "!"))
    assert swept("--task=colours", OWN)[0]["accuracy"] == 0


def test_a_fraction_or_no_metric_is_no_accuracy(swept, rainbow):
    cell, items = swept("--task=shared", OWN)
    assert [(item["score"], item["correct"]) for item in items] == [(1, None), (0, None), (0.5, None)]
    assert (cell["score"], cell["accuracy"]) == (0.5, None)
    for name in ("letters", "ungraded"):
        cell, _ = swept(f"--task={name}", OWN)
        assert (cell["score"], cell["accuracy"]) == (None, None)
    write_jsonl(Path("p.jsonl"), [{"prompt": str(n)} for n in range(10)])
    assert "does not have" in rainbow("repair", "--input=p.jsonl", "--task=shared", OWN, status=2)


def test_eval_tasks_and_score_agree_on_lm_eval_tasks(rainbow):
    rainbow(
        "eval-tasks", "--model_path", LLADA, "--task=colours,shared,letters,ungraded", OWN, "--output_dir=out"
    )
    results = [json.loads(path.read_text()) for path in Path("out").glob("*_results.json")]
    scores = {result["task"]: result["test"]["scores"] for result in results}
    assert 1 < scores.pop("letters")["chrf,none"] < 100
    assert scores == {"colours": {"accuracy": 1 / 3}, "shared": {"shared,none": 0.5}, "ungraded": {}}
    assert "33.3%" in rainbow("score", "--input=out", "--task=colours", OWN, "--output=rows.jsonl")
    assert [row["correct"] for row in read_jsonl("rows.jsonl")] == [True, False, False]
    write_jsonl(Path("mine.jsonl"), [{"question": "Ink?", "response": "blue"}])
    assert "100.0%" in rainbow("score", "--input=mine.jsonl", "--task=colours", OWN)


def test_prompts_are_those_of_the_harness_and_a_file_says_its_task(rainbow, monkeypatch):
    monkeypatch.setattr(ChatEncoder, "decode", DECODE)
    data, spec = write_benchmarks(Path("data")), read_spec(ModelSettings())
    for name, shots in (("gsm8k", 2), ("humaneval", 0)):
        asked = QuestionSettings(task=name, data_dir=data, num_fewshot=shots, confirm_run_unsafe_code=True)
        task = HarnessTask(name, data, asked, num_fewshot=shots)
        ours, theirs = PromptList.of_task(task, "test", spec, None), HarnessQuestions(asked, spec)
        assert (ours.ids, ours.protocol) == ([*map(list, theirs.ids)], theirs.protocol)
    assert task.has_accuracy and ours.grade(4, "    return math.floor(x) + 4\n")["correct"]

    task = open_task("gsm8k_cot", data, HarnessTaskSettings(), num_fewshot=0)
    rows = [{"question": task.items("test")[0].question, "generations": "1"}]
    header = {"task": task.name, "protocol": task.protocol, "generations": rows}
    Path("gsm8k_cot_0_generations.json").write_text(json.dumps(header))
    assert "documents of gsm8k_cot" in rainbow("score", "--input=.", "--data_dir=data")


def test_a_question_that_comes_twice_is_asked_twice(swept):
    Path("twice.py").write_text(
        "from rainbow_padding.data.tasks.task import Item, Task\n"
        "class Twice(Task):\n"
        "    def read(self, split): return [Item('Sky?', 'blue'), Item('Sky?', 'grey')]\n"
        "    def grade(self, item, text): return {'correct': item.ground_truth in text}\n"
    )
    assert [item["correct"] for item in swept("--task=twice.py")[1]] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--task=sudoko"], "Close: sudoku"),
        (["study", "--grid=rl", "--task=colours", OWN], "FILE.py"),
        (["rl", "--task=triviaqa"], "FILE.py"),
        (["repair", "--input=p.jsonl", "--task=mmlu"], "eval --tasks mmlu"),
        (["sweep", "--task=choice", OWN], "eval --tasks choice"),
        (["eval-tasks", "--task=hellaswag"], "eval --tasks hellaswag"),
        (["eval-tasks", "--task=colours", OWN, "--bare_prompt"], "takes no"),
        (["sweep", "--task=gsm8k", OWN], "not built in"),
        (["sweep", "--task=gsm8k", "--split=validation"], "no validation split"),
        (["sweep", "--config=folder.toml"], "only if you type it"),
        (["sweep", "--config=file.toml"], "only if you type it"),
    ],
)
def test_refusals(rainbow, arguments, message):
    Path("folder.toml").write_text("task = 'colours'\ninclude_path = 'own'")
    Path("file.toml").write_text("task = 'own/parts.py'")
    assert message in " ".join(rainbow(*arguments, status=2).split())
