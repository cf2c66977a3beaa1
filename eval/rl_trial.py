"""Which objective learns most for its compute? A miniature Sudoku solver, on a CPU.

    python -m rainbow_padding.eval.rl_trial --data_dir DATA

What is already in --output_dir is reused. Each seed tunes a miniature LLaDA on solved puzzles of the training split,
and an any-order descendant of it. RL then teaches them to fill a grid in three steps.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.ticker import EngFormatter, PercentFormatter

from rainbow_padding.console import say, show_table
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.sudoku import puzzle_of
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.eval.core.intervals import crossed_share_change
from rainbow_padding.eval.report.plots import figure, legend, line_style
from rainbow_padding.eval.report.tables import interval, percent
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
STANDARD = f"--learning_rate=3e-3 --max_steps=800 --canvas=fixed --max_length={PROMPT_LENGTH + CANVAS}"
ANY_ORDER = f"--learning_rate=2e-3 --max_steps=500 --block_length={CANVAS}"
SMOOTHING = 10
T, D2_STEPS = 3, CANVAS // 2
"""Decoding steps: the trial's, and d2's usual number, over which StepMerge's error is shown."""
RL = (
    f"--task=sudoku --bare_prompt --extra_rewards=correct --gen_length={CANVAS} --steps={T} --temperature=1 "
    "--group_size=4 --rows_per_step=256 --inner_iterations=1 --kl_weight=0 --scale_advantages --full_finetune "
    "--lr_schedule=linear --warmup_steps=0 --eval_steps=20 --batch_size=128 --decode_batch_size=256 "
    "--keep_checkpoints=1 --gradient_checkpointing=false --device=cpu"
)


class Contender(NamedTuple):
    flags: str
    steps: int
    """About 200,000 forward passes."""
    learning_rate: float
    """Chosen on the validation puzzles; d2-anyorder takes that of d2-stepmerge."""
    start: str = "standard"


METHODS = {
    "diffu-grpo": Contender("--method=diffu-grpo", 220, 4e-4),
    # Masking a bare prompt hides given digits, so the baseline also runs without it.
    "diffu-grpo-clean-prompt": Contender("--method=diffu-grpo --prompt_mask_rate=0", 240, 8e-4),
    "d2-stepmerge": Contender(f"--method=d2-stepmerge --segments={T}", 200, 8e-4),
    "mask-aware": Contender(f"--method=mask-aware --segments={T}", 155, 1.6e-3),
    "espo": Contender("--method=espo", 115, 2e-4),
    "d2-anyorder": Contender("--method=d2-anyorder", 235, 8e-4, start="any-order"),
}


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
    if (settings.output_dir / "start").exists():
        say(
            f"{settings.output_dir} holds the trial of release 0.1.0, so this one goes into its folder clean/."
        )
        settings = replace(settings, output_dir=settings.output_dir / "clean")
    task = load_task(TaskSettings(task="sudoku", bare_prompt=True, data_dir=settings.data_dir))
    folder = settings.output_dir
    runs: list[dict[str, Any]] = []
    for seed in settings.seeds:
        starts = build_starts(task, folder, seed)
        runs += [{"run": str(path.relative_to(folder))} for path in starts.values()]
        runs += [improve(name, starts[one.start], seed, settings) for name, one in METHODS.items()]
    results = [row | score(task, folder / row["run"]) for row in runs]
    errors = likelihood_errors(task, folder / runs[0]["run"])
    write_json(folder / "results.json", {"format_version": 1, "runs": results, "likelihood_error": errors})
    curves = {
        name: [read_metrics(folder / row["run"]) for row in rows] for name, rows in _by_method(runs).items()
    }
    plot_reward(curves, folder / "rl_reward.png")
    plot_likelihood_error(errors, folder / "stepmerge_error.png")
    headings = ["Test set", "Start", "After RL", "Gain", "Over d2-stepmerge", "Passes", "CPU seconds"]
    show_table(headings, [*_rows(results)])


def _by_method(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    return {name: [row for row in runs if row.get("method") == name] for name in METHODS}


def _rows(results: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    """Shares solved by seed, and paired changes with their 95% intervals."""
    solved = {row["run"]: row["solved"] for row in results}
    runs = _by_method(results)
    baseline = [row["solved"] for row in runs["d2-stepmerge"]]
    for name, rows in runs.items():
        before, after = ([solved[row[key]] for row in rows] for key in ("start", "run"))
        is_rival = name != "d2-stepmerge" and METHODS[name].start == "standard"
        yield [
            name,
            *(" / ".join(percent(fmean(one)) for one in seeds) for seeds in (before, after)),
            interval(crossed_share_change(before, after), 100),
            interval(crossed_share_change(baseline, after), 100) if is_rival else "",
            *(f"{fmean(row[cost] for row in rows):,.0f}" for cost in ("forward_passes", "cpu_seconds")),
        ]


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


def build_starts(task: Task, folder: Path, seed: int) -> dict[str, Path]:
    """The two runs, as `standard` and `any-order`."""
    base, examples, own = folder / "random", folder / "solved.jsonl", folder / f"seed{seed}"
    if not base.exists():
        items = task.items("train")[:PUZZLES]
        write_jsonl(examples, ({"prompt": puzzle_of(one), "response": task.solution(one)} for one in items))
        _write_random_model(base)
    flags, data = f"{TUNING} --seed={seed}", f"--data={examples}"
    standard = train("sft", own / "standard", f"{flags} {STANDARD}", data, f"--model_path={base}")
    any_order = train(
        "any-order-sft", own / "any-order", f"{flags} {ANY_ORDER}", data, f"--lora_path={standard}"
    )
    return {"standard": standard, "any-order": any_order}


def _write_random_model(folder: Path) -> None:
    with atomic(folder) as scratch, torch.random.fork_rng([]):
        scratch.mkdir()
        write_description(scratch, [], SIZES | {"rope_theta": 100.0}, TEMPLATE)
        spec = read_spec(ModelSettings(model_path=str(scratch)))
        assert spec.architecture
        torch.manual_seed(0)
        write_weights(DiffusionLM(spec, Backbone(spec.architecture)), scratch)


def improve(name: str, start: Path, seed: int, settings: TrialSettings) -> dict[str, Any]:
    one, output = METHODS[name], start.with_name(name)
    note = output.with_suffix(".json")
    if not note.exists():
        flags = f"{one.flags} --max_steps={one.steps} --learning_rate={one.learning_rate} --seed={seed} {RL}"
        began = time.process_time()
        train("rl", output, flags, f"--lora_path={start}", f"--data_dir={settings.data_dir}")
        write_json(note, {"cpu_seconds": round(time.process_time() - began)})
    return {
        "run": str(output.relative_to(settings.output_dir)),
        "start": str(start.relative_to(settings.output_dir)),
        "method": name,
        "forward_passes": read_metrics(output)[-1]["forward_passes"],
        **read_json(note),
    }


def answer(
    task: Task, adapter: Path, split: Split, temperature: float, steps: int = T
) -> tuple[Sampler, list[list[int]], list[Generation]]:
    decoding = SamplerSettings(gen_length=CANVAS, steps=steps, temperature=temperature, batch_size=128)
    sampler = Sampler(Arm.of(ModelSettings(lora_path=str(adapter), device="cpu")).load(), decoding)
    prompts = [encode(task, sampler.encoder, item, training=False) for item in task.items(split)]
    return sampler, prompts, sampler(prompts)


def score(task: Task, adapter: Path) -> dict[str, Any]:
    *_, answers = answer(task, adapter, "test", temperature=0.0)
    grades = [task.grade(item, one.text) for item, one in zip(task.items("test"), answers, strict=True)]
    return {**task.summarize(grades), "solved": [grade["correct"] for grade in grades]}


@torch.no_grad()
def likelihood_errors(task: Task, adapter: Path) -> dict[int, float]:
    """For each N, the mean distance per token between StepMerge's log-probability and the sampler's own."""
    sampler, prompts, answers = answer(task, adapter, "validation", temperature=1.0, steps=D2_STEPS)
    rows = Trajectories.of(prompts, [a.canvas for a in answers], [a.reveal_step for a in answers])
    own, errors = torch.tensor([a.log_probs for a in answers]), {}
    c = completion_mask(rows.x, sampler.spec.tokens.stops, sampler.pads)
    for N in range(1, D2_STEPS + 1):
        estimator = StepMerge(1.0, D2_STEPS, N)
        parts = (
            estimator.log_probs(sampler.model, rows, c, some) for some in estimator.passes(rows, c).split(128)
        )
        errors[N] = float(sum((values - own[where]).abs().sum() for where, values in parts) / c.sum())
    return errors


def plot_reward(curves: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]], path: Path) -> None:
    """A line for each method: the mean of its seeds."""
    with figure(path, 9, 3.8) as canvas:
        training, validation = canvas.subplots(1, 2, sharex=True)
        handles = []
        for index, runs in enumerate(curves.values()):
            style, steps = line_style(index), [*zip(*runs, strict=True)]
            x, y = (_smooth(_means(steps, name)) for name in ("forward_passes", "reward"))
            training.plot(x, y, **style, markevery=[-1])
            validated = [rows for rows in steps if "val_accuracy" in rows[0]]
            x, y = (_means(validated, name) for name in ("forward_passes", "val_accuracy"))
            (line,) = validation.plot(x, y, **style)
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


def _means(steps: Sequence[Sequence[Mapping[str, Any]]], name: str) -> list[float]:
    return [fmean(row[name] for row in seeds) for seeds in steps]


def _smooth(values: Sequence[float]) -> Any:
    return np.convolve(values, np.ones(SMOOTHING) / SMOOTHING, mode="valid")


if __name__ == "__main__":
    run(parse(TrialSettings, sys.argv[1:], "python -m rainbow_padding.eval.rl_trial"))
