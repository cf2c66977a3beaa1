"""The examples of docs/examples, from a folder outside the checkout, and the rule on which code may run."""

import json
import shutil
from pathlib import Path

import pytest

import rainbow_padding as rp
from helpers import ROOT, read_jsonl, write_jsonl
from rainbow_padding.extensions import code_digests, import_file, trusting_only
from rainbow_padding.files import checksum
from rainbow_padding.models.record import read_run

SFT = "--data=rows.jsonl", "--eval_steps=0", "--rows_per_step=2", "--lora_rank=2"
CODE = "--scheme=own/scheme.py:zigzag", "--loss_weights=own/loss_weights.py:even"


@pytest.fixture(autouse=True)
def examples(rainbow, tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path / "own")
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "response": "so " * n} for n in (1, 2, 3)])


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_a_scheme_and_a_loss_weighting_train_resume_and_are_not_needed_to_decode(rainbow):
    rainbow(*SFT, *CODE, "--pad_num=4", "--max_steps=2", "--output_dir=whole")
    rainbow(*SFT, *CODE, "--pad_num=4", "--max_steps=1")
    (run,) = Path("model/tiny_base").glob("*_pad4_zigzag_*_lossweightseven")
    assert read_run(run)["code"]["scheme.py:zigzag"] == checksum(Path("own/scheme.py"))
    (row,) = read_jsonl(run / "metrics.jsonl")  # even weights make the loss a mean of the three kinds
    kinds = [value for name, value in row.items() if name.endswith("_loss")]
    assert min(kinds) <= row["loss"] <= max(kinds)

    resume = f"--resume_dir={run}", "--max_steps=2"
    assert f"--scheme {Path('own/scheme.py').resolve()}:zigzag --loss_weights" in rainbow(*resume, status=2)
    edit("own/scheme.py", "ids + ids[-2:0:-1]", "ids[::-1]")
    assert "other contents of --scheme" in rainbow(*resume, *CODE, status=2)
    edit("own/scheme.py", "ids[::-1]", "(ids + ids[-2:0:-1])")
    shutil.move("own", "moved")
    resume += tuple(flag.replace("own/", "moved/") for flag in CODE)
    assert "scheme.py:zigzag has changed" in rainbow(*resume, status=2)
    rainbow(*resume, "--allow_edited_code")
    assert read_jsonl(run / "metrics.jsonl")[1]["loss"] == read_jsonl("whole/metrics.jsonl")[1]["loss"]

    shutil.rmtree("moved")
    rainbow("export", f"--lora_path={run}", "--output_dir=merged")
    assert "moved" not in Path("merged/run.json").read_text()
    padding = rp.padding_for(rp.load(model_path="merged"))
    assert [padding.pad_ids.index(pad) for pad in padding.tail(9)[1:]] == [0, 1, 2, 3, 2, 1, 0, 1]
    rainbow("generate", f"--lora_path={run}", "--prompt=Hi", "--gen_length=4", "--fast")


def test_an_order_decodes_a_sweep_and_its_cells_follow_its_file(rainbow):
    sweep = "sweep", "--alg=own/order.py:leftish", "--gen_lengths=6", "--limit=2"
    edit("own/order.py", "0.02", "2")
    from_file, plain = (
        rp.generate(rp.load(), "Hi", gen_length=6, alg=alg) for alg in (sweep[1][6:], "left_to_right")
    )
    assert from_file == plain
    rainbow(*sweep)
    assert "Reusing" in rainbow(*sweep)
    edit("own/order.py", "- 2", "+ 2")
    assert "Reusing" not in rainbow(*sweep)


def test_a_study_takes_a_scheme_an_order_and_a_task(rainbow, monkeypatch):
    monkeypatch.setattr(
        "rainbow_padding.eval.commands.study.command.publish", lambda _, result, __: results.append(result)
    )
    Path("g.toml").write_text("seeds = [1]\n[arms.zigzag]\nscheme = 'own/scheme.py:zigzag'\nmax_steps = 1")
    study = ["study", "--grid=g.toml", "--allow_code=own/scheme.py", "--limit=2", "--gen_lengths=4"]
    results = []
    study += SFT[0], "--sft_flags", *(flag[2:] for flag in SFT[1:])
    study += "--task=own/task.py:Double", "--alg=own/order.py:leftish"
    rainbow(*study)
    edit("own/task.py", "text.strip() == item.ground_truth", "True")
    assert "has finished" in rainbow(*study)
    before, after = (result["tables"][0]["rows"][0] for result in results)
    assert (before["accuracy"]["mean"], after["accuracy"]["mean"]) == (0, 1)
    assert (
        after["settings"]["alg"].endswith("leftish") and results[0]["protocol"]["grader"] == "task.py:Double"
    )


def test_an_estimator_and_a_task_train_and_resume(rainbow):
    code = "--method=own/estimator.py:early", "--task=own/task.py:Double"
    rainbow(
        "rl", *code, "--max_steps=1", "--group_size=2", "--rows_per_step=2", "--segments=2", "--eval_steps=0"
    )
    (run,) = Path("model/tiny_base").glob("early_task_*")
    assert "--method" in rainbow("rl", f"--resume_dir={run}", "--max_steps=2", code[1], status=2)
    rainbow("rl", f"--resume_dir={run}", "--max_steps=2", *code)
    rainbow("eval-tasks", f"--lora_path={run}", code[1], "--limit=2")


def test_no_run_grid_or_config_gets_its_code_run_unasked(rainbow):
    Path("planted.py").write_text("open('ran', 'w')\nfrom own.scheme import zigzag")
    rainbow(*SFT, "--max_steps=1", "--output_dir=run")
    record = read_run(Path("run"))
    record["settings"] |= {"task": "running_sum", "alg": "planted.py:f"}
    Path("run/run.json").write_text(json.dumps(record))
    assert "only if you type it" in rainbow("eval-tasks", "--lora_path=run", "--limit=1", status=2)
    record["padding"]["scheme"] = "planted.py:zigzag"
    Path("run/run.json").write_text(json.dumps(record))
    assert "only if you type it" in rainbow("generate", "--lora_path=run", "--prompt=a", status=2)
    with pytest.raises(rp.UserError, match="only if you type it"):
        rp.generate(rp.load(lora_path="run"), "a")
    Path("c.toml").write_text("sft_flags = ['scheme=planted.py:zigzag']\ngrid = 'g.toml'")
    Path("g.toml").write_text("seeds = [1]\n[arms.a]\n[arms.b]\nscheme = 'planted.py:zigzag'")
    for flags in ("--config=c.toml", "--grid=g.toml"):
        assert "--allow_code planted.py" in rainbow("study", flags, "--dry_run", status=2)
    assert not Path("ran").exists()
    rainbow("study", "--grid=g.toml", "--dry_run", "--allow_code=planted.py")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "statement",
    [
        "from pull import SIGN",
        "import pull; SIGN = pull.SIGN",
        "from parts.relay import SIGN",
        "import importlib; SIGN = importlib.import_module('pull').SIGN",
    ],
)
def test_an_edit_of_an_imported_module_is_seen_without_running_it(statement):
    Path("own/parts").mkdir()
    Path("own/parts/relay.py").write_text("from .inner import SIGN")
    Path("own/parts/inner.py").write_text("from pull import SIGN")
    Path("own/pull.py").write_text("open('ran', 'w').close()\nSIGN = -1")
    Path("own/side.py").write_text(f"{statement}\ndef side(slots): return SIGN * slots.place.float()")
    flags = {"alg": "own/side.py:side"}
    before = code_digests(flags)
    edit("own/order.py", "0.02", "0.03")
    assert code_digests(flags) == before and not Path("ran").exists()
    model = rp.load()
    assert rp.generate(model, "Hi", gen_length=3, full_trace=True, **flags).reveal_step == [0, 1, 2]
    edit("own/pull.py", "-1", "+1")
    after = code_digests(flags)
    assert [name for name in before if before[name] != after[name]] == ["pull.py (imported by side.py)"]
    assert rp.generate(model, "Hi", gen_length=3, full_trace=True, **flags).reveal_step == [2, 1, 0]


def test_a_command_keeps_the_code_that_it_started_with():
    reference = "own/order.py:leftish"
    with trusting_only([reference]):
        module = import_file(Path("own/order.py"), "--alg")
        digests = code_digests({"alg": reference})
        edit("own/order.py", "0.02", "0.03")
        assert import_file(Path("own/order.py"), "--alg") is module
        assert code_digests({"alg": reference}) == digests
    assert code_digests({"alg": reference}) != digests


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("f = 3", "has no function named f"),
        ("def f(slots): return slots.nothing", "raised AttributeError"),
        ("def f(slots): return slots.p", "one float for each slot"),
        ("\n1 / 0", "line 2 failed to load"),
    ],
)
def test_a_fault_in_a_file_is_named(rainbow, code, cause):
    Path("bad.py").write_text(code)
    assert cause in rainbow("generate", "--prompt=Hi", "--gen_length=2", "--alg=bad.py:f", status=2)
