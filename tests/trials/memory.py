"""Memory trials, for Linux. Run: PYTHONPATH=tests python -m trials.memory {estimate,flat}

estimate: the dry run's figure beside the measured peak. flat: memory in use over 2,000 steps.
"""

import argparse
import ctypes
import json
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from helpers import write_jsonl
from rainbow_padding.cli import main
from rainbow_padding.method.train import dry_run, metrics
from trials.forks import Fork
from trials.published import describe, write_random_weights
from trials.small_runs import arguments

M_MMAP_THRESHOLD = -3
CASES = [
    ("llada", "sft", {"gradient_checkpointing": False, "lora_dropout": 0.05}),
    ("llada", "sft", {"gradient_checkpointing": True, "lora_dropout": 0.05, "dtype": "bfloat16"}),
    ("llada", "sft", {"gradient_checkpointing": True, "full_finetune": True}),
    ("dream", "sft", {"gradient_checkpointing": False, "dtype": "bfloat16"}),
    ("dream", "any-order-sft", {"gradient_checkpointing": True}),
    ("llada", "rl", {"gradient_checkpointing": False, "gen_length": 256, "steps": 2, "block_length": 256}),
]


def resident(kind="VmRSS"):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def compare(folder, device, family, command, flags, width=512):
    """The estimate and the measured peak of two steps, on a model of the family's proportions."""
    heads = width // 64
    sizes = {
        "llada": {"d_model": width, "n_layers": 4, "n_heads": heads, "n_kv_heads": heads}
        | {"mlp_hidden_size": 3 * width, "embedding_size": 16 * width},
        "dream": {"hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": heads}
        | {"num_key_value_heads": 2, "intermediate_size": 5 * width, "vocab_size": 16 * width},
    }
    model = describe(family, folder / "model", **sizes[family])
    write_random_weights(model, getattr(torch, flags.get("dtype", "float32")))
    rows = [{"input_ids": [7 + n] * (width - 8), "prompt_length": 8} for n in range(4)]
    data = {} if command == "rl" else {"data": write_jsonl(folder / "rows.jsonl", rows), "rows_per_step": 2}
    small = arguments(command, folder, "small", max_steps=1, device=device, dtype=flags.get("dtype", "auto"))
    line = arguments(
        command, folder, "run", model_path=model, max_steps=2, lora_rank=32, device=device, **data | flags
    )
    return json.loads(Fork(folder, _compare, small, line, device).finish().splitlines()[-1])


def _compare(small, line, device):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)  # so that a freed tensor leaves the process
    main(small)  # brings in the libraries' own code and buffers
    with patch.object(dry_run, "show_plan") as show_plan:
        main([*line, "--dry_run"])
    reset_peak()
    before = resident()
    main(line)
    peak = resident("VmHWM") - before if device == "cpu" else torch.cuda.max_memory_allocated()
    print(json.dumps([sum(show_plan.call_args.args[2].values()), peak]))


def over_time(folder, command, steps):
    """Resident bytes at each tenth of a run that also validates, saves and prunes."""
    every = steps // 10
    flags = {"log_steps": every, "eval_steps": every, "save_steps": every, "keep_checkpoints": 2}
    flags |= (
        {"segments": 1, "batch_size": 3, "steps": 2}
        if command == "rl"
        else {"rows_per_step": 2, "sample_length": 4}
    )
    line = arguments(command, folder, "run", max_steps=steps, **flags)
    return json.loads(Fork(folder, _over_time, line).finish(patience=3600).splitlines()[-1])


def _over_time(line):
    samples = []
    write = metrics.MetricsLog.write

    def write_and_measure(log, row):
        write(log, row)
        samples.append(resident())

    with patch.object(metrics.MetricsLog, "write", write_and_measure):
        main(line)
    print(json.dumps(samples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["estimate", "flat"])
    parser.add_argument("--device", default="cpu", help="for estimate")
    options = parser.parse_args()
    for case in CASES if options.trial == "estimate" else ("sft", "rl"):
        with tempfile.TemporaryDirectory() as folder:
            if options.trial == "estimate":
                estimate, peak = compare(Path(folder), options.device, *case)
                print(f"{case}: estimated {estimate / 1e6:.0f} MB, measured {peak / 1e6:.0f} MB", flush=True)
            else:
                samples = over_time(Path(folder), case, 2000)
                print(
                    f"{case}, MB at every 200th step:", *(f"{size / 1e6:.1f}" for size in samples), flush=True
                )
                assert max(samples) < 1.02 * samples[1], "memory grows"
