"""`sft` from the command line: what must not change a run, and what must never harm one."""

import errno
import json
import os
import re
import shutil
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from stock_models import write_causal
from torch.distributed.launcher import LaunchConfig
from trials.forks import command, on_two_ranks, two_ranks

from helpers import DREAM, LLADA, ROOT, read_jsonl, write_jsonl
from rainbow_padding import Padding
from rainbow_padding.cli import main
from rainbow_padding.flags import parse
from rainbow_padding.method import sft
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train import run_folder
from rainbow_padding.method.train.loop import Trainer
from rainbow_padding.method.train.optimizer import Optimizer
from rainbow_padding.method.train.tuning_run import train_or_resume


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Count to {n}."},
                {"role": "assistant", "content": "1 " * (1 + n % 7)},
            ]
        }
        for n in range(26)
    ]
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)


@pytest.fixture
def flags(chats):
    """25 training rows in steps of 12, so that each epoch ends on a step of a single row."""

    def make(output="run", folder=LLADA, **changes):
        values = {
            "model_path": folder,
            "data": chats,
            "output_dir": output,
            "device": "cpu",
            "rows_per_step": 12,
        }
        values |= {"lora_rank": 2, "learning_rate": 1e-3, "max_steps": 4, "eval_steps": 0, "sample_length": 4}
        return [f"--{name}={value}" for name, value in (values | changes).items() if value is not None]

    return make


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def column(folder, name="loss"):
    return [row[name] for row in read_jsonl(folder / "metrics.jsonl") if name in row]


def assert_same_run(run, other, tolerance=0.0):
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=0)
    assert column(run, "step") == column(other, "step")
    for name in ("loss", "grad_norm", "pad_loss", "val_loss"):
        assert column(run, name) == pytest.approx(column(other, name), rel=10 * tolerance)


def test_a_run_records_itself_and_generates_with_no_other_flags(rainbow, flags, tmp_path):
    rainbow(*flags(pad_num=3, eval_steps=2, learning_rate=1e-2, max_steps=6, wandb_project="p"))
    record = json.loads((tmp_path / "run/run.json").read_text())
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert (record["format_version"], record["padding"]["pad_ids"]) == (2, [452, 453, 454])
    assert {"content_loss", "eos_loss", "pad_loss", "val_loss", "sample_length"} <= rows[1].keys()
    assert rows[5]["val_loss"] < rows[1]["val_loss"]
    assert b"pad_loss" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert "with the adapter" in rainbow("generate", "--lora_path=run", "--prompt=Hi", "--gen_length=4")


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_accumulation_matches_one_large_batch(rainbow, flags, tmp_path, folder):
    for size, passes in ((12, 1), (1, 12), (4, 3)):
        rainbow(
            *flags(
                f"b{size}",
                folder,
                lora_dropout=0,
                batch_size=size,
                gradient_accumulation_steps=passes,
                rows_per_step=None,
            )
        )
        assert_same_run(tmp_path / "b12", tmp_path / f"b{size}", 1e-4)


@pytest.mark.slow
def test_two_processes_match_one_and_resume_on_one(rainbow, flags, tmp_path):
    options = {"folder": DREAM, "lora_dropout": 0, "eval_steps": 2}
    with on_two_ranks(tmp_path, *flags("two", **options)):
        rainbow(*flags("one", max_steps=6, **options))
    assert json.loads((tmp_path / "two/run.json").read_text())["hardware"]["processes"] == 2
    rainbow("--resume_dir=two", "--max_steps=6")
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-4)


def test_a_killed_run_resumes_to_the_same_weights(rainbow, flags, tmp_path):
    options = {"save_steps": 2, "train_pad_rows": "on"}
    run = command(tmp_path, *flags(max_steps=10_000, **options))
    while not (tmp_path / "run/checkpoints/step-000002").exists():
        assert run.process.is_alive(), run.log.read_text()
        time.sleep(0.01)
    run.kill()
    run.finish(-signal.SIGKILL)
    steps = max(column(tmp_path / "run", "step")) + 3
    assert "Resuming" in rainbow("--resume_dir=run", f"--max_steps={steps}")
    rainbow(*flags("unbroken", max_steps=steps, **options))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def at_step(monkeypatch, step, action):
    """Pass the losses of one step through `action`."""
    backward = Trainer.backward

    def changed(trainer, loss, tally):
        backward(trainer, action(loss) if trainer.finished_steps + 1 == step else loss, tally)

    monkeypatch.setattr(Trainer, "backward", changed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_gives_up_the_step_and_saves_the_one_before(rainbow, flags, tmp_path, monkeypatch, number):
    rainbow(*flags("unbroken", lr_schedule="cosine"))
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda loss: signal.raise_signal(number) or pytest.fail("the step went on"))
        assert "Stopped after step 2" in rainbow(*flags(lr_schedule="cosine"), status=128 + number)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    rainbow("--resume_dir=run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_non_finite_loss_stops_the_run_unharmed(rainbow, flags, tmp_path, monkeypatch):
    rainbow(*flags("before", max_steps=2))
    at_step(monkeypatch, 3, lambda loss: loss * torch.nan)
    assert "not finite at step 3" in rainbow(*flags(save_steps=1), status=2)
    assert_same_run(tmp_path / "run", tmp_path / "before")


def test_a_finished_run_is_extended_but_never_overwritten(rainbow, flags, tmp_path):
    rainbow(*flags(max_steps=None, epochs=1))
    assert "--resume_dir run" in rainbow(*flags(), status=2)
    assert "Extend it with --epochs" in rainbow("--resume_dir=run")
    rainbow("--resume_dir=run", "--epochs=2", "--batch_size=6")
    rainbow(*flags("unbroken", max_steps=6))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_changed_settings_or_data_are_refused_on_resume(rainbow, flags, chats, tmp_path):
    rainbow(*flags(max_steps=1))
    for flag, cause in [
        ("--pad_num=3", "--pad_num was 7 and is now 3"),
        ("--learning_rate=1", "--learning_rate was 0.001"),
        ("--gradient_accumulation_steps=1", "--rows_per_step was 12 and is now 6"),
        (
            f"--data={write_jsonl(tmp_path / 'fewer.jsonl', read_jsonl(chats)[1:])}",
            "other contents of --data",
        ),
    ]:
        assert cause in rainbow("--resume_dir=run", "--max_steps=2", flag, status=2)
    rainbow("--resume_dir=run", "--max_steps=2", f"--data={shutil.copy(chats, tmp_path / 'moved.jsonl')}")


def test_pruning_damage_and_going_back(rainbow, flags, tmp_path):
    rainbow(*flags(save_steps=1))
    original = shutil.copytree(tmp_path / "run", tmp_path / "original")
    saved = run_folder.list_checkpoints(tmp_path / "run")
    assert [path.name for path in saved] == ["step-000002", "step-000003", "step-000004"]
    (saved[-1] / run_folder.STATE_FILE).write_bytes(b"cut short")
    printed = rainbow("--resume_dir=run")
    assert "Skipping the damaged checkpoint" in printed and "from step 3" in printed
    assert_same_run(tmp_path / "run", original)
    rainbow("--resume_dir", saved[0], "--output_dir=branch")
    assert_same_run(tmp_path / "branch", original)
    assert "were moved to" in rainbow("--resume_dir", saved[0])
    assert_same_run(tmp_path / "run", original)


def test_a_full_disk_and_a_second_job_leave_the_run_whole(rainbow, flags, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rainbow(*flags(max_steps=1))
    with FileLock(tmp_path / "run/.lock"):
        assert "Another job" in rainbow("--resume_dir=run", "--max_steps=2", status=2)
    monkeypatch.setattr(run_folder, "save_file", fail)
    assert "disk is full" in rainbow("--resume_dir=run", "--max_steps=2", status=2)
    (only,) = (tmp_path / "run/checkpoints").iterdir()
    assert only.name == "step-000001" and run_folder.find_damage(only) is None


def test_a_bare_adapter_warm_starts(rainbow, flags, tmp_path):
    assert "warm start" in rainbow(*flags(resume_dir=LLADA / "adapter", learning_rate=0, max_steps=1))
    rainbow("--resume_dir=run", "--max_steps=2")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(LLADA / "adapter"), atol=0, rtol=0)


@pytest.mark.parametrize("full", [False, True])
def test_a_run_on_top_of_a_run_resumes_without_it(rainbow, flags, tmp_path, full):
    rainbow(*flags("parent", DREAM, max_steps=1, pad_num=2))
    for name, steps in (("run", 1), ("unbroken", 2)):
        rainbow(*flags(name, None, lora_path="parent", max_steps=steps, full_finetune=full))
    shutil.rmtree(tmp_path / "parent")
    assert "cycle [480, 481]" in rainbow("--resume_dir=run", "--max_steps=2")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bfloat16_trains_float32_weights(rainbow, flags, tmp_path, device):
    rainbow(
        *flags(
            folder=DREAM,
            dtype="bfloat16",
            device=device,
            gradient_checkpointing=True,
            max_steps=2,
            eval_steps=2,
        )
    )
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.float32}
    assert all(tensor.any() for tensor in weights(tmp_path / "run").values())


def test_a_masked_lm_learns(rainbow, flags, tmp_path, masked_lm):
    rainbow(
        *flags(folder=masked_lm, learning_rate=1e-2, max_steps=8, eval_steps=4, gradient_checkpointing=True)
    )
    first, last = column(tmp_path / "run", "val_loss")
    assert last < first


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("--model_type=llada_base", "sft_5e-05_lora_epoch3_rank32_pad7"),
        ("--model_type dream_instruct --batch_size 2", "sft_5e-05_lora_epoch1_rank32_pad7"),
        (
            "--model_type=dream_base --seed=1 --canvas=grouped",
            "sft_5e-05_lora_epoch3_rank32_pad7_seed1_canvasgrouped",
        ),
    ],
)
def test_run_names_follow_the_authors_pattern(arguments, name):
    settings = parse(SFTSettings, [*arguments.split(), "--pad_num=7"], "rainbow")
    assert sft.default_name(replace(settings, always_mask_eos=False), Padding(0, range(1, 8))) == name
    assert (settings.training.rows_per_step, settings.adapter.lora_alpha, settings.training.weight_decay) == (
        48,
        64,
        0.1,
    )


def test_an_earlier_checkpoint_keeps_the_runs_newer_budget(rainbow, flags, tmp_path):
    rainbow(*flags(max_steps=1))
    rainbow("--resume_dir=run", "--max_steps=2")
    original = shutil.copytree(tmp_path / "run", tmp_path / "original")
    assert "has finished" in rainbow("--resume_dir=run/checkpoints/step-000001", "--max_steps=1")
    assert_same_run(tmp_path / "run", original)
    assert "from step 1" in rainbow("--resume_dir=run/checkpoints/step-000001")
    assert_same_run(tmp_path / "run", original)


def test_a_child_run_without_its_checkpoints_warm_starts_at_its_joined_rank(rainbow, flags, tmp_path):
    rainbow(*flags(lora_path=LLADA / "adapter", max_steps=1))
    shutil.move(tmp_path / "run/checkpoints/step-000001", tmp_path / "alone")
    assert "start/ folder" in rainbow("--resume_dir=alone", "--output_dir=other", status=2)
    assert "warm start" in rainbow("--resume_dir=run", "--output_dir=warm")
    assert json.loads((tmp_path / "warm/run.json").read_text())["settings"]["lora_rank"] == 4 + 2


def test_a_known_hub_id_brings_its_recipe():
    assert parse(SFTSettings, ["--model_path=GSAI-ML/LLaDA-8B-Instruct"], "rainbow").training.epochs == 1


@pytest.mark.parametrize("canvas", ["random", "grouped"])
def test_rows_of_equal_length_get_a_new_random_canvas_in_each_step(rainbow, flags, tmp_path, canvas):
    rows = [{"input_ids": [5, 6, 7, 8 + n], "prompt_length": 2} for n in range(12)]
    data = write_jsonl(tmp_path / "equal.jsonl", rows)
    widths = []

    def note_width(module, inputs):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            widths.append(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note_width):
        rainbow(*flags(data=data, canvas=canvas, max_length=200, max_steps=6))
    assert len(widths) == 12 and len(set(widths[1::2])) > 3


def test_a_signal_waits_for_an_update_and_is_not_swallowed_in_the_last(rainbow, flags, monkeypatch):
    update = Optimizer.step
    monkeypatch.setattr(
        Optimizer, "step", lambda *given: signal.raise_signal(signal.SIGTERM) or update(*given)
    )
    rainbow(*flags(max_steps=1), status=128 + signal.SIGTERM)
    assert "has finished" in rainbow("--resume_dir=run")


@pytest.mark.parametrize(("folder", "sizes"), [(LLADA, [6, 6]), (DREAM, [4, 4, 4])], ids=["llada", "dream"])
def test_a_canvas_is_shared_by_the_familys_group(rainbow, flags, tmp_path, folder, sizes):
    rows = [{"input_ids": [5] * (3 + n), "prompt_length": 2} for n in range(12)]
    widths = []

    def note_width(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            widths.append(inputs[0].shape[1])

    data = write_jsonl(tmp_path / "rising.jsonl", rows)
    with torch.nn.modules.module.register_module_forward_pre_hook(note_width):
        rainbow(*flags(folder=folder, data=data, batch_size=1, max_steps=1, train_pad_rows="off"))
    assert [widths.count(width) for width in set(widths)] == sizes


def test_a_managed_run_is_trained_again_once_its_code_or_its_parent_has_changed(flags, tmp_path):
    code = tmp_path / "loss.py"
    parent = tmp_path / "parent"
    child = tmp_path / "child"

    def train_both(factor):
        code.write_text(f"def weights(masked, *_):\n    return {factor} * masked.float()\n")
        for line in (flags(parent, loss_weights=f"{code}:weights"), flags(child, lora_path=parent)):
            train_or_resume(sft.run, parse(SFTSettings, [*line, "--max_steps=1"], "sft"), "The test")
        return [json.loads((run / "run.json").read_text())["id"] for run in (parent, child)]

    first_ids = train_both(1)
    first_losses = column(parent)
    assert train_both(1) == first_ids
    assert not set(train_both(0)) & set(first_ids)
    (earlier,) = tmp_path.glob("parent.superseded-*")
    assert column(parent) == [0] != column(earlier) == first_losses


def train_until_the_second_rank_hangs(arguments):
    backward = Trainer.backward

    def hang(trainer, *given):
        if trainer.finished_steps == 1 and trainer.run.processes.rank == 1:
            (trainer.run.folder / "hanging").touch()
            time.sleep(600)
        backward(trainer, *given)

    Trainer.backward = hang
    main(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{}, {"ACCELERATE_USE_FSDP": "true"}], ids=["ddp", "fsdp"])
def test_a_signal_saves_at_once_while_the_first_process_waits_for_another(
    rainbow, flags, tmp_path, environment
):
    ranks = two_ranks(tmp_path, train_until_the_second_rank_hangs, flags(lora_dropout=0), **environment)
    rainbow(*flags("unbroken", lora_dropout=0))
    while not (tmp_path / "run/hanging").exists():
        assert ranks[1].process.is_alive(), ranks[1].log.read_text()
        time.sleep(0.01)
    time.sleep(1)
    for rank in ranks:
        os.kill(rank.process.pid, signal.SIGTERM)
    for rank in ranks:
        rank.finish(128 + signal.SIGTERM, patience=30)
    assert "from step 1" in rainbow("--resume_dir=run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 1e-4)


def test_the_slurm_script_lets_the_launcher_wait_for_the_checkpoint(monkeypatch):
    script = (ROOT / "docs/launch/slurm.sh").read_text()
    for name, value in re.findall(r"^export (\w+)=(\w+)$", script, re.MULTILINE):
        monkeypatch.setenv(name, value)
    seconds_before_the_limit = int(re.search(r"--signal=TERM@(\d+)", script)[1])
    launcher = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1)
    assert 30 < launcher.shutdown_timeout < seconds_before_the_limit


def test_edited_code_resumes_only_with_a_flag_and_the_run_records_it(rainbow, flags, tmp_path):
    code = tmp_path / "loss.py"
    code.write_text("def weights(masked, *_):\n    return masked.float()\n")
    assert "on cpu (float32)" in rainbow(*flags(loss_weights="loss.py:weights", max_steps=1))
    record = (tmp_path / "run/run.json").read_text()
    resume = "--resume_dir=run", "--loss_weights=loss.py:weights"

    code.write_text("def weights(masked, *_):\n    return 0 * masked.float()\n")
    assert "--allow_edited_code" in rainbow(*resume, "--max_steps=2", status=2)
    assert (tmp_path / "run/run.json").read_text() == record
    rainbow(*resume, "--max_steps=2", "--allow_edited_code")
    rainbow(*resume, "--max_steps=3")
    (change,) = json.loads((tmp_path / "run/run.json").read_text())["code_changes"]
    assert (change["step"], change["previous_sha256"]) == (1, json.loads(record)["code"]["loss.py:weights"])
    assert "edited at step 1" in (tmp_path / "run/README.md").read_text()

    code.write_text("def weights(masked, *_):\n    return 2 * masked.float()\n")
    assert "--allow_edited_code" in rainbow(*resume, "--max_steps=4", status=2)


def test_checkpoints_that_will_not_fit_are_refused_before_the_first_step(
    rainbow, flags, tmp_path, monkeypatch
):
    rainbow(*flags("single", max_steps=1, lora_rank=64))
    size = sum(path.stat().st_size for path in tmp_path.glob("single/checkpoints/*/*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * size))
    assert "--keep_checkpoints" in rainbow(*flags(save_steps=1, lora_rank=64), status=2)
    assert not list(tmp_path.glob("run/[!.]*"))
    rainbow(*flags(save_steps=1, lora_rank=64, keep_checkpoints=1))


def test_a_converted_model_warms_up_unless_told_otherwise(rainbow, tmp_path):
    rainbow("convert", f"--model_path={write_causal(tmp_path / 'causal', 'llama')}", "--output_dir=converted")
    cases = {
        "--model_path=converted": 60,
        "--model_path=converted --warmup_steps=0": 0,
        f"--model_path={DREAM}": 0,
    }
    for arguments, steps in cases.items():
        assert parse(SFTSettings, arguments.split(), "sft").training.warmup_steps == steps


def test_a_run_on_top_of_a_four_bit_run_records_that_it_is_in_four_bits(rainbow, flags, tmp_path):
    pytest.importorskip("bitsandbytes")
    rainbow(*flags("parent", load_in_4bit=True, max_steps=1))
    rainbow(*flags(lora_path="parent", max_steps=1))
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["load_in_4bit"] is True
    assert "4-bit" in rainbow(*flags("full", lora_path="parent", full_finetune=True), status=2)
