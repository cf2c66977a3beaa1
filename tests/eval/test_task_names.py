"""Every command takes every task, with a model that writes what it is told to."""

import json
import shutil
from pathlib import Path

import pytest
from benchmark_tools import read_output, write_benchmarks

from helpers import LLADA, edit_json, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.eval.commands import sweep
from rainbow_padding.eval.harness.paper import BENCHMARKS
from rainbow_padding.eval.task_names import HarnessTaskSettings, open_task
from rainbow_padding.method.sampler.loop import Generation, Sampler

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
    "partly": "process_results: !function parts.partly\nmetric_list: [{metric: acc, aggregation: mean}]",
    "one_split": "validation_split: test\nmetric_list: [{metric: exact_match}]",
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

def partly(doc, answers):
    return {"acc": 0.25, "letters": len(answers[0])}
"""
INCLUDE = "--include_path=own"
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
    """Return a function that gives the one cell of a sweep, and its answers."""
    monkeypatch.setattr(sweep, "publish", lambda *_: None)

    def run(*flags):
        rainbow("sweep", "--model_path", LLADA, "--gen_lengths=4", "--output_dir=out", *flags)
        (cell,) = json.loads(Path("out/sweep.json").read_text())["cells"]
        return cell, json.loads(Path("out", cell["items_file"]).read_text())["items"]

    return run


def test_a_sweep_of_an_lm_eval_task_follows_its_stops_splits_and_files(swept):
    cell, items = swept("--task=colours", INCLUDE)
    assert [item["correct"] for item in items] == [True, False, False]
    assert (
        cell["protocol"]["prompt"] == "lm-eval colours" and "exact_match,none" in cell["protocol"]["grader"]
    )
    assert swept("--task=colours", INCLUDE, "--split=validation")[0]["accuracy"] == 1
    assert swept("--task=colours", INCLUDE)[0]["items_file"] == cell["items_file"]
    Path("own/colours.yaml").write_text(Path("own/colours.yaml").read_text().replace(";", "!"))
    assert swept("--task=colours", INCLUDE)[0]["accuracy"] == 0


def test_a_fraction_or_no_metric_is_no_accuracy(swept, rainbow):
    cell, items = swept("--task=shared", INCLUDE)
    assert [(item["score"], item["correct"]) for item in items] == [(1, None), (0, None), (0.5, None)]
    assert (cell["score"], cell["accuracy"]) == (0.5, None)
    for name in ("letters", "ungraded"):
        cell, _ = swept(f"--task={name}", INCLUDE)
        assert (cell["score"], cell["accuracy"]) == (None, None)
    write_jsonl(Path("p.jsonl"), [{"prompt": str(n)} for n in range(10)])
    assert "does not have" in rainbow("repair", "--input=p.jsonl", "--task=shared", INCLUDE, status=2)


def test_eval_tasks_and_score_agree_on_lm_eval_tasks(rainbow):
    rainbow(
        "eval-tasks",
        "--model_path",
        LLADA,
        "--task=colours,shared,letters,ungraded",
        INCLUDE,
        "--output_dir=out",
    )
    results = [json.loads(path.read_text()) for path in Path("out").glob("*_results.json")]
    scores = {result["task"]: result["test"]["scores"] for result in results}
    assert 1 < scores.pop("letters")["chrf,none"] < 100
    assert scores == {"colours": {"accuracy": 1 / 3}, "shared": {"shared,none": 0.5}, "ungraded": {}}
    assert "33.3%" in rainbow("score", "--input=out", "--task=colours", INCLUDE, "--output=rows.jsonl")
    assert [row["correct"] for row in read_jsonl("rows.jsonl")] == [True, False, False]
    write_jsonl(Path("mine.jsonl"), [{"question": "Ink?", "response": "blue"}])
    assert "100.0%" in rainbow("score", "--input=mine.jsonl", "--task=colours", INCLUDE)


def test_a_fractional_accuracy_counts_as_that_share_and_a_row_keeps_every_metric(swept, rainbow):
    cell, items = swept("--task=partly", INCLUDE)
    assert cell["accuracy"] == 0.25
    assert [(item["id"], item["letters"], item["extracted"]) for item in items] == [
        (n, 4, "blue") for n in range(3)
    ]
    assert "25.0%" in rainbow("eval-tasks", "--model_path", LLADA, "--task=partly", INCLUDE)


def verdicts_by_command(rainbow, swept, task, *flags):
    """Return the verdict on each item by `sweep`, `eval-tasks`, `score` and `eval`."""
    decoding = ("--model_path", LLADA, "--gen_length=4", *flags)
    rainbow("eval-tasks", f"--task={task}", *decoding, "--output_dir=tasks")
    (generations,) = Path("tasks").glob("*_generations.json")
    rainbow("score", f"--task={task}", "--input=tasks", "--output=rows.jsonl", *flags)
    rows = (
        swept(f"--task={task}", *flags)[1],
        json.loads(generations.read_text())["generations"],
        read_jsonl("rows.jsonl"),
    )
    rainbow(
        "eval",
        f"--tasks=own/{task}.yaml",
        *decoding[:3],
        "--apply_chat_template",
        "--log_samples",
        "--output_path=eval",
    )
    samples = read_output(Path("eval"))[1][task]
    return [*([row["correct"] for row in table] for table in rows), [row["exact_match"] for row in samples]]


@pytest.mark.parametrize("text", ["blue; or red", "blue<|eot_id|>grey"])
def test_every_command_cuts_and_grades_an_answer_alike(rainbow, swept, monkeypatch, text):
    monkeypatch.setattr(ChatEncoder, "decode", lambda *_, **__: text)
    monkeypatch.setattr("rainbow_padding.eval.harness.tasks.STOCK", Path("own"))
    assert verdicts_by_command(rainbow, swept, "colours", INCLUDE) == [[True, False, False]] * 4
    Path("own/parts.py").write_text(PARTS.replace('"grey"', '"blue"'))
    monkeypatch.setattr(Sampler, "stream", None)
    Path("eval/llada-tiny").rename("first")
    assert verdicts_by_command(rainbow, swept, "colours", INCLUDE) == [[True, True, False]] * 4


@pytest.mark.parametrize(
    ("name", "benchmark", "text", "expected"),
    [
        ("gsm8k", "gsm8k", "So it is 3.", [False, True]),
        ("math500", "math500", r"It is $\boxed{3}$.", [False, True]),
        ("minerva_math500", "math500", r"It is $\boxed{3}$.", [False, True]),
        ("humaneval", "humaneval", "def add(x):\n    return x + 1\n", [False, True]),
    ],
)
def test_a_sweep_has_the_tokens_and_grades_of_eval_paper(
    rainbow, monkeypatch, name, benchmark, text, expected
):
    prompts = []

    def stream(_, share, *__):
        prompts.append(sorted(map(list, share)))
        yield from enumerate([Generation(text, [], True, 0, 1, 1, [], [], [])] * len(share))

    monkeypatch.setattr(Sampler, "stream", stream)
    monkeypatch.setattr(ChatEncoder, "decode", DECODE)
    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    flags = ("--limit=2", "--data_dir", write_benchmarks(Path("data")), "--model_path=base")
    flags += ("--confirm_run_unsafe_code",)
    edit_json(shutil.copytree(LLADA, Path("base")) / "config.json", max_sequence_length=4096)
    rainbow("eval-paper", "--benchmarks", benchmark, "--gen_length=4", "--apply_chat_template", *flags)
    rainbow("sweep", "--task", name, "--gen_lengths=4", *flags)
    assert len(prompts[0]) == 2 and prompts[0] == prompts[1]
    metric, filter_name = BENCHMARKS[benchmark].metrics[0].split(",")
    (samples,) = read_output(Path("results/eval"))[1].values()
    assert [row[metric] for row in samples if row["filter"] == filter_name] == expected
    (cell,) = Path("results/sweep/cells").iterdir()
    assert [row["correct"] for row in json.loads(cell.read_text())["items"]] == expected


def test_a_generation_file_says_its_task(rainbow):
    data = write_benchmarks(Path("data"))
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
        (["study", "--grid=rl", "--task=colours", INCLUDE], "FILE.py"),
        (["rl", "--task=triviaqa"], "FILE.py"),
        (["repair", "--input=p.jsonl", "--task=mmlu"], "eval --tasks mmlu"),
        (["sweep", "--task=choice", INCLUDE], "eval --tasks choice"),
        (["eval-tasks", "--task=hellaswag"], "eval --tasks hellaswag"),
        (["eval-tasks", "--task=colours", INCLUDE, "--bare_prompt"], "takes no"),
        (["sweep", "--task=gsm8k", INCLUDE], "not built in"),
        (["sweep", "--task=gsm8k", "--split=validation"], "no validation split"),
        (["eval-tasks", "--task=one_split", INCLUDE, "--split=validation"], "beside its test set"),
        (["sweep", "--config=folder.toml"], "only if you type it"),
        (["sweep", "--config=file.toml"], "only if you type it"),
    ],
)
def test_refusals(rainbow, arguments, message):
    Path("folder.toml").write_text("task = 'colours'\ninclude_path = 'own'")
    Path("file.toml").write_text("task = 'own/parts.py'")
    assert message in " ".join(rainbow(*arguments, status=2).split())
