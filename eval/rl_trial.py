"""Does RL learn? A miniature Sudoku solver, three methods and three seeds, on a CPU.

    python -m rainbow_padding.eval.rl_trial --data_dir DATA

What is already in --output_dir is reused. RL starts from a miniature LLaDA and its any-order descendant. Like a
real base model they learn from text of mixed quality: half of their Sudokus are solved, and half are filled in
with an eye on the rows alone. All come from the training split, which holds no test puzzle.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import EngFormatter, PercentFormatter

from rainbow_padding.console import show_table
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.sudoku import puzzle_of
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.eval.report.plots import figure, legend, line_style
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.files import atomic, read_json, write_json, write_jsonl
from rainbow_padding.flags import parse
from rainbow_padding.method import sft
from rainbow_padding.method.any_order import sft as any_order_sft
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.grpo import completion_mask
from rainbow_padding.method.rl.objective import encode
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.method.train.metrics import read_metrics
from rainbow_padding.method.trajectories import Trajectories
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
SMOOTHING = 10
T = CANVAS // 2
RL = (
    f"--task=sudoku --bare_prompt --gen_length={CANVAS} --steps={T} --temperature=1 "
    "--group_size=4 --rows_per_step=64 --inner_iterations=2 --max_steps=80 --eval_steps=20 --full_finetune "
    "--learning_rate=5e-4 --lr_schedule=linear --warmup_steps=0 --batch_size=64 --decode_batch_size=128 "
    "--gradient_checkpointing=false --device=cpu"
)
METHODS = {
    "diffu-grpo": ("standard", "--method=diffu-grpo"),
    "d2-stepmerge": ("standard", "--method=d2-stepmerge --segments=3"),
    "d2-anyorder": ("any-order", "--method=d2-anyorder"),
    # Masking a bare prompt hides given digits, so the baseline also runs without it.
    "diffu-grpo-clean-prompt": ("standard", "--method=diffu-grpo --prompt_mask_rate=0"),
}
"""Name -> its starting model and its flags."""


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    """Train a partly competent Sudoku solver, improve it with each RL method, and test the last checkpoints."""

    data_dir: Path
    """Holds sudoku/4x4_test_sudoku.csv, d2's test file."""
    output_dir: Path = Path("rl_trial")
    """Receives the runs, results.json and two plots."""
    seeds: tuple[int, ...] = (1, 2, 3)
    """A run of each method for each."""


def run(settings: TrialSettings) -> None:
    task = load_task(TaskSettings(task="sudoku", bare_prompt=True, data_dir=settings.data_dir))
    folder = settings.output_dir
    starts = build_starts(task, folder / "start")
    runs = [
        improve(method, flags, starts[origin], seed, settings)
        for seed in settings.seeds
        for method, (origin, flags) in METHODS.items()
    ]
    rows: list[dict[str, Any]] = [{"run": f"start/{name}"} for name in starts] + runs
    results: list[dict[str, Any]] = [row | score(task, folder / row["run"]) for row in rows]
    errors = likelihood_errors(task, starts["standard"])
    write_json(folder / "results.json", {"format_version": 1, "runs": results, "likelihood_error": errors})
    curves = {m: [read_metrics(folder / row["run"]) for row in runs if row["method"] == m] for m in METHODS}
    plot_reward(curves, folder / "rl_reward.png")
    plot_likelihood_error(errors, folder / "stepmerge_error.png")
    shares = ("accuracy", "cell_accuracy", "parsed")
    show_table(
        ["test set", *shares, "CPU seconds"],
        [[r["run"], *(f"{r[name]:.1%}" for name in shares), str(r.get("cpu_seconds", ""))] for r in results],
    )


TRAINERS: dict[str, tuple[type, Callable[[Any], Path]]] = {
    "sft": (SFTSettings, sft.run),
    "any-order-sft": (AnyOrderSFTSettings, any_order_sft.run),
    "rl": (RLSettings, rl.run),
}


def train(command: str, output: Path, flags: str, *paths: str) -> Path:
    """Run a training command, or resume it if `output` has begun."""
    kind, run = TRAINERS[command]
    arguments = [f"--output_dir={output}", *flags.split(), *paths]
    return train_or_resume(run, parse(kind, arguments, f"rainbow {command}"), "The trial")


def build_starts(task: Task, folder: Path) -> dict[str, Path]:
    """The two runs, as `standard` and `any-order`."""
    base, examples = folder / "random", folder / "examples.jsonl"
    if not base.exists():
        items = task.items("train")[:PUZZLES]
        puzzles = [puzzle_of(item) for item in items]
        answers = [careless(puzzles[n]) if n % 2 else task.solution(item) for n, item in enumerate(items)]
        write_jsonl(examples, ({"prompt": p, "response": a} for p, a in zip(puzzles, answers, strict=True)))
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


def improve(method: str, flags: str, origin: Path, seed: int, settings: TrialSettings) -> dict[str, Any]:
    name = f"{method}_seed{seed}"
    note = settings.output_dir / f"{name}.json"
    if not note.exists():
        began, paths = time.process_time(), (f"--lora_path={origin}", f"--data_dir={settings.data_dir}")
        train("rl", settings.output_dir / name, f"{RL} {flags} --seed={seed}", *paths)
        write_json(note, {"run": name, "method": method, "cpu_seconds": round(time.process_time() - began)})
    return read_json(note)


def answer(
    task: Task, adapter: Path, split: Split, temperature: float
) -> tuple[Sampler, list[list[int]], list[Generation]]:
    decoding = SamplerSettings(gen_length=CANVAS, steps=T, temperature=temperature, batch_size=128)
    sampler = Sampler(Arm.of(ModelSettings(lora_path=str(adapter), device="cpu")).load(), decoding)
    prompts = [encode(task, sampler.encoder, item, training=False) for item in task.items(split)]
    return sampler, prompts, sampler(prompts)


def score(task: Task, adapter: Path) -> dict[str, float]:
    *_, answers = answer(task, adapter, "test", temperature=0.0)
    return task.summarize(
        [task.grade(*pair) for pair in zip(task.items("test"), (a.text for a in answers), strict=True)]
    )


@torch.no_grad()
def likelihood_errors(task: Task, adapter: Path) -> dict[int, float]:
    """For each N, the mean distance per token between StepMerge's log-probability and the sampler's own."""
    sampler, prompts, answers = answer(task, adapter, "validation", temperature=1.0)
    rows = Trajectories.of(prompts, [a.canvas for a in answers], [a.reveal_step for a in answers])
    own, errors = torch.tensor([a.log_probs for a in answers]), {}
    c = completion_mask(rows.x, sampler.spec.tokens.stops, sampler.pads)
    for N in range(1, T + 1):
        estimator = StepMerge(1.0, T, N)
        parts = (
            estimator.log_probs(sampler.model, rows, c, some) for some in estimator.passes(rows, c).split(128)
        )
        errors[N] = float(sum((values - own[where]).abs().sum() for where, values in parts) / c.sum())
    return errors


def plot_reward(curves: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]], path: Path) -> None:
    """A line for each seed of each method."""
    with figure(path, 9, 3.8) as canvas:
        training, validation = canvas.subplots(1, 2, sharex=True)
        handles = []
        for index, runs in enumerate(curves.values()):
            style = line_style(index) | {"linewidth": 1.2}
            for rows in runs:
                x, y = (_smooth([row[name] for row in rows]) for name in ("forward_passes", "reward"))
                training.plot(x, y, **style, markevery=[-1])
                validated = [
                    (row["forward_passes"], row["val_accuracy"]) for row in rows if "val_accuracy" in row
                ]
                (line,) = validation.plot(*zip(*validated, strict=True), **style)
            handles.append(line)
        training.set_title(f"Training reward (mean of {SMOOTHING} steps)")
        validation.set_title("Validation puzzles solved")
        validation.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (training, validation):
            axes.set_xlabel("forward passes, of one sequence each")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        legend(canvas, handles, list(curves))


def plot_likelihood_error(errors: Mapping[int, float], path: Path) -> None:
    with figure(path, 5.5, 3.2) as canvas:
        axes = canvas.subplots()
        axes.plot(list(errors), list(errors.values()), **line_style(1), clip_on=False)
        axes.set_title("StepMerge's error in log-probability")
        axes.set(
            xlabel="segments N", ylabel="mean absolute error (nats a token)", xticks=list(errors), ylim=0
        )


def _smooth(values: Sequence[float]) -> Any:
    return np.convolve(values, np.ones(SMOOTHING) / SMOOTHING, mode="valid")


if __name__ == "__main__":
    run(parse(TrialSettings, sys.argv[1:], "python -m rainbow_padding.eval.rl_trial"))
