"""Sharing work out between processes."""

import os
import random
import subprocess
import sys
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from trials.forks import PATIENCE, free_port, two_ranks

from helpers import FAULTS, LLADA, ROOT, read_jsonl
from rainbow_padding import UserError
from rainbow_padding.cli import Command, main
from rainbow_padding.method import processes
from rainbow_padding.method.processes import Processes, split_by_tokens


def tokens_of(part, widths):
    return sum(len(rows) * max(widths[place] for place in rows) for rows in part)


def test_every_row_runs_once_and_no_process_feeds_more_than_with_equal_rows():
    draw = random.Random(0)
    for _ in range(200):
        widths = [draw.randint(1, 1000) for _ in range(draw.randint(0, 20))]
        batch_size = draw.randint(1, 6)
        count = draw.randint(1, 5)
        parts = split_by_tokens(widths, batch_size, count)
        assert len(parts) == count and sorted(chain(*chain(*parts))) == [*range(len(widths))]
        assert all(0 < len(rows) <= batch_size for rows in chain(*parts))
        largest_share = -(-len(widths) // count) * max(widths, default=0)
        assert max(tokens_of(part, widths) for part in parts) <= largest_share


def test_a_wide_group_is_shared_out():
    widths = [300] * 6 + [900] * 6
    assert [tokens_of(part, widths) for part in split_by_tokens(widths, 6, 2)] == [3600, 3600]


def test_items_are_shared_by_their_costs():
    costs = {"a": 1, "b": 5, "c": 2, "d": 1, "e": 1}
    shares = []
    for rank in range(2):
        job = Processes("cpu")
        job.rank = rank
        job.count = 2
        shares.append(sorted(job.even_share(costs)))
    assert shares == [["b"], ["a", "c", "d", "e"]]


def name_a_gpu():
    with patch.object(processes, "choose_device", lambda _: torch.device("cpu")):
        Processes(f"cuda:{Processes('cpu').rank}")
        with pytest.raises(UserError, match="several processes on one GPU"):
            Processes("cuda:0")


def test_processes_cannot_all_name_one_gpu(tmp_path):
    for rank in two_ranks(tmp_path, name_a_gpu):
        rank.finish()


def test_more_processes_than_gpus_are_refused_before_they_connect(monkeypatch):
    monkeypatch.setattr(processes, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(processes, "PartialState", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="--num_processes 4"):
        Processes("auto")


@pytest.mark.slow
def test_a_good_run_destroys_its_process_group():
    script = """
import atexit, torch.distributed as dist
from rainbow_padding.cli import Command, main
atexit.register(lambda: print("in a group at exit:", dist.is_initialized()))
main(["generate", "--prompt=Hi", "--gen_length=2", "--device=cpu"])
assert dist.is_initialized()
"""
    launcher = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | launcher, text=True
    )
    assert "in a group at exit: False" in printed


def export_and_count_processes():
    output = f"--output_dir=by{os.environ['RANK']}"
    main(["export", f"--model_path={LLADA}", f"--lora_path={LLADA}/adapter", output])
    with patch.object(Command, "run", lambda *_: print("processes:", Processes("cpu").count)):
        main(["bench"])


@pytest.mark.slow
def test_work_that_is_not_shared_out_is_done_by_the_first_process_alone(tmp_path):
    first, second = (rank.finish() for rank in two_ranks(tmp_path, export_and_count_processes))
    assert "processes: 1" in first and "processes:" not in second
    assert (tmp_path / "by0/config.json").exists() and not (tmp_path / "by1").exists()


@pytest.mark.slow
def test_a_launch_file_for_the_first_fsdp_gives_the_loss_of_one_process(rainbow, tmp_path):
    flags = ["sft", f"--data={FAULTS / 'fsdp-chats.jsonl'}", "--device=cpu", "--max_steps=2", "--log_steps=1"]
    launch = ["-m", "accelerate.commands.launch", f"--config_file={FAULTS / 'fsdp1.yaml'}"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", ROOT / "main.py"]
    subprocess.run([sys.executable, *launch, *flags, "--output_dir=two"], check=True, timeout=PATIENCE)
    rainbow(*flags, "--output_dir=one")
    shared, alone = (
        [row["loss"] for row in read_jsonl(f"{run}/metrics.jsonl") if "loss" in row] for run in ("two", "one")
    )
    assert len(alone) == 2 and shared == pytest.approx(alone, rel=1e-4)
