"""The `eval-tasks` command."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from helpers import DREAM, LLADA, edit_json, load, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import countdown, sudoku
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.eval.commands import tasks as evaluate
from rainbow_padding.eval.commands.task_settings import TaskSamplerSettings
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

SMALL = ("--gen_length=8", "--limit=3", "--device=cpu", "--output_dir=out")
SPLITS = ("validation", "test")
SPEC = read_spec(ModelSettings())


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(sudoku, "GENERATED_SIZE", 100)
    monkeypatch.setattr(countdown, "GENERATED_SIZE", 100)


@pytest.mark.parametrize(
    ("name", "length"), [("gsm8k", 256), ("math500", 512), ("countdown", 128), ("sudoku", 128)]
)
def test_defaults_are_d2s(name, length):
    sampler = evaluate.decoding_for(load_task(TaskSettings(task=name)), TaskSamplerSettings(), {}, SPEC)
    assert sampler == SamplerSettings(
        gen_length=length, steps=length // 2, block_length=32, alg="confidence", seed=42
    )


def test_an_any_order_run_keeps_its_blocks():
    task = load_task(TaskSettings(task="gsm8k"))
    run = {"any_order": {"block_length": 8}}
    sampler = evaluate.decoding_for(task, TaskSamplerSettings(), {}, spec := replace(SPEC, run=run))
    assert (sampler.is_any_order(spec), sampler.block_length) == (True, 8)


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_the_file_is_d2s_and_holds_the_samplers_text(rainbow, tmp_path, folder):
    command = ("eval-tasks", "--model_path", folder, "--task=sudoku", "--bare_prompt", *SMALL)
    rainbow(*command)
    saved = json.loads((tmp_path / f"out/sudoku_{folder.name}_8_4_8_0_generations.json").read_text())
    assert saved.keys() >= {"model_path", "checkpoint_path", "gen_length", "diffusion_steps", "block_length"}
    assert saved["metrics"]["total_processed"] == 3
    model = load(folder)
    items = load_task(TaskSettings(task="sudoku")).items("test")[:3]
    sampler = Sampler(model, SamplerSettings(gen_length=8, steps=4, alg="confidence"))
    for row, item in zip(saved["generations"], items, strict=True):
        prompt = ChatEncoder(model.spec).prompt([{"role": "user", "content": sudoku.puzzle_of(item)}])
        assert (row["generations"], row["ground_truth"]) == (sampler([prompt])[0].text, item.ground_truth)
    assert "Reusing" in rainbow(*command, "--batch_size=1")


def test_generation_files_with_other_answers_are_kept_and_never_graded(rainbow):
    command = ("eval-tasks", "--gen_length=8", "--output_dir=out")
    rainbow(*command, "--limit=2")
    assert "Reusing 2 of 3" in rainbow(*command, "--limit=3")
    assert not Path("out/earlier").exists()
    (path,) = Path("out").glob("*_generations.json")
    expected = json.loads(path.read_text())["generations"]
    others = {
        path.name: json.dumps({"generations": [expected[0] | {"generations": "Another model's answer"}]}),
        path.name.replace("_0_", "_1_"): "not even JSON",
    }
    for name, text in others.items():
        path.with_name(name).write_text(text)
    rainbow(*command, "--limit=3")
    assert {kept.name: kept.read_text() for kept in Path("out/earlier").rglob("*.json")} == others
    assert list(Path("out").glob("*_generations.json")) == [path]
    assert json.loads(path.read_text())["generations"] == expected


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """A run whose step 20 is best on validation, though step 100 would be best on the test set."""
    settings = {"task": "sudoku", "bare_prompt": True, "gen_length": 16, "steps": 16}
    for step in (3, 20, 100):
        folder = shutil.copytree(LLADA, tmp_path / f"run/checkpoint-{step}")
        edit_json(folder / "config.json", rope_theta=1000.0 + step)  # equal models would share their answers
        (folder / "run.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    calls = []

    task = load_task(TaskSettings(task="sudoku"))
    items = {
        sudoku.puzzle_of(item): (split, n, item)
        for split in SPLITS
        for n, item in enumerate(task.items(split))
    }

    def stream(self, prompts, *_):
        name = self.spec.name
        texts = [self.encoder.decode(prompt) for prompt in prompts]
        matches = [next(value for puzzle, value in items.items() if puzzle in text) for text in texts]
        calls.append((name, matches[0][0]))
        for index, (split, place, item) in enumerate(matches):
            right = {"checkpoint-20": 2, "checkpoint-100": 1 if split == "validation" else 4}.get(name, 0)
            yield index, Generation(item.ground_truth if place < right else "", [], True, 0, 1, 1, [], [], [])

    monkeypatch.setattr(Sampler, "stream", stream)
    return calls


def test_only_the_best_on_validation_sees_the_test_set(rainbow, tmp_path, decoded):
    rainbow("eval-tasks", "--checkpoints=run", "--limit=4", "--output_dir=out")
    assert decoded == [
        *((f"checkpoint-{step}", "validation") for step in (3, 20, 100)),
        ("checkpoint-20", "test"),
    ]
    result = json.loads((tmp_path / "out/sudoku_checkpoint-20_16_16_16_chosen_results.json").read_text())
    assert [candidate["scores"]["accuracy"] for candidate in result["candidates"]] == [0, 0.5, 0.25]
    assert (result["test"]["scores"]["accuracy"], result["test"]["empty_share"]) == (0.5, 0.5)
    assert (tmp_path / "out/sudoku_checkpoint-20_16_16_16_chosen.png").read_bytes().startswith(b"\x89PNG")
    tables = {path.stem.rpartition("_16_")[2] for path in (tmp_path / "out").glob("*.tex")}
    assert tables == {"chosen_validation", "chosen_scores", "summary_scores"}
    rainbow("score", "--input=out", "--output=rows.jsonl")
    assert [row["correct"] for row in read_jsonl(tmp_path / "rows.jsonl")] == [True, True, False, False]


def test_partial_credit_counts_as_its_share(rainbow):
    Path("quarter.py").write_text(
        "from rainbow_padding.data.tasks.task import Item, Task\n"
        "class Quarter(Task):\n"
        "    def read(self, split): return [Item('Sum mod 5: +1', 1)]\n"
        "    def grade(self, item, text): return {'correct': 0.25}\n"
    )
    assert "25.0%" in rainbow("eval-tasks", "--task=quarter.py", *SMALL)
    assert "25.0%" in rainbow("score", "--task=quarter.py", "--input=out")


def test_mistakes_cost_no_decoding(rainbow, tmp_path, decoded):
    (tmp_path / "empty").mkdir()
    for flags, message in [
        (["--checkpoints=empty"], "holds no checkpoints"),
        (["--checkpoints=run", "--lora_path=run"], "either"),
        (["--checkpoints=run", "--task", "running_sum", "gsm8k", "--data_dir=empty"], "gsm8k/train.jsonl"),
        (["--checkpoints=run", "--gen_length=100000"], "context"),
    ]:
        assert message in rainbow("eval-tasks", *flags, status=2)
    assert not decoded


def adapter_trained_with(folder, **settings):
    shutil.copytree(LLADA / "adapter", folder)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    return "eval-tasks", f"--model_path={LLADA}", f"--lora_path={folder}", "--bare_prompt", *SMALL


@pytest.mark.parametrize(("flags", "in_4bit"), [([], True), (["--load_in_4bit=false"], False)])
def test_a_4_bit_run_is_evaluated_so_unless_a_flag_says_otherwise(rainbow, tmp_path, flags, in_4bit):
    if in_4bit:
        pytest.importorskip("bitsandbytes")
    rainbow(*adapter_trained_with(tmp_path / "run", task="sudoku", load_in_4bit=True), *flags)
    (path,) = tmp_path.glob("out/*_generations.json")
    assert json.loads(path.read_text())["settings"]["load_in_4bit"] is in_4bit


@pytest.mark.parametrize("name", ["sudoku", "countdown"])
@pytest.mark.parametrize("trained_with", [None, "data", "other"])
def test_test_puzzles_that_a_run_was_trained_on_are_left_out(rainbow, tmp_path, name, trained_with):
    task = load_task(TaskSettings(task=name))
    seen, unseen = (task.items(split)[0] for split in ("train", "test"))
    for folder, items in {"data": [seen, unseen], "other": [unseen]}.items():
        if name == "sudoku":
            rows = [{"Puzzle": sudoku.puzzle_of(item), "Solution": item.ground_truth} for item in items]
        else:
            rows = [{"nums": item.ground_truth[0], "target": item.ground_truth[1]} for item in items]
        (tmp_path / folder / name).mkdir(parents=True)
        write_jsonl(tmp_path / folder / name / "test.jsonl", rows)
    data_dir = trained_with and str(tmp_path / trained_with)
    rainbow(*adapter_trained_with(tmp_path / "run", task=name, data_dir=data_dir), "--data_dir=data")
    (path,) = tmp_path.glob("out/*_generations.json")
    questions = {row["question"] for row in json.loads(path.read_text())["generations"]}
    assert questions == ({seen.question, unseen.question} if trained_with == "data" else {unseen.question})
    (path,) = tmp_path.glob("out/*_results.json")
    assert json.loads(path.read_text())["test"]["left_out"] == 2 - len(questions)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("margin", True, 16)),
        ({"gen_length": 8}, ("margin", True, 4)),
        ({"alg": "entropy", "ban_pads": False}, ("entropy", False, 16)),
    ],
)
def test_an_rl_run_is_decoded_as_it_was_trained_unless_flags_say_otherwise(given, expected):
    recorded = {"gen_length": 16, "steps": 16, "alg": "margin", "ban_pads": True}
    sampler = evaluate.decoding_for(load_task(TaskSettings()), TaskSamplerSettings(**given), recorded, SPEC)
    assert (sampler.alg, sampler.ban_pads, sampler.steps) == expected


@pytest.mark.parametrize("had_test_set", [False, True])
def test_an_exported_rl_run_remembers_its_task_but_no_path(rainbow, tmp_path, had_test_set):
    (tmp_path / "data/sudoku").mkdir(parents=True)
    (tmp_path / "data/sudoku/test.csv").write_text("Puzzle,Solution\n0234341221434320,1234341221434321\n")
    flags = {"bare_prompt": True, "gen_length": 6, "steps": 2, "block_length": 3, "alg": "margin"}
    data_dir = str(tmp_path / "data") if had_test_set else None
    adapter_trained_with(tmp_path / "run", task="sudoku", data_dir=data_dir, **flags)
    rainbow("export", f"--model_path={LLADA}", "--lora_path=run", "--output_dir=merged")
    assert str(tmp_path) not in (tmp_path / "merged/run.json").read_text()
    printed = rainbow("eval-tasks", "--model_path=merged", "--data_dir=data", "--output_dir=out")
    assert ("not in the run's data" in printed) != had_test_set
    saved = json.loads((tmp_path / "out/sudoku_merged_6_2_3_0_generations.json").read_text())
    assert saved["settings"]["alg"] == "margin" and "Sudoku" not in saved["generations"][0]["prompt_input"]


def test_an_export_names_its_own_task_without_the_folder(rainbow, tmp_path):
    adapter_trained_with(tmp_path / "run", task=str(tmp_path / "mine.py"))
    rainbow("export", f"--model_path={LLADA}", "--lora_path=run", "--output_dir=merged")
    assert "Add --task mine.py." in rainbow("eval-tasks", "--model_path=merged", status=2)
