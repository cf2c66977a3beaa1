"""`study`: its grids, its resume, its sharing of work, and its intervals."""

import json
import shlex
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from trials.forks import on_two_ranks
from trials.published import describe

import rainbow_padding
from helpers import LLADA, ROOT, load, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.errors import UserError
from rainbow_padding.eval.commands.study import command
from rainbow_padding.eval.commands.study.grid import SHIPPED, read_grid
from rainbow_padding.eval.commands.study.plan import StudyPlan
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.core.intervals import crossed_mean, crossed_share, crossed_share_change
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import overlap
from rainbow_padding.files import locked
from rainbow_padding.flags import flatten, from_values, parse
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.metrics import read_metrics
from rainbow_padding.models.record import read_run

GRID = """
title = "Two schemes"
seeds = [1, 2]

[sft]
max_steps = 1
learning_rate = 0.02
eval_steps = 0

[arms]
plain = { scheme = "eos" }
"<b>void</b>" = { scheme = "void", start = "plain" }

[decodings]
whole = { ban_pads = false }
halves = { blocks = 2, temperature = 1 }
"""
CHATS = [{"prompt": f"say {i}", "response": "a b " * i} for i in range(1, 5)]
TEST_CHATS = [{"prompt": f"tell {i}", "response": "a b " * i} for i in range(1, 5)]
FLAGS = ("--model_path", LLADA, "--data=chats.jsonl", "--input=test.jsonl", "--gen_lengths", 8)
STUDY = ("study", "--grid=mine.toml", "--output_dir=out", *FLAGS)
ONE_CELL = ("--seeds=1", "--arms=plain", "--decodings=whole", "--limit=1")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "mine.toml").write_text(GRID)
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    write_jsonl(tmp_path / "test.jsonl", TEST_CHATS)


def result(folder):
    return json.loads((folder / "mine" / "study.json").read_text())


@pytest.mark.slow
def test_a_study_reports_what_its_runs_answer_and_resumes(rainbow, tmp_path, monkeypatch):
    rainbow(*STUDY, "--seeds", 1, "--arms", "plain", "--train_only")
    assert not (tmp_path / "out" / "cells").exists()
    assert rainbow(*STUDY).count("has finished") == 1
    report = result(tmp_path / "out")
    rows = {(row["arm"], row["decoding"]): row for row in report["tables"][0]["rows"]}
    folders = {(run["arm"], run["seed"]): run["folder"] for run in report["runs"]}
    assert len(rows) == len(set(folders.values())) == 4

    def lengths(arm):
        flags = {"gen_length": 8, "block_length": 4, "temperature": 1}
        prompts = [chat["prompt"] for chat in TEST_CHATS]
        answers = [
            rainbow_padding.generate(load(LLADA, folders[arm, s]), prompts, seed=s, **flags) for s in (1, 2)
        ]
        files = rows[arm, "halves"]["items_files"]
        stored = [json.loads((tmp_path / "out" / name).read_text())["items"] for name in files]
        assert [[item["text"] for item in group] for group in stored] == [
            [a.text for a in group] for group in answers
        ]
        return np.array([[answer.length for answer in group] for group in answers])

    plain = lengths("plain")
    void = lengths("<b>void</b>")
    row = rows["<b>void</b>", "halves"]
    assert row["length"]["by_seed"] == void.mean(axis=1).tolist()
    assert row["length"]["change"]["mean"] == pytest.approx((void - plain).mean())
    assert row["settings"]["ban_pads"] and row["accuracy"] is None and row["overlap"]
    assert rows["plain", "halves"]["length"]["change"] is None
    assert "&lt;b&gt;void" in (tmp_path / "out" / "mine" / "report.html").read_text()

    rainbow(*shlex.split(report["runs"][-1]["command"])[1:-1], "--output_dir=alone")
    weights = "adapter_model.safetensors"
    assert (tmp_path / "alone" / weights).read_bytes() == (
        tmp_path / folders["<b>void</b>", 2] / weights
    ).read_bytes()

    (tmp_path / "out").rename(tmp_path / "moved")
    monkeypatch.setattr(Model, "load", None)
    assert rainbow(*STUDY, "--output_dir=moved").count("has finished") == 4
    assert result(tmp_path / "moved")["tables"] == report["tables"]
    write_jsonl(tmp_path / "chats.jsonl", CHATS[1:])
    assert "other contents of --data" in rainbow(*STUDY, "--output_dir=moved", status=2)


def test_an_edited_loss_trains_its_arm_again_with_the_arms_on_top_and_no_other(rainbow, tmp_path):
    loss = tmp_path / "loss.py"
    loss.write_text(
        "def weights(masked, p, answer, group):\n    return 1 * masked / masked.sum().clamp(min=1)\n"
    )
    arms = 'custom = { loss_weights = "loss.py:weights" }\non_top = { start = "custom" }\nplain = {}\n'
    (tmp_path / "mine.toml").write_text(f"{GRID.partition('[arms]')[0]}[arms]\n{arms}")

    def study():
        rainbow(*STUDY, "--seeds=1", "--limit=1", "--allow_code=loss.py")
        folders = {run["arm"]: tmp_path / run["folder"] for run in result(tmp_path / "out")["runs"]}
        return {
            arm: (read_run(folder)["id"], read_metrics(folder)[0]["loss"]) for arm, folder in folders.items()
        }

    before = study()
    assert study() == before and before["custom"][1] > 0
    loss.write_text(loss.read_text().replace("1 * masked", "0 * masked"))
    after = study()
    assert after["custom"][1] == 0
    assert [arm for arm in before if before[arm][0] != after[arm][0]] == ["custom", "on_top"]


def answers_trained_on(plan):
    corpus = Corpus(Path(plan.runs[0].settings.corpus.data[0]))
    encoder = ChatEncoder(plan.base.spec)
    return [
        encoder.decode(row["input_ids"][row["prompt_length"] :]) for row in corpus.rows(range(len(corpus)))
    ]


@pytest.mark.parametrize("tokenized", [False, True])
def test_test_prompts_are_left_out_of_training_and_counted(rainbow, tmp_path, tokenized):
    system = {"role": "system", "content": "Be brief."}
    tests = [
        {"prompt": "Say  1"},
        {"messages": [system, {"role": "user", "content": "say 3"}]},
        {"prompt": "say"},
    ]
    write_jsonl(tmp_path / "test.jsonl", tests)
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"say {i}", "response": f"r{i}"} for i in range(1, 5)])
    line = (*STUDY, *ONE_CELL[:-1])
    if tokenized:
        rainbow("prepare", "--model_path", LLADA, "--data=chats.jsonl", "--output_dir=rows")
        line = (*line, "--data=rows")
    assert "Left out of training: 2 rows" in rainbow(*line)
    (run,) = result(tmp_path / "out")["runs"]
    plan = StudyPlan(parse(StudySettings, list(map(str, line[1:])), "rainbow"))
    assert run["test_rows_left_out"] == 2 and answers_trained_on(plan) == ["r2", "r4"]
    assert read_run(Path(run["folder"]))["settings"]["data"] == list(plan.runs[0].settings.corpus.data)


def test_the_embedded_data_keeps_its_recipe_when_a_test_prompt_is_left_out(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"messages": next(running_sum.training_chats(1, seed=0))}])
    flags = {"grid": tmp_path / "mine.toml", "input": tmp_path / "test.jsonl", "seeds": 1, "arms": "plain"}
    (run,) = StudyPlan(from_values(StudySettings, flags)).runs
    assert run.test_rows and "--canvas=random" in run.command_line
    assert [flatten(run.settings)[name] for name in ("canvas", "fully_masked", "max_length")] == [
        "random",
        0.2,
        160,
    ]


@pytest.mark.parametrize("grid", ["mine.toml", "rl"], ids=["lm-eval", "d2"])
def test_a_benchmarks_question_is_left_out_of_training(tmp_path, monkeypatch, grid):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(30)]
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k/train.jsonl", rows[2:])
    write_jsonl(tmp_path / "gsm8k/test.jsonl", rows[:2])
    write_jsonl(tmp_path / "chats.jsonl", rows[1:3])
    model = describe("llada", tmp_path / "8b")
    flags = {"grid": grid, "model_path": model, "data": "chats.jsonl", "task": "gsm8k", "data_dir": tmp_path}
    plan = StudyPlan(from_values(StudySettings, flags | {"seeds": 1, "dry_run": True}))
    assert answers_trained_on(plan) == ["#### 3"]


def test_a_report_has_possible_intervals_partial_credit_and_no_local_path(rainbow, tmp_path):
    (tmp_path / "task.py").write_text(
        "from rainbow_padding.data.tasks.task import Item, Task\n"
        "class Quarter(Task):\n"
        "    def read(self, split): return [Item(f'{split} {n}', 1) for n in range(3)]\n"
        "    def grade(self, item, text): return {'correct': 0.25}\n"
    )
    flags = f"--task={tmp_path}/task.py", "--data", tmp_path / "chats.jsonl", "--output_dir", tmp_path / "out"
    rainbow(
        "study", "--grid=mine.toml", "--model_path", LLADA, "--gen_lengths=8", "--decodings=halves", *flags
    )
    for row in result(tmp_path / "out")["tables"][0]["rows"]:
        assert row["accuracy"]["mean"] == 0.25
        assert 0 <= row["length"]["low"] <= row["length"]["mean"] <= row["length"]["high"] <= 8
    for suffix in ("html", "tex", "csv"):
        for path in (tmp_path / "out/mine").glob(f"*.{suffix}"):
            text = path.read_text().replace("\\", "")
            assert str(tmp_path) not in text and str(LLADA) not in text


def test_copies_write_the_report_in_turn(rainbow, tmp_path, monkeypatch):
    def publish(folder, *_):
        with pytest.raises(UserError, match="Another job"), locked(folder):
            pass
        published.append(folder)

    published = []
    monkeypatch.setattr(command, "publish", publish)
    rainbow(*STUDY, *ONE_CELL)
    assert published


def test_rl_starts_from_its_own_seeds_arm_and_is_graded_by_its_task(rainbow, tmp_path):
    (tmp_path / "mine.toml").write_text(
        '[arms]\nsft = { max_steps = 1, data = ["chats.jsonl"] }\n'
        'rl = { command = "rl", start = "sft", blocks = 2, gen_length = 8, max_steps = 1, rows_per_step = 8 }'
    )
    quick = ("--sft_flags", "eval_steps=0", "--rl_flags", "eval_steps=0", "--limit=2", "--gen_lengths", 8)
    rainbow("study", "--grid=mine.toml", "--output_dir=out", "--seeds", 5, "--split=validation", *quick)
    report = result(tmp_path / "out")
    start, tuned = (tmp_path / run["folder"] for run in report["runs"])
    flags = json.loads((tuned / "run.json").read_text())["settings"]
    assert (flags["lora_path"], flags["seed"], flags["block_length"]) == (str(start), 5, 4)
    assert (report["task"], report["n"]) == ("running_sum", 2) and report["tables"][0]["rows"][1]["accuracy"][
        "change"
    ]


def test_the_starts_of_rl_are_asked_the_same_alone_as_in_their_grid():
    whole, part = (StudyPlan(StudySettings(grid="rl", seeds=(1,), arms=arms)) for arms in ((), ("<eos>",)))
    assert [run.arm for run in part.runs] == ["<eos>"]
    assert (part.canvases, part.questions.prompts) == (whole.canvases, whole.questions.prompts)


def test_arms_of_rl_that_read_other_prompts_are_refused(rainbow, tmp_path):
    (tmp_path / "mine.toml").write_text(
        '[arms]\nfull = { command = "rl" }\nbare = { command = "rl", bare_prompt = true }'
    )
    assert "differ in bare_prompt" in rainbow("study", "--grid=mine.toml", "--dry_run", status=2)


def test_an_arm_is_scored_in_the_precision_that_it_was_trained_in(rainbow, tmp_path):
    (tmp_path / "mine.toml").write_text(GRID.replace('"eos"', '"eos", dtype = "bfloat16"'))
    rainbow(*STUDY, *ONE_CELL)
    (cell,) = (tmp_path / "out" / "cells").iterdir()
    assert json.loads(cell.read_text())["dtype"] == "bfloat16"


def test_a_run_that_is_no_longer_the_arm_is_refused(rainbow, tmp_path):
    rainbow(*STUDY, *ONE_CELL, "--train_only")
    (run,) = (tmp_path / "out" / "runs").glob("sft_*")
    on_top = (*STUDY, *ONE_CELL, "--train_only", "--lora_path", run, "--output_dir=top")
    rainbow(*on_top)
    assert "1 run and" in rainbow(*on_top, "--dry_run")
    rainbow("sft", "--resume_dir", run, "--max_steps=2")
    assert "trained with --max_steps 2" in rainbow(*STUDY, *ONE_CELL, status=2)
    assert "other contents of --lora_path" in rainbow(*on_top, status=2)


@pytest.mark.slow
def test_two_processes_give_the_tables_of_one(rainbow, tmp_path):
    part = ("--seeds", 1, "--decodings", "whole", "--sft_flags", "lora_dropout=0")
    with on_two_ranks(tmp_path, *STUDY, *part, "--output_dir=two", "--device=cpu"):
        rainbow(*STUDY, *part)
    alone, two = (
        [row["length"] for row in result(tmp_path / name)["tables"][0]["rows"]] for name in ("out", "two")
    )
    assert alone == two
    run = tmp_path / result(tmp_path / "two")["runs"][0]["folder"]
    assert json.loads((run / "run.json").read_text())["hardware"]["processes"] == 2


def test_a_run_that_another_copy_holds_is_put_off_with_its_children(tmp_path):
    held, child, free = (
        SimpleNamespace(label=name, folder=tmp_path / name, parent=parent)
        for name, parent in (("held", None), ("child", tmp_path / "held"), ("free", None))
    )
    other = FileLock(tmp_path / ".held.lock", thread_local=False)
    holder = threading.Thread(target=other.acquire)
    holder.start()
    holder.join()
    turns = command.lock_in_turn([held, child, free], Processes("cpu"))
    assert next(turns) is free
    threading.Timer(0.2, other.release).start()
    assert next(turns) is held and not other.is_locked
    assert list(turns) == [child]


@pytest.mark.parametrize("grid", [path.stem for path in sorted(SHIPPED.glob("*.toml"))])
def test_every_shipped_grid_plans(rainbow, tmp_path, grid):
    printed = rainbow("study", "--grid", grid, "--dry_run", "--seeds", 7)
    assert printed.count("--seed=7") == len(read_grid(grid, "tiny_base").arms) > 0
    assert not (tmp_path / "results").exists()


def test_the_padding_grid_answers_to_the_names_of_its_parts():
    assert read_grid("schemes", None) == read_grid("ideas", None) == read_grid("padding", None)


def test_flags_under_a_model_type_are_for_that_model_alone():
    tiny, large = (
        read_grid("ablations", model).arms["Repaired"].flags for model in ("tiny_base", "llada_base")
    )
    assert large == {"pad_num": 7, "epochs": 1} and tiny == large | {"max_steps": 200}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_grid_may_be_saved_as_windows_saves_it(tmp_path, encoding):
    text = GRID.replace("Two", "Café")
    (tmp_path / "mine.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    grid = read_grid(str(tmp_path / "mine.toml"), None)
    assert (grid.title, list(grid.arms)) == ("Café schemes", ["plain", "<b>void</b>"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[arms]", "[arms", "not valid TOML"),
        ("[arms]", "[arm]", "arm is not one of"),
        ("seeds = [1, 2]", "seeds = 3", "seeds cannot be 3: Input should be a valid list"),
        ("seeds = [1, 2]", "format_version = 2", "Upgrade"),
        ('scheme = "eos"', "pad_nums = 3", "arm 'plain': Unknown setting pad_nums. Did you mean pad_num?"),
        ('scheme = "eos"', 'pad_num = "many"', "arm 'plain': pad_num cannot be 'many'"),
        ('scheme = "eos"', "pad_num = 99", "needs more pad ids"),
        ('scheme = "void"', 'lora_targets = ["q_prj"]', "has no linear module q_prj"),
        ("eval_steps = 0", "llada = { epochs = 1 }", "[sft]: llada holds a table"),
        ("plain = {", '"" = {', "arm '': it needs a name"),
        ('scheme = "eos"', "seed = 4", "Use --seeds"),
        ('scheme = "eos"', 'command = "rl"', "needs a reward"),
        ('start = "plain"', 'start = "later"', "not an arm listed before it"),
        ("blocks = 2", "blocks = 0", "decoding 'halves': blocks must be 1 or more"),
        ("blocks = 2", "steps = 2", "Use tokens_per_step"),
        ('scheme = "eos"', 'command = "dpo"', "arm 'plain': command cannot be 'dpo'"),
        ('{ scheme = "eos" }', "7", "arm 'plain': expected flags"),
        (
            'scheme = "eos"',
            "train = false, epochs = 2",
            "arm 'plain': it is not trained, so it takes no epochs",
        ),
        ('scheme = "void"', "train = false", "it takes no start"),
        ('scheme = "eos"', 'lora_path = "x", train = true', "Use start"),
        ("[decodings]", '[[tables]]\nmetrics = ["accuracy"]\n[decodings]', "metrics has 'accuracy'"),
        ("[decodings]", "[[tables]]\narm = []\n[decodings]", "table 1: arm is not one of title, arms"),
        ("[decodings]", '[[tables]]\narms = ["plane"]\n[decodings]', "table 1: arms has 'plane'"),
    ],
)
def test_a_mistake_in_a_grid_is_named_before_any_training(rainbow, tmp_path, old, new, cause):
    (tmp_path / "mine.toml").write_text(GRID.replace(old, new))
    assert cause in rainbow(*STUDY, status=2)
    assert not (tmp_path / "out").exists()


def test_the_crossed_interval_is_students_where_only_seeds_or_only_items_differ():
    values = np.array([1.0, 4.0, 2.0, 7.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    for table in (values[None], np.tile(values, (3, 1)), np.tile(values, (9, 1)).T):
        report = crossed_mean(table)
        assert (report["low"], report["high"]) == pytest.approx(expected)
    assert crossed_mean([[3]]) == {"mean": 3, "low": None, "high": None}


@pytest.mark.parametrize("spreads", [(1, 0.1, 1), (0.1, 1, 1), (0, 0, 1), (1, 3, 1)])
def test_the_crossed_interval_covers_the_truth(spreads):
    rng = np.random.default_rng(0)
    shapes = ((3, 1), (1, 50), (3, 50))
    report = [
        crossed_mean(sum(rng.normal(0, spread, shape) for spread, shape in zip(spreads, shapes, strict=True)))
        for _ in range(1000)
    ]
    assert np.mean([estimate["low"] <= 0 <= estimate["high"] for estimate in report]) > 0.91


def test_perfect_scores_keep_an_interval():
    perfect = np.ones((3, 100))
    wilson = stats.binomtest(100, 100).proportion_ci(method="wilson")
    assert crossed_share(perfect) == pytest.approx({"mean": 1, "low": wilson.low, "high": 1})
    change = crossed_share_change(perfect, perfect)
    assert change["low"] < change["mean"] == 0 < change["high"]


def test_overlap_is_rouge_1():
    text = "The cat, the cat sat down."
    reference = "A cat sat on the mat"
    assert overlap(text, reference) == pytest.approx(
        RougeScorer(["rouge1"]).score(reference, text)["rouge1"].fmeasure
    )
    assert (overlap("", ""), overlap("", reference), overlap("Привет", "привет")) == (0, 0, 1)


@pytest.mark.parametrize(
    ("kind", "values", "line"),
    [
        (
            SFTSettings,
            {"lora_alpha": 16, "epochs": 2, "learning_rate": "1e-4"},
            "--lora_alpha=16 --epochs=2 --learning_rate=1e-4",
        ),
        (
            SFTSettings,
            {"pad_ids": [1, 2], "lora_targets": "q_proj,k_proj"},
            "--pad_ids 1 2 --lora_targets q_proj k_proj",
        ),
        (
            RLSettings,
            {"task": "gsm8k", "kl_weight": 0, "bare_prompt": "yes"},
            "--task=gsm8k --kl_weight=0 --bare_prompt",
        ),
    ],
)
def test_a_grids_values_mean_what_the_same_flags_do(kind, values, line):
    """Down to 16 against 16.0, since a run's folder is a digest of them."""
    assert repr(from_values(kind, values)) == repr(parse(kind, line.split(), "rainbow"))


@pytest.mark.parametrize("model", ["llada_base", "dream_instruct"])
def test_the_padding_grid_takes_a_large_model_unchanged(model):
    grid = read_grid("padding", model)
    assert not grid.sft and not any("max_steps" in arm.flags for arm in grid.arms.values())
    assert ("pad_ids" in grid.arms["Void"].flags) == model.startswith("dream")


@pytest.mark.parametrize(
    "grid",
    ["rl", "objectives", *(pytest.param(name, marks=pytest.mark.slow) for name in ("padding", "noise"))],
)
def test_the_grids_of_the_findings_plan_gsm8k_on_an_8b_model(rainbow, tmp_path, monkeypatch, grid):
    (tmp_path / "gsm8k").mkdir()
    for split in ("train", "test"):
        rows = [{"question": f"{split} {n} + 1?", "answer": f"So\n#### {n + 1}"} for n in range(20)]
        write_jsonl(tmp_path / f"gsm8k/{split}.jsonl", rows)
    monkeypatch.chdir(ROOT)
    source = (
        ("docs/examples/noise.toml", "--allow_code=docs/examples/noise.py") if grid == "noise" else (grid,)
    )
    model = f"--model_path={describe('llada', tmp_path / '8b')}"
    data = f"--data={tmp_path}/gsm8k/train.jsonl", "--task=gsm8k", f"--data_dir={tmp_path}"
    printed = rainbow("study", "--grid", *source, model, *data, "--seeds=7", "--dry_run")
    assert printed.count("--seed=7") == len(read_grid(source[0], None).arms)
    assert "--max_steps" not in printed


def test_an_arm_that_overrules_a_typed_flag_is_named(rainbow):
    line = "study --grid=padding --model_type=tiny_maze --seeds=1 --limit=2 --dry_run --sft_flags max_steps=2"
    printed = rainbow(*line.split(), "--arms", "<eos>", "Rainbow")
    assert printed.count("keeps its own") == 1 and "'Rainbow' keeps its own max_steps = 1266" in printed
