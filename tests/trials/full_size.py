"""LLaDA-8B's full size with random weights, for Linux. Run: PYTHONPATH=tests python -m trials.full_size

It writes 16 GB to the temporary folder (set TMPDIR to choose), loads it, takes one LoRA step on a row of 8 tokens,
saves, decodes, and deletes everything. It needs 20 GB of memory.
"""

import argparse
import gc
import math
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from helpers import load, read_jsonl, write_jsonl
from rainbow_padding.cli import main
from trials.memory import reset_peak, resident
from trials.published import describe, write_random_weights


def trial(folder, device, **sizes):
    """Returns the bytes of the weights, and each stage's peak of resident memory, libraries included."""
    model = folder / "model"
    run = folder / "run"
    peaks = {}
    write_random_weights(describe("llada", model, **sizes), torch.bfloat16, shards=6)
    rows = write_jsonl(folder / "rows.jsonl", [{"input_ids": [5, 6, 7, 8], "prompt_length": 2}])
    common = [f"--device={device}", "--dtype=bfloat16"]

    def load_and_read():  # weights are mapped from their files, and take memory only once they are read
        for weight in load(model, device=device, dtype="bfloat16").parameters():
            weight.flatten()[::1024].sum()

    def train():
        flags = [
            "--pad_num=3",
            "--max_length=8",
            "--max_steps=1",
            "--eval_steps=0",
            "--gradient_checkpointing",
        ]
        main([f"--model_path={model}", f"--data={rows}", f"--output_dir={run}", *common, *flags])

    def decode():
        flags = [f"--input={rows}", f"--output={folder / 'out.jsonl'}", "--gen_length=4", "--steps=2"]
        main(["generate", f"--lora_path={run}", *common, *flags])

    for stage in (load_and_read, train, decode):
        gc.collect()
        reset_peak()
        stage()
        peaks[stage.__name__] = resident("VmHWM")
    (step,) = read_jsonl(run / "metrics.jsonl")
    adapter = load_file(run / "adapter_model.safetensors")
    assert math.isfinite(step["loss"]) and all(adapter[name].any() for name in adapter if "lora_B" in name)
    assert read_jsonl(folder / "out.jsonl")[0]["forward_passes"]
    return sum(path.stat().st_size for path in model.glob("*.safetensors")), peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        size, peaks = trial(Path(folder), device)
    for stage, peak in peaks.items():
        print(
            f"{stage}: peak {peak / 1e9:.2f} GB, {peak / size:.2f} times the {size / 1e9:.2f} GB of weights"
        )
    assert peaks["load_and_read"] <= 1.2 * size
