"""A user's own wording of a task's prompt."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import ROOT
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.errors import UserError

ITEMS = {
    "gsm8k": ("Is {target} 2?", 2),
    "countdown": ("", [[30, 100, 93], 23]),
    "sudoku": ("0234301221034320", "1234341221434321"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "prompt", "prefill"),
    [
        ("gsm8k", "Use \\boxed{} \\text{here}.\n\n", "Use \\boxed{} \\text{here}.\n\nIs {target} 2?", ""),
        ("gsm8k", "Q: {question}\n<reasoning>\n", "Q: Is {target} 2?\n<reasoning>", "<reasoning>"),
        ("countdown", "From {numbers} make {target}.", "From [30, 100, 93] make 23.", ""),
        ("sudoku", "Solve: {puzzle}\n\n", "Solve: 0234301221034320\n", ""),
    ],
)
def test_a_file_gives_the_prompt(tmp_path, name, text, prompt, prefill, encoding):
    (tmp_path / "mine.txt").write_text(text, encoding=encoding, newline="\r\n")
    task = load_task(TaskSettings(task=name, instruction=str(tmp_path / "mine.txt")))
    for training in (True, False):
        assert task.messages(task.item(*ITEMS[name]), training=training)[0]["content"] == prompt
    assert (task.prefill(training=True), task.prefill(training=False)) == ("", prefill)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (" \n", {}, "is empty"),
        ("Solve {problem}", {}, "holds {problem}"),
        ("Solve {puzzle}", {}, "fills in {question}."),
        ("Use {numbers}", {"task": "countdown"}, "{numbers} and {target}"),
        ("Solve", {"bare_prompt": True}, "either"),
        ("Solve", {"instruction": "Solve it. " * 100}, "not a file"),
    ],
)
def test_mistakes(tmp_path, text, flags, message):
    (tmp_path / "mine.txt").write_text(text)
    with pytest.raises(UserError) as error:
        TaskSettings(**{"task": "gsm8k", "instruction": str(tmp_path / "mine.txt")} | flags)
    assert message in str(error.value)


def test_a_run_keeps_its_wording_after_the_files_have_gone(rainbow):
    Path("train.txt").write_text("So 100% {question}")
    Path("test.txt").write_text("Now")
    small = "--gen_length=4", "--group_size=2", "--rows_per_step=2", "--validation_rows=1", "--segments=1"
    rainbow(
        "rl",
        "--instruction=train.txt",
        "--eval_instruction=test.txt",
        "--max_steps=1",
        "--output_dir=run",
        *small,
    )
    Path("train.txt").write_text("Well")
    resume = "rl", "--resume_dir=run", "--max_steps=2"
    assert "--instruction has another text" in rainbow(*resume, "--instruction=train.txt", status=2)
    Path("train.txt").unlink()
    Path("test.txt").unlink()
    rainbow(*resume)
    assert json.loads(Path("run/run.json").read_text())["settings"]["instruction"] == "So 100% {question}"

    def evaluate(folder, *flags):
        rainbow("eval-tasks", "--limit=1", f"--output_dir={folder}", *flags)
        saved = json.loads(next(Path(folder).glob("*_generations.json")).read_text())
        (row,) = saved["generations"]
        return row["prompt_input"].replace(row["question"], "Q"), saved["protocol"]["prompt"]

    prompt, protocol = evaluate("own", "--lora_path=run")
    assert "Now\n\nQ" in prompt and protocol.startswith("own wording")
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    assert evaluate("exported", "--model_path=merged") == (prompt, protocol)
    assert "Now" not in evaluate("bare", "--lora_path=run", "--bare_prompt")[0]
    assert "Now" not in evaluate("usual", "--lora_path=run", "--instruction=")[0]
    other = "--lora_path=run", "--instruction=Okay {question}"
    assert "Okay Q" in evaluate("other", *other)[0]
    assert "held other answers" in rainbow("eval-tasks", "--limit=1", "--output_dir=own", *other)


def test_a_run_from_before_the_flag_takes_no_wording(rainbow):
    shutil.copytree(ROOT / "tests/compat/0.1.0/files/rl-stepmerge", "run")
    printed = rainbow("rl", "--resume_dir=run", "--instruction=So {question}", status=2)
    assert "--instruction has another text" in printed


def test_one_wording_is_not_given_to_several_tasks(rainbow):
    assert "one --task" in rainbow("eval-tasks", "--task=gsm8k,sudoku", "--instruction={question}", status=2)
