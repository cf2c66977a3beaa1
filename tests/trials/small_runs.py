"""The smallest runs that have uneven work, and a task on which a random model's rewards vary."""

import torch
from safetensors.torch import load_file

from helpers import DREAM, LLADA, read_jsonl, write_jsonl
from rainbow_padding.data.tasks.task import Item, Task


class Vowels(Task):
    gen_length = 8

    def read(self, split):
        return [Item(f"{split} {'!' * n}", None) for n in range(12)]

    def grade(self, item, text):
        return {"correct": "e" in text}

    def reward_parts(self, item, text):
        return {"vowels": sum(map(text.count, "aeiou")) / 8}


def arguments(command, folder, output, **changes):
    """An epoch of `sft` is steps of 5, 5, 5, 5 and 1 rows. A round of `rl` is 3 rows, and feeds 2 steps."""
    flags = {"output_dir": folder / output, "device": "cpu", "max_steps": 5, "eval_steps": 0, "batch_size": 2}
    flags |= {"lora_rank": 2, "lora_alpha": 2, "lora_dropout": 0, "learning_rate": 1e-3}
    if command == "rl":
        flags |= {"model_path": LLADA, "task": f"{__file__}:Vowels", "group_size": 3, "rows_per_step": 3}
        flags |= {"inner_iterations": 2, "segments": 3, "validation_rows": 1, "gradient_checkpointing": False}
    else:
        chats = folder / "chats.jsonl"
        if not chats.exists():
            write_jsonl(
                chats, [{"prompt": f"Count to {n}.", "response": "1 " * (1 + n % 7)} for n in range(22)]
            )
        flags |= {"model_path": DREAM, "data": chats, "rows_per_step": 5}
    return [command, *(f"--{name}={value}" for name, value in (flags | changes).items())]


def assert_same_run(first, other, tolerance=0.0):
    weights = [load_file(run / "adapter_model.safetensors") for run in (first, other)]
    assert any(tensor.any() for name, tensor in weights[0].items() if "lora_B" in name), "nothing was learned"
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    names = ("step", "loss", "grad_norm", "val_loss", "reward")
    logs = [
        [[row.get(name, 0) for name in names] for row in read_jsonl(run / "metrics.jsonl")]
        for run in (first, other)
    ]
    torch.testing.assert_close(*map(torch.tensor, logs), atol=tolerance, rtol=10 * tolerance)
