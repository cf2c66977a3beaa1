"""FSDP2 on two real processes with uneven work: the results are those of one process."""

import json
import os
import subprocess

import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command, launch_command_parser
from trials import small_runs
from trials.forks import Fork, free_port, two_ranks
from trials.small_runs import arguments, assert_same_run

from helpers import DREAM, LLADA, ROOT, load, read_jsonl, write_jsonl
from rainbow_padding.cli import main
from rainbow_padding.method.processes import Processes
from rainbow_padding.models import sharding

LAUNCH = ROOT / "docs" / "launch"
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")


def commands(folder, device):
    prompts = write_jsonl(folder / "prompts.jsonl", [{"prompt": "Hi " * n} for n in (1, 9, 4)])
    on_parent = {"lora_path": DREAM / "adapter", "train_pad_rows": "on", "gradient_checkpointing": True}
    model = f"--model_path={LLADA}", f"--lora_path={LLADA / 'adapter'}", f"--device={device}"
    return [
        arguments("sft", folder, "sft", device=device, eval_steps=4, sample_length=4, **on_parent),
        arguments("rl", folder, "rl", device=device, eval_steps=3, max_steps=3),
        arguments("rl", folder, "espo", device=device, max_steps=2, method="espo", segments=8),
        [
            "generate",
            *model,
            f"--input={prompts}",
            f"--output={folder}/answers.jsonl",
            "--dtype=bfloat16",
            *DECODING,
        ],
        [
            "eval-tasks",
            *model,
            f"--task={small_runs.__file__}:Vowels",
            "--limit=1",
            f"--output_dir={folder}/eval",
        ],
    ]


DECODING = "--gen_length=8", "--block_length=4", "--batch_size=1", "--cache=dual", "--threshold=0.5"


def run_sharded(lines, device):
    for line in lines:
        main(line)
    assert Processes(device).count == 2
    weight = load(LLADA, device=device).network.get_parameter("model.transformer.blocks.0.q_proj.weight")
    assert (weight.shape, weight.to_local().shape) == ((64, 64), (32, 64))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, two_gpus])])
@pytest.mark.slow
def test_sharded_commands_match_one_process(rainbow, tmp_path, device):
    single = tmp_path / "one"
    two = tmp_path / "two"
    single.mkdir(), two.mkdir()
    ranks = two_ranks(two, run_sharded, commands(two, device), device, **FSDP)
    for line in commands(single, device):
        rainbow(*line)
    for rank in ranks:
        rank.finish()
    assert json.loads((two / "sft/run.json").read_text())["hardware"]["shards"] == 2
    task = f"--task={small_runs.__file__}:Vowels"
    for folder in (single, two):  # in the middle of a round, on another number of processes
        rainbow("rl", "--resume_dir", folder / "rl", task, "--max_steps=4", f"--device={device}")
    for name in ("sft", "rl", "espo"):
        assert_same_run(single / name, two / name, 1e-4)
    assert read_jsonl(single / "answers.jsonl") == read_jsonl(two / "answers.jsonl")
    first, second = (
        json.loads(next(run.glob("eval/*generations.json")).read_text()) for run in (single, two)
    )
    assert first["generations"] == second["generations"]


def accelerate_launch(*words):
    launch_command(launch_command_parser().parse_args([str(word) for word in words]))


@pytest.mark.slow
def test_two_nodes_launched_by_accelerate(rainbow, tmp_path):
    launch = ["--config_file", LAUNCH / "fsdp_nodes.yaml", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    launch.append(f"--main_process_port={free_port()}")
    line = [ROOT / "main.py", *arguments("sft", tmp_path, "two")]
    nodes = [
        Fork(tmp_path, accelerate_launch, *launch, f"--machine_rank={rank}", *line, name=f"node{rank}")
        for rank in range(2)
    ]
    rainbow(*arguments("sft", tmp_path, "one"))
    for node in nodes:
        node.finish()
    hardware = json.loads((tmp_path / "two/run.json").read_text())["hardware"]
    assert (hardware["processes"], hardware["shards"]) == (2, 2)
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-4)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "ddp_nodes", "fsdp_nodes"])
def test_accelerate_reads_each_configuration(name):
    given = launch_command_parser().parse_args([f"--config_file={LAUNCH / name}.yaml", "main.py"])
    actual = _validate_launch_command(given)[0]
    assert (actual.use_fsdp, actual.multi_gpu) == ("fsdp" in name, "ddp" in name)
    assert actual.num_machines == 1 + ("nodes" in name)


def test_the_slurm_script_starts_and_then_resumes(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    fakes = {
        "scontrol": "echo 127.0.0.1; echo other",
        "srun": 'test "$2" = --cpus-per-task=32 && shift 2 && exec "$@"',
        "accelerate": 'printf "%s\\n" "$@"',
    }
    for name, script in fakes.items():
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "n", "NODEID": "1", "NNODES": "2", "GPUS_ON_NODE": "4", "JOB_ID": "7"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    environment["SLURM_CPUS_PER_TASK"] = "32"
    environment["PATH"] = f"{tmp_path}/.venv/bin:{os.environ['PATH']}"

    def submit():
        line = ["bash", LAUNCH / "slurm.sh", "my run", "sft"]
        words = subprocess.check_output(line, cwd=tmp_path, env=environment, text=True).splitlines()
        return launch_command_parser().parse_args(words[1:])

    actual = submit()
    assert (actual.machine_rank, actual.num_processes, actual.main_process_ip) == (1, 8, "127.0.0.1")
    assert actual.training_script_args == ["sft", "--output_dir", "my run"]
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/run.json").touch()
    assert submit().training_script_args[-2:] == ["--resume_dir", "my run"]


def test_what_cannot_be_sharded_is_refused(rainbow, tmp_path, monkeypatch, masked_lm):
    monkeypatch.setattr(sharding, "shard_count", lambda: 2)
    assert "--load_in_4bit false" in rainbow(*arguments("sft", tmp_path, "run", load_in_4bit=True), status=2)
    assert "on a masked LM" in rainbow(*arguments("sft", tmp_path, "run", model_path=masked_lm), status=2)
    assert not (tmp_path / "run").exists()
