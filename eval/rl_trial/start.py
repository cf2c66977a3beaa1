"""The trial's starting models: a miniature LLaDA and its any-order descendant.

Like a real base model they learn from text of mixed quality: half of their Sudokus are solved, and half are
filled in with an eye on the rows alone. All come from the training split, which holds no test puzzle.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rainbow_padding.data.tasks.sudoku import puzzle_of
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.files import atomic
from rainbow_padding.flags import parse
from rainbow_padding.method import sft
from rainbow_padding.method.any_order import sft as any_order_sft
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.denoiser import DiffusionLM
from rainbow_padding.models.miniature import SIZES, write_description, write_weights
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

PROMPT_LENGTH, CANVAS = 17, 18
"""<bos> and a puzzle; a grid and two <eos>."""
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
PUZZLES = 38_400
TUNING = (
    "--full_finetune --pad_num=0 --batch_size=32 --rows_per_step=32 --lr_schedule=linear --warmup_steps=30 "
    "--eval_steps=0 --validation_rows=0 --device=cpu"
)
STANDARD = f"--learning_rate=3e-3 --max_steps=1200 --canvas=fixed --max_length={PROMPT_LENGTH + CANVAS}"
ANY_ORDER = f"--learning_rate=2e-3 --max_steps=500 --block_length={CANVAS}"
_COMMANDS: dict[str, tuple[type, Callable[[Any], Path]]] = {
    "sft": (SFTSettings, sft.run),
    "any-order-sft": (AnyOrderSFTSettings, any_order_sft.run),
    "rl": (RLSettings, rl.run),
}


def train(command: str, output: Path, flags: str, *paths: str) -> Path:
    """Run a training command, or resume it if `output` has begun."""
    kind, run = _COMMANDS[command]
    arguments = [f"--output_dir={output}", *flags.split(), *paths]
    return train_or_resume(run, parse(kind, arguments, f"rainbow {command}"), "The trial")


def build(task: Task, folder: Path) -> dict[str, Path]:
    """The two runs, as `standard` and `any-order`."""
    base, examples = folder / "random", folder / "examples.jsonl"
    if not base.exists():
        items = task.items("train")[:PUZZLES]
        answers = (
            careless(puzzle_of(item)) if n % 2 else task.solution(item) for n, item in enumerate(items)
        )
        rows = (
            {"prompt": puzzle_of(item), "response": text} for item, text in zip(items, answers, strict=True)
        )
        with atomic(examples) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        _write_random_model(base)
    data = f"--data={examples}"
    standard = train("sft", folder / "standard", f"{TUNING} {STANDARD}", data, f"--model_path={base}")
    any_order = train(
        "any-order-sft", folder / "any-order", f"{TUNING} {ANY_ORDER}", data, f"--lora_path={standard}"
    )
    return {"standard": standard, "any-order": any_order}


def careless(puzzle: str) -> str:
    """Give each row its missing digits in rising order, whatever the columns and boxes hold."""
    rows = [puzzle[start : start + 4] for start in range(0, len(puzzle), 4)]
    missing = (digit for row in rows for digit in "1234" if digit not in row)
    return "".join(next(missing) if digit == "0" else digit for digit in puzzle)


def _write_random_model(folder: Path) -> None:
    with atomic(folder) as scratch, torch.random.fork_rng([]):
        scratch.mkdir()
        write_description(scratch, [], SIZES | {"rope_theta": 100.0}, TEMPLATE)
        spec = read_spec(ModelSettings(model_path=str(scratch)))
        assert spec.architecture
        torch.manual_seed(0)
        write_weights(DiffusionLM(spec, Backbone(spec.architecture)), scratch)
