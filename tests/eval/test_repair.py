"""`repair`, on the embedded model with the adapter of the demo's <eos> run, which overflows."""

import json
import random
import re
import shutil
import signal
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook
from trials.forks import on_two_ranks
from trials.published import describe

import rainbow_padding
from helpers import FIXTURES, read_jsonl, write_jsonl
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.eval.commands.repair import command, recipe, verdict
from rainbow_padding.eval.commands.repair.command import Repair
from rainbow_padding.eval.commands.repair.settings import RepairSettings
from rainbow_padding.flags import from_values
from rainbow_padding.models import loading
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

QUESTIONS = list(islice(running_sum.questions("train", random.Random(0)), 120))
OVERFLOWING = f"--lora_path={FIXTURES / 'eos-tuned'}"
SMALL = "--limit=12", "--gen_lengths=20,48", "--split=validation"
TASKS = pytest.mark.parametrize("task", [[], ["--task=running_sum"]], ids=["agreement", "accuracy"])


@pytest.fixture
def repair(rainbow, tmp_path):
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])

    def run(*flags, folder="out"):
        printed = rainbow("repair", *SMALL, *flags, f"--output_dir={folder}")
        return json.loads(Path(folder, "repair.json").read_text()), printed

    return run


@pytest.mark.slow
def test_prompts_alone_repair_a_model_through_a_stop_and_then_none_is_needed(repair, rainbow, request):
    flags = (OVERFLOWING, "--input=prompts.jsonl", "--sft_flags", "max_steps=70", "rows_per_step=12")
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGTERM)

    request.addfinalizer(register_optimizer_step_post_hook(count).remove)
    rainbow("repair", *SMALL, *flags, "--output_dir=out", status=128 + signal.SIGTERM)
    result, printed = repair(*flags)
    assert (result["verdict"], result["judged_by"], len(steps)) == ("REPAIRED", "agreement", 70)
    assert "Reusing 12 of 12 answers" in printed
    assert "cannot show whether an answer is right" in Path("out/report.html").read_text()
    (rows,) = Path("out/rows").iterdir()
    assert len(read_jsonl(rows)) == result["training_rows"] == len(set(QUESTIONS)) - 12

    result, _ = repair("--lora_path=out/run", "--input=prompts.jsonl", "--task=running_sum", folder="again")
    assert result["verdict"] == "NOT NEEDED" and not Path("again/run").exists()
    assert min(cell["accuracy"] for cell in result["cells"]) > 0.7


@pytest.mark.slow
def test_prompts_off_the_training_set_do_no_harm_unseen(repair, rainbow):
    """Zeros and repeats are new to the model. Some answers loop, and on a canvas of 256 all overflow."""
    rng = random.Random(0)
    terms = [rng.choices(range(10), k=rng.randint(4, 6)) for _ in range(150)]
    write_jsonl(
        Path("new.jsonl"), [{"prompt": "Sum mod 5:" + "".join(f" +{n}" for n in row)} for row in terms]
    )
    result, _ = repair(OVERFLOWING, "--input=new.jsonl", "--limit=30")
    (rows,) = Path("out/rows").iterdir()
    assert fmean(len(row["input_ids"]) - row["prompt_length"] for row in read_jsonl(rows)) > 9
    results = rainbow_padding.evaluate(
        runs=[str(FIXTURES / "eos-tuned"), "out/run"], gen_lengths=[24], limit=40
    )
    before, after = results.summary()["accuracy"]
    assert result["verdict"] == "REGRESSED" or after >= before - 0.05


@pytest.mark.parametrize(
    ("lengths", "canvas", "growth"),
    [
        ({32: [32, 32, 32], 64: [50, 60, 64], 128: [50, 60, 70], 256: [3, 3, 3]}, 128, 180 / 174),
        ({32: [12, 12, 12], 64: [3, 3, 3]}, 32, 1 / 4),
        (
            {32: [12, 12, 32], 64: [3, 3, 64], 128: [3, 3, 100]},
            32,
            70 / 56,
        ),  # a loop hides the fall in the mean
        ({32: [12, 12, 32], 64: [12, 12, 64], 128: [12, 12, 3]}, 64, 27 / 88),
    ],
)
def test_the_canvas_stops_doubling_before_length_falls(lengths, canvas, growth):
    def evaluate(_, __, decodings):
        length = decodings[0].sampler.gen_length
        return [SimpleNamespace(description={"gen_length": length}, column=lambda _: lengths[length])]

    cell, factor = Repair.in_small_blocks(SimpleNamespace(evaluate=evaluate, model=None), None, 1024)
    assert (cell.description["gen_length"], factor) == (canvas, growth)


def answering(text, gen_length):
    """Return a cell in which each of 20 prompts gets this answer, a word a token."""
    row = {"text": text, "length": len(text.split()), "pad_count": 0, "ended": True}
    return SimpleNamespace(
        rows=[row] * 20,
        column=lambda name: [row[name]] * 20,
        mean=row.get,
        description={"gen_length": gen_length},
        questions=SimpleNamespace(has_accuracy=False),
    )


@pytest.mark.parametrize(
    ("best", "after", "growth", "expected"),
    [
        ("Paris", "It is Paris", 1, "REPAIRED"),  # even the best canvas overflows
        ("Paris", "No one knows at all", 1, "REGRESSED"),
        ("The capital would be Paris", "Paris is the one", 1, "REPAIRED"),  # the wording is free
        ("It is Paris in Europe", "It is Paris in Asia", 1, "REGRESSED"),  # the wording is fixed
        ("Paris", "It is Paris", 2, "REGRESSED"),  # small blocks ramble
    ],
)
def test_the_best_canvas_is_a_standard_only_where_tuning_should_keep_its_words(
    monkeypatch, best, after, growth, expected
):
    monkeypatch.setattr(verdict.overflow, "judge", lambda *_: ("no overflow", ""))
    small = answering("It is Paris in France", 32)
    result = verdict.judge(small, [answering(best, 16)], [answering(after, 16)], None, growth)
    assert result["verdict"] == expected


def test_canvases_that_all_overflow_are_joined_by_the_models_best(repair):
    flags = "--input=prompts.jsonl", "--gen_lengths=80,96", "--limit=4", "--sft_flags", "max_steps=1"
    result, _ = repair(OVERFLOWING, *flags)
    assert [cell["gen_length"] for cell in result["cells"] if cell["run"] == "Before"] == [20, 40, 80, 96]
    assert result["run"] and str(Path.cwd()) not in Path("out/report.html").read_text()


@TASKS
@pytest.mark.slow
def test_a_repair_on_the_wrong_data_has_regressed(repair, task):
    wrong = "Hmm well let me see now okay so right then hmm well"
    write_jsonl(Path("chats.jsonl"), [{"prompt": question, "response": wrong} for question in QUESTIONS])
    result, _ = repair(
        OVERFLOWING, "--data=chats.jsonl", *task, "--sft_flags", "max_steps=20", "rows_per_step=6"
    )
    assert (result["verdict"], result["judged_by"]) == ("REGRESSED", "accuracy" if task else "agreement")


@pytest.mark.slow
def test_too_little_training_has_not_repaired(repair):
    flags = "--input=prompts.jsonl", "--task=running_sum", "--sft_flags", "max_steps=1", "learning_rate=1e-9"
    assert repair(OVERFLOWING, *flags)[0]["verdict"] == "NOT REPAIRED"


@pytest.mark.parametrize("model", [[OVERFLOWING], []], ids=["overflowing", "untuned"])
def test_repair_and_diagnose_agree(repair, rainbow, model):
    flags = "--input=prompts.jsonl", "--task=running_sum", "--split=test", "--sft_flags", "max_steps=1"
    result, printed = repair(*model, *flags)
    rainbow("diagnose", *model, *SMALL[:2])
    (diagnosis,) = json.loads(Path("results/diagnose/diagnose.json").read_text())["runs"]
    assert (diagnosis["verdict"] == "overflow") == (result["run"] is not None) == bool(model)
    assert [canvas["mean_length"] for canvas in diagnosis["canvases"]] == [
        cell["mean_length"] for cell in result["cells"][:2]
    ]
    assert diagnosis["reason"].partition(", and <eos>")[0] in printed


@pytest.mark.slow
def test_two_processes_share_the_prompts_of_a_task(repair, tmp_path):
    flags = OVERFLOWING, "--input=prompts.jsonl", "--task=running_sum", "--sft_flags", "max_steps=1"
    with on_two_ranks(tmp_path, "repair", *SMALL, *flags, "--output_dir=two", "--device=cpu"):
        alone, _ = repair(*flags)
    two = json.loads(Path("two/repair.json").read_text())
    assert [cell["accuracy"] for cell in two["cells"][:2]] == [
        cell["accuracy"] for cell in alone["cells"][:2]
    ]
    for folder in Path("two/answers").iterdir():
        first, second = ({row["name"] for row in read_jsonl(path)} for path in folder.iterdir())
        assert first and second and not first & second


def test_chats_are_read_as_the_flags_say_and_a_run_serves_one_model(repair, rainbow):
    chats = [{"asked": question, "said": "Hmm"} for question in QUESTIONS]
    write_jsonl(Path("chats.jsonl"), chats)
    reading = "prompt_column=asked", "response_column=said"
    flags = "--data=chats.jsonl", "--sft_flags", *reading, "max_steps=1", "scheme=void"
    result, _ = repair(OVERFLOWING, *flags)
    assert result["training_rows"] > 100 and result["good"]["alg"] == "entropy"
    assert "repair of another model" in rainbow("repair", *SMALL, *flags, "--output_dir=out", status=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "either --input"),
        ("--input=prompts.jsonl --sft_flags max_step=3", "Did you mean max_steps"),
        ("--input=prompts.jsonl --gen_lengths 8 9999", "over the context"),
        ("--input=prompts.jsonl --gen_lengths 48", "two or more"),
        ("--input=prompts.jsonl --sft_flags pad_num=99", "more pad ids"),
        ("--input=prompts.jsonl --sft_flags learning_rate=-1", "--learning_rate"),
        ("--input=prompts.jsonl --sft_flags seed=1", "cannot set seed"),
    ],
)
def test_a_mistake_shows_before_any_decoding(repair, rainbow, flags, cause):
    assert cause in rainbow("repair", *flags.split(), status=2)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("answer", "canvases"), [(14, [24, 48, 96]), (38, [48, 78, 128]), (90, [104, 147, 208])]
)
def test_a_small_models_longest_canvas_grows_more_slowly_than_its_answers(answer, canvases):
    assert recipe.choose_lengths(read_spec(ModelSettings()), [answer], room=1000) == canvases


def test_it_suggests_only_flags_that_it_has(repair, monkeypatch):
    monkeypatch.setattr("rainbow_padding.cost.QUIET_BELOW_TOKENS", 0)
    _, printed = repair(OVERFLOWING, "--input=prompts.jsonl", "--limit=2", "--sft_flags", "max_steps=1")
    advice = re.findall(r"Sooner.*", printed.partition("[2/3]")[0])
    assert set(re.findall(r"--\w+", "".join(advice))) == {"--gen_lengths"}


def test_on_an_8b_model_the_recipe_is_about_the_papers(tmp_path):
    describe("llada", tmp_path / "llada")
    spec = replace(read_spec(ModelSettings(model_path=str(tmp_path / "llada"))), model_type=None)
    assert recipe.choose_lengths(spec, [60, 240, 248], room=3000) == [256, 512, 1024]
    flags = recipe.choose_recipe(spec, [100] * 480_000, 1024, {})
    assert [flags[name] for name in ("learning_rate", "rows_per_step", "max_steps", "pad_num")] == [
        5e-5,
        48,
        10_000,
        7,
    ]
    for overrides, steps in (({"max_steps": 100}, 100), ({"epochs": 2, "rows_per_step": 24}, 40_000)):
        flags = recipe.choose_recipe(spec, [100] * 480_000, 1024, overrides)
        assert (flags["max_steps"], flags["warmup_steps"]) == (steps, steps / 20)
    for rows, epochs, steps in ((20, 4, 80), (300, 4, 150), (900, 4, 150), (3600, 2, 150), (9600, 1, 200)):
        flags = recipe.choose_recipe(spec, [100] * rows, 1024, {})
        assert (flags["max_steps"], steps * flags["rows_per_step"]) == (steps, rows * epochs)
    flags = recipe.choose_recipe(spec, [100] * 20, 1024, {"learning_rate": 1e-3})
    assert (flags["learning_rate"], flags["rows_per_step"]) == (1e-3, 10)


def test_at_the_miniatures_high_rate_a_small_file_keeps_whole_steps():
    flags = recipe.choose_recipe(read_spec(ModelSettings(model_type="tiny_base")), [12] * 150, 96, {})
    assert (flags["rows_per_step"], flags["max_steps"]) == (24, 25)


def test_a_judged_question_is_not_trained_on_in_another_wording(tmp_path):
    question = "Ann buys {} red apples at the market and eats two of them. How many are left?"
    rows = [{"question": question.format(count), "answer": f"#### {count - 2}"} for count in range(10, 30)]
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k/test.jsonl", rows[:8])
    write_jsonl(
        tmp_path / "gsm8k/train.jsonl", [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(6)]
    )
    chats = [row | {"question": f"Solve this. {row['question']} Be brief."} for row in rows]
    write_jsonl(tmp_path / "chats.jsonl", chats)
    flags = {"task": "gsm8k", "data_dir": tmp_path, "data": [str(tmp_path / "chats.jsonl")], "split": "test"}
    repair = Repair(from_values(RepairSettings, flags | {"model_path": str(FIXTURES / "llada-tiny")}))
    texts = [repair.model.spec.tokenizer.decode(row["input_ids"]) for row in repair.rows()]
    assert sorted(int(text.split("buys ")[1][:2]) for text in texts) == list(range(18, 30))


@pytest.mark.slow
@pytest.mark.parametrize("training", ["lora_rank=2", "train_pad_rows=on", "full_finetune=true"])
def test_the_weights_are_read_twice_and_the_saved_run_is_what_is_judged(repair, monkeypatch, training):
    reads = []
    read_shards = loading.read_shards
    monkeypatch.setattr(loading, "read_shards", lambda *given: reads.append(1) or read_shards(*given))
    monkeypatch.setattr(command, "ROWS_AT_ONCE", 50)
    flags = OVERFLOWING, "--input=prompts.jsonl", "--sft_flags", "max_steps=2", training
    result, _ = repair(*flags)
    assert len(reads) == 2
    assert sorted(len(read_jsonl(path)) for path in Path("out/rows").iterdir()) == [
        result["training_rows"] - 100, 50, 50
    ]  # fmt: skip

    def stored_answers():
        return sorted(
            line for path in Path("out/answers").glob("*/*") for line in path.read_text().splitlines()
        )

    from_memory = stored_answers()
    shutil.rmtree("out/answers")
    repair(*flags)  # the run has finished, so it is read from disk
    assert len(reads) == 4 and stored_answers() == from_memory


@pytest.mark.slow
def test_after_is_judged_in_the_precision_of_before(repair):
    result, _ = repair(OVERFLOWING, "--input=prompts.jsonl", "--sft_flags", "max_steps=1", "dtype=bfloat16")
    assert result["run"] and {cell["dtype"] for cell in result["cells"]} == {"float32"}
