import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from trials.forks import on_two_ranks

import rainbow_padding
from helpers import LLADA, edit_json, load, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.eval.commands import sweep
from rainbow_padding.eval.core.answers import AnswerStore
from rainbow_padding.eval.core.model import Model, short_names
from rainbow_padding.files import locked
from rainbow_padding.method.sampler import tail
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.models.record import UNTUNED_FILE
from rainbow_padding.models.settings import ModelSettings

TASK = ("--model_path", LLADA, "--task=running_sum", "--limit=4")
GSM8K = ("--model_path", LLADA, "--task=gsm8k", "--data_dir=data", "--num_fewshot=0", "--gen_lengths=4")


@pytest.fixture
def result(rainbow, tmp_path, monkeypatch):
    """Run a sweep without its report, which has its own tests, and return sweep.json."""
    monkeypatch.setattr(sweep, "publish", lambda *_: None)

    def run(*flags):
        rainbow("sweep", "--output_dir=out", *flags)
        return json.loads((tmp_path / "out" / "sweep.json").read_text())

    return run


@pytest.fixture
def decoded(monkeypatch):
    """The canvas of each answer that was really decoded."""
    canvases = []
    stream = Sampler.stream

    def spy(self, prompts, *arguments):
        canvases.extend([self.settings.gen_length] * len(prompts))
        return stream(self, prompts, *arguments)

    monkeypatch.setattr(Sampler, "stream", spy)
    return canvases


def items_of(cell):
    return json.loads(Path("out", cell["items_file"]).read_text())["items"]


def write_gsm8k(golds):
    Path("data/gsm8k").mkdir(parents=True, exist_ok=True)
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {gold}"}
        for n, gold in zip((3, 5, 7), golds, strict=True)
    ]
    for split in ("train", "test"):
        write_jsonl(Path(f"data/gsm8k/{split}.jsonl"), rows)


def test_each_cell_is_what_generate_gives(result, tmp_path):
    prompts = ["one", "two and two", "three?"]
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    report = result(
        "--model_path", LLADA, "--lora_path", LLADA / "adapter", "--input=prompts.jsonl", "--gen_lengths", 16, 9,
        "--blocks", 1, 2, "--algs", "topk_margin", "margin", "entropy", "--tokens_per_step=2",
    )  # fmt: skip
    model = load(LLADA, LLADA / "adapter")
    grid = [
        (alg, *place)
        for alg in ("margin", "entropy")
        for place in [(9, 5, 9), (16, 8, 16), (9, 5, 5), (16, 8, 8)]
    ]
    for cell, (alg, length, steps, block) in zip(report["cells"], grid, strict=True):
        flags = {"alg": alg, "gen_length": length, "steps": steps, "block_length": block}
        answers = rainbow_padding.generate(model, prompts, **flags)
        items = items_of(cell)
        assert [item["text"] for item in items] == [answer.text for answer in answers]
        assert cell["settings"].items() >= flags.items()
        assert cell["mean_length"] == pytest.approx(
            sum(answer.length - answer.pad_count for answer in answers) / 3
        )
        assert (cell["accuracy"], cell["device"], cell["dtype"]) == (None, "cpu", "float32")
        assert cell["canvas_used"] == length and not cell["settings"]["fast"]


def test_the_embedded_task_is_graded_and_compared_item_by_item(result, monkeypatch):
    generate = AnswerStore.generate
    right = {"a": [0, 1], "b": [1, 2, 3]}

    def scripted(self, model, settings, prompts, label):
        texts = running_sum.held_out_questions("test", len(prompts))
        assert prompts == ChatEncoder(model.spec).prompts(
            [[{"role": "user", "content": text}] for text in texts]
        )
        assert all(running_sum.split_of(text) == "test" for text in texts)
        answers = generate(self, model, settings, prompts, label)
        return [
            replace(answer, text=f"answer {running_sum.solution(text) + (index not in right[label[0]])}")
            for index, (text, answer) in enumerate(zip(texts, answers, strict=True))
        ]

    monkeypatch.setattr(AnswerStore, "generate", scripted)
    report = result(*TASK, "--runs", LLADA, LLADA / "adapter", "--labels", "a", "b", "--gen_lengths=4")
    assert [cell["accuracy"] for cell in report["cells"]] == [0.5, 0.75]
    assert report["cells"][1]["accuracy_stderr"] == pytest.approx(0.25)
    (change,) = report["comparisons"]
    assert (change["baseline"], change["run"], change["gained"], change["lost"]) == ("a", "b", 2, 1)
    assert change["accuracy"]["mean"] == 0.25


def test_a_corrected_gold_answer_changes_the_score_with_no_decoding(result, decoded, monkeypatch):
    monkeypatch.setattr(ChatEncoder, "decode", lambda *_, **__: "It is 6.")
    write_gsm8k([4, 99, 8])
    assert result(*GSM8K)["cells"][0]["accuracy"] == 0
    write_gsm8k([4, 6, 8])
    (cell,) = result(*GSM8K)["cells"]
    items = items_of(cell)
    assert [item["correct"] for item in items] == [False, True, False] and len(decoded) == 3
    assert "5 + 1" in items[1]["prompt"] and items[1]["gold"].endswith("#### 6")
    assert (items[1]["id"], items[1]["extracted"].rstrip("."), cell["canvas_used"]) == (1, "6", 4)


GRADER = """
from dataclasses import dataclass
from rainbow_padding.data.tasks.task import Item, Task

@dataclass(frozen=True)
class Graded(Item):
    level: int = 0

class Credit(Task):
    def read(self, split):
        return [Graded(f"{{split}} {{n}}", n, level=n + 1) for n in range(4)]

    def grade(self, item, text):
        return {{"correct": {credit}, "extracted": "x", "steps": item.ground_truth * 2, "length": -1}}
"""


def test_an_edited_grader_gives_its_partial_credit_and_all_its_numbers_with_no_decoding(result, decoded):
    flags = "--model_path", LLADA, "--task=credit.py", "--gen_lengths=4"
    for credit in (True, 0.25):
        Path("credit.py").write_text(GRADER.format(credit=credit))
        (cell,) = result(*flags)["cells"]
        assert cell["accuracy"] == credit and len(decoded) == 4
    item = items_of(cell)[3]
    assert (
        item.items()
        >= {"id": 3, "gold": 3, "extracted": "x", "steps": 6, "level": 4, "grade_length": -1}.items()
    )
    assert item["length"] >= 0


def test_a_larger_limit_decodes_only_the_new_prompts(result, decoded):
    for temperature in (0, 1):
        flags = *TASK, "--gen_lengths=4", f"--temperature={temperature}"
        decoded.clear()
        first = items_of(result(*flags)["cells"][0])
        extended = items_of(result(*flags, "--limit=6")["cells"][0])
        assert len(decoded) == 6 and extended[:4] == first
        shutil.rmtree("out")
        assert items_of(result(*flags, "--limit=6")["cells"][0]) == extended


def test_an_edited_order_is_served_no_old_answers(result, decoded):
    texts = []
    for sign in "+-":
        Path("order.py").write_text(f"def order(slots):\n    return {sign}slots.place.float()\n")
        items = items_of(result(*TASK, "--gen_lengths=8", "--alg=order.py:order")["cells"][0])
        texts.append([item["text"] for item in items])
    left_to_right = items_of(result(*TASK, "--gen_lengths=8", "--alg=left_to_right")["cells"][0])
    assert texts[0] != texts[1] == [item["text"] for item in left_to_right] and len(decoded) == 12


@pytest.mark.slow
def test_two_processes_share_a_benchmark(result, tmp_path):
    write_gsm8k([4, 6, 8])
    expected = items_of(result(*GSM8K)["cells"][0])
    shutil.rmtree("out")
    with on_two_ranks(tmp_path, "sweep", *GSM8K, "--output_dir=out", "--device=cpu"):
        pass
    assert items_of(json.loads(Path("out/sweep.json").read_text())["cells"][0]) == expected
    assert sorted(len(read_jsonl(path)) for path in Path("out/answers").rglob("*.jsonl")) == [1, 2]


def test_a_second_sweep_in_a_folder_is_refused(rainbow):
    with locked(Path("out")):
        assert "Another job" in rainbow("sweep", *TASK, "--gen_lengths=4", "--output_dir=out", status=2)


@pytest.mark.parametrize("trained_with", [None, "other", "data"])
def test_no_run_of_a_comparison_is_asked_a_puzzle_that_one_was_trained_on(rainbow, trained_with):
    had_the_files = trained_with == "data"
    puzzles = [{"nums": [n, 2, 3], "target": n + 5} for n in range(10, 50)]
    for folder, test_set in (("data", puzzles[:5]), ("other", puzzles[-5:])):
        Path(folder, "countdown").mkdir(parents=True)
        write_jsonl(Path(folder, "countdown/test.jsonl"), test_set)
    write_jsonl(Path("train.jsonl"), puzzles[:2] + puzzles[5:])
    shutil.copytree(LLADA / "adapter", "run")
    recorded = {
        "task": "countdown",
        "train_data": "train.jsonl",
        "data_dir": trained_with,
    }
    Path("run/run.json").write_text(json.dumps({"format_version": 2, "settings": recorded}))
    flags = "--task=countdown", "--data_dir=data", "--gen_lengths=4", "--output_dir=out"
    rainbow("sweep", "--model_path", LLADA, "--runs", LLADA, "run", *flags)
    left_out = 0 if had_the_files else 2
    for cell in json.loads(Path("out/sweep.json").read_text())["cells"]:
        assert [item["gold"][1] for item in items_of(cell)] == [15, 16, 17, 18, 19][left_out:]
        assert cell["left_out"] == left_out
    assert ("without 2 that a run was trained on" in Path("out/report.html").read_text()) != had_the_files

    Path("run/start").mkdir()  # now it is the parent that was trained on them
    Path("run/run.json").rename("run/start/run.json")
    rainbow("sweep", "--model_path", LLADA, "--runs", "run", *flags)
    assert json.loads(Path("out/sweep.json").read_text())["cells"][0]["left_out"] == left_out
    Path("train.jsonl").unlink()
    printed = rainbow(
        "sweep", "--model_path", LLADA, "--runs", "run", *flags, status=0 if had_the_files else 2
    )
    assert ("its training data is needed" in printed) != had_the_files


def test_results_and_the_report_say_that_the_base_was_another(rainbow):
    write_jsonl(Path("rows.jsonl"), [{"prompt": "Hi", "response": "Hello"}])
    rainbow("--model_path", LLADA, "--data=rows.jsonl", "--max_steps=1", "--eval_steps=0", "--output_dir=run")
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    flags = "--lora_path=run", "--input=rows.jsonl", "--gen_lengths=2", "--output_dir=out"
    for base, is_other in ((LLADA, False), ("merged", True)):
        assert "Running on cpu (float32)" in rainbow(
            "sweep", *flags, f"--model_path={base}", "--allow_other_base", "--device=cpu"
        )
        assert json.loads(Path("out/sweep.json").read_text())["cells"][0]["other_base"] is is_other
        assert ("not those that the adapter" in Path("out/report.html").read_text()) is is_other


def test_a_run_in_4_bits_is_another_model_than_its_adapter_on_unrounded_weights(tmp_path):
    run = shutil.copytree(LLADA / "adapter", tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"format_version": 2, "settings": {"load_in_4bit": True}}))
    as_trained, rounded, unrounded = (
        Model.read(ModelSettings(model_path=str(LLADA), lora_path=str(run), load_in_4bit=flag))
        for flag in (None, True, False)
    )
    assert as_trained.key == rounded.key != unrounded.key and as_trained.describe()["load_in_4bit"]


@pytest.mark.parametrize("cause", ["--chat_template", "until `sft` has tuned it"])
def test_a_model_that_cannot_be_prompted_yet_is_refused_everywhere(rainbow, cause):
    shutil.copytree(LLADA, "base")
    if cause == "--chat_template":
        Path("base/chat_template.jinja").unlink(missing_ok=True)
        edit_json(Path("base/tokenizer_config.json"), chat_template=None)
    else:
        Path("base", UNTUNED_FILE).write_text("")
    assert cause in rainbow("sweep", "--model_path=base", "--task=running_sum", status=2)
    assert cause in rainbow("rl", "--model_path=base", "--task=running_sum", "--max_steps=1", status=2)
    assert cause in rainbow("generate", "--model_path=base", "--prompt=Hi", status=2)
    with pytest.raises(rainbow_padding.UserError, match=cause):
        rainbow_padding.generate(rainbow_padding.load(model_path="base"), "Hi")


def test_a_count_of_blocks_that_a_canvas_cannot_have_is_not_claimed(result):
    cells = result(*TASK, "--limit=1", "--gen_lengths", 6, 8, "--blocks", 2, 4)["cells"]
    named = [(cell["decoding"], cell["blocks"]) for cell in cells]
    assert named == [("2 blocks", 2), ("2 blocks", 2), ("up to 4 blocks", 3), ("up to 4 blocks", 4)]


def test_fast_reports_the_canvas_really_used(result, monkeypatch):
    monkeypatch.setattr(tail, "needs_longer_canvas", lambda batch, *_: batch.size < 8)
    monkeypatch.setattr(tail, "is_full_without_end", lambda *_: False)
    (cell,) = result(*TASK, "--gen_lengths=32", "--fast", "--start_length=4")["cells"]
    assert (cell["settings"]["threshold"], cell["gen_length"], cell["canvas_used"]) == (0.9, 32, 8)


def test_a_finished_sweep_loads_no_weights_and_writes_its_cells_anew(result, decoded, monkeypatch):
    flags = (*TASK, "--limit=1", "--gen_lengths", 4, 6, 8)
    first = result(*flags)
    items = items_of(first["cells"][0])
    assert decoded == [8, 6, 4]
    Path("out", first["cells"][0]["items_file"]).write_text('{"format_')
    monkeypatch.setattr(Model, "load", lambda _: pytest.fail("weights were loaded"))
    assert result(*flags) == first and items_of(first["cells"][0]) == items


def test_an_answer_is_reused_only_if_it_would_be_the_same(result, decoded, tmp_path, monkeypatch):
    shutil.copytree(LLADA / "adapter", tmp_path / "run")
    flags = (*TASK, "--limit=1", "--lora_path=run", "--gen_lengths=4")
    result(*flags)
    result(*flags, "--batch_size=1", "--alg=confidence", "--labels=other", "--seed=3")
    assert len(decoded) == 1
    changes = [
        ["--alg=margin"],
        ["--dtype=bfloat16"],
        ["--pad_num=2"],
        ["--alg=random"],
        ["--alg=random", "--seed=1"],
    ]
    for count, change in enumerate(changes, start=2):
        result(*flags, *change)
        assert len(decoded) == count
    shutil.copytree(LLADA / "adapter-llama-names", tmp_path / "run", dirs_exist_ok=True)
    result(*flags)
    assert len(decoded) == 7
    monkeypatch.setattr("rainbow_padding.eval.core.answers._package_key", lambda: "another version")
    result(*flags)
    assert len(decoded) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--task"),
        (["--input=missing.jsonl"], "missing.jsonl"),
        (["--task=running_sum", "--input=x.txt"], "not both"),
        (["--task=running_sum", "--gen_lengths", 4, 10**6], "Lower --gen_lengths"),
        (["--task=running_sum", "--gen_lengths", 0], "--gen_lengths must be"),
        (["--task=running_sum", "--gen_lengths=4", "--blocks=5"], "more than the 4 slots"),
        (["--task=running_sum", "--gen_lengths=4", "--output_dir", LLADA / "config.json"], "is a file"),
        (["--task=running_sum", "--runs", LLADA, "./missing"], "missing"),
        (["--task=running_sum", "--num_fewshot=2"], "--num_fewshot"),
        (["--blocks=2", "--block_length=4"], "not both"),
        (["--runs", "a", "b", "--labels", "x"], "one name for each run"),
        (["--tokens_per_step=0"], "--tokens_per_step"),
        (["--steps=4"], "--steps"),
    ],
)
def test_mistakes_are_named_before_any_weights_load(rainbow, monkeypatch, flags, message):
    monkeypatch.setattr(Model, "load", lambda _: pytest.fail("weights were loaded"))
    assert message in rainbow("sweep", "--model_path", LLADA, *flags, status=2)


def test_a_benchmarks_prompts_are_measured_before_any_weights_load(rainbow, tmp_path, monkeypatch):
    context = load(LLADA).spec.context
    (tmp_path / "data/gsm8k").mkdir(parents=True)
    write_jsonl(tmp_path / "data/gsm8k/test.jsonl", [{"question": "What is 3 + 1?", "answer": "#### 4"}])
    monkeypatch.setattr(Model, "load", lambda _: pytest.fail("weights were loaded"))
    flags = "--task=gsm8k", "--data_dir=data", "--num_fewshot=0", f"--gen_lengths={context - 2}"
    assert "gsm8k: Prompt 1" in rainbow("sweep", "--model_path", LLADA, *flags, status=2)


def test_runs_get_the_shortest_names_that_differ():
    assert short_names(["model/a/pad0", "model/a/pad7/"]) == ["pad0", "pad7"]
    assert short_names(["model/a/pad7", "model/b/pad7"]) == ["a/pad7", "b/pad7"]
    assert short_names(["pad7", str(Path("pad7").absolute())]) == ["pad7 (1)", "pad7 (2)"]
