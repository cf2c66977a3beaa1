"""Which objective learns most for its compute? A miniature Sudoku solver, on a CPU.

    python -m rainbow_padding.eval.rl_trial --data_dir DATA

What is already in --output_dir is reused. Each seed tunes a miniature LLaDA on solved puzzles of the training split,
and an any-order descendant of it. RL then teaches them to fill a grid in three steps.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from matplotlib.ticker import EngFormatter, PercentFormatter
from pandas import DataFrame

from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.sudoku import puzzle_of
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, evaluate
from rainbow_padding.eval.core.intervals import crossed_share_change
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report.plots import figure, legend, line_style
from rainbow_padding.eval.report.tables import Entry, Table, interval, number
from rainbow_padding.files import atomic, locked, read_json, write_json, write_jsonl
from rainbow_padding.flags import as_arguments, parse
from rainbow_padding.method import sft
from rainbow_padding.method.any_order import sft as any_order_sft
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.grpo import completion_mask
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.metrics import read_metrics
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.denoiser import DiffusionLM
from rainbow_padding.models.miniature import SIZES, write_description, write_weights
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

PROMPT_LENGTH = 17  # <bos> and a puzzle
CANVAS = 18  # a grid and two <eos>
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
PUZZLES = 38_400
TUNING = (
    "--full_finetune --pad_num=0 --batch_size=32 --rows_per_step=32 --lr_schedule=linear --warmup_steps=30 "
    "--eval_steps=0 --validation_rows=0 --device=cpu"
)
STANDARD = f"--learning_rate=3e-3 --max_steps=800 --canvas=fixed --max_length={PROMPT_LENGTH + CANVAS}"
ANY_ORDER = f"--learning_rate=2e-3 --max_steps=500 --block_length={CANVAS}"
SMOOTHING = 10
T = 3  # the trial's decoding steps
D2_STEPS = CANVAS // 2  # d2's usual number, over which StepMerge's error is shown
RL = (
    f"--task=sudoku --bare_prompt --extra_rewards=correct --gen_length={CANVAS} --steps={T} --temperature=1 "
    "--group_size=4 --rows_per_step=256 --inner_iterations=1 --kl_weight=0 --scale_advantages --full_finetune "
    "--lr_schedule=linear --warmup_steps=0 --eval_steps=20 --batch_size=128 --decode_batch_size=256 "
    "--keep_checkpoints=1 --gradient_checkpointing=false --device=cpu"
)

Runs = Sequence[Mapping[str, Any]]


class Method(NamedTuple):
    flags: str
    steps: int
    """These steps make about 200,000 forward passes."""
    learning_rate: float
    """The rate was chosen on the validation puzzles; d2-anyorder takes that of d2-stepmerge."""
    start: str = "standard"


METHODS = {
    "diffu-grpo": Method("--method=diffu-grpo", 220, 4e-4),
    # Masking a bare prompt hides given digits, so the baseline also runs without it.
    "diffu-grpo-clean-prompt": Method("--method=diffu-grpo --prompt_mask_rate=0", 240, 8e-4),
    "d2-stepmerge": Method(f"--method=d2-stepmerge --segments={T}", 200, 8e-4),
    "mask-aware": Method(f"--method=mask-aware --segments={T}", 155, 1.6e-3),
    "espo": Method("--method=espo", 115, 2e-4),
    "d2-anyorder": Method("--method=d2-anyorder", 235, 8e-4, start="any-order"),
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
    with locked(settings.output_dir):
        compare_methods(settings)


def compare_methods(settings: TrialSettings) -> None:
    task = load_task(TaskSettings(task="sudoku", bare_prompt=True, data_dir=settings.data_dir))
    folder = settings.output_dir
    runs: list[dict[str, Any]] = []
    for seed in settings.seeds:
        runs += [{"run": str(start.relative_to(folder))} for start in train_starts(task, folder, seed)]
        runs += [improve(name, seed, settings) for name in METHODS]
    for row in runs:
        grades = decode(task, folder, row["run"], "test", steps=T)[1].grades
        row |= task.summarize(grades) | {"solved": [grade["correct"] for grade in grades]}
    errors = likelihood_errors(*decode(task, folder, runs[0]["run"], "validation", D2_STEPS, temperature=1.0))
    write_json(folder / "results.json", {"format_version": 1, "runs": runs, "likelihood_error": errors})
    plot_reward(runs, folder)
    plot_likelihood_error(errors, folder / "stepmerge_error.png")
    Table.of([table_row(name, runs) for name in METHODS]).show()


def table_row(name: str, runs: Runs) -> dict[str, Entry]:
    """Return a method's shares solved by seed, and its paired changes with their 95% intervals."""
    solved = {row["run"]: row["solved"] for row in runs}
    rows = [row for row in runs if row.get("method") == name]
    before = [solved[row["start"]] for row in rows]
    after = [row["solved"] for row in rows]
    baseline = [row["solved"] for row in runs if row.get("method") == "d2-stepmerge"]
    is_rival = name != "d2-stepmerge" and METHODS[name].start == "standard"
    return {
        "Test set": name,
        "Start": " / ".join(f"{100 * fmean(grades):.1f}" for grades in before),
        "After RL": " / ".join(f"{100 * fmean(grades):.1f}" for grades in after),
        "Gain": interval(crossed_share_change(before, after), 100),
        "Over d2-stepmerge": interval(crossed_share_change(baseline, after), 100) if is_rival else "",
        "Passes": number(fmean(row["forward_passes"] for row in rows), style=",.0f"),
        "CPU seconds": number(fmean(row["cpu_seconds"] for row in rows), style=",.0f"),
    }


def train(command: Callable[[Any], Path], kind: Any, flags: str, **paths: Path) -> Path:
    """Run a training command whose settings are of this `kind`, or resume it if its folder has begun."""
    settings = parse(kind, [*flags.split(), *as_arguments(paths)], "rainbow")
    return train_or_resume(command, settings, "The trial")


def train_starts(task: Task, folder: Path, seed: int) -> list[Path]:
    """Train a seed's standard model, and its any-order descendant."""
    base = folder / "random"
    data = folder / "solved.jsonl"
    if not base.exists():
        items = task.items("train")[:PUZZLES]
        write_jsonl(data, ({"prompt": puzzle_of(item), "response": task.solution(item)} for item in items))
        with atomic(base) as scratch, torch.random.fork_rng([]):
            scratch.mkdir()
            write_description(scratch, [], SIZES | {"rope_theta": 100.0}, TEMPLATE)
            spec = read_spec(ModelSettings(model_path=str(scratch)))
            assert spec.architecture
            torch.manual_seed(0)
            write_weights(DiffusionLM(spec, Backbone(spec.architecture)), scratch)
    standard = folder / f"seed{seed}" / "standard"
    any_order = standard.with_name("any-order")
    flags = f"{TUNING} --seed={seed} {STANDARD}"
    train(sft.run, SFTSettings, flags, data=data, model_path=base, output_dir=standard)
    flags = f"{TUNING} --seed={seed} {ANY_ORDER}"
    train(any_order_sft.run, AnyOrderSFTSettings, flags, data=data, lora_path=standard, output_dir=any_order)
    return [standard, any_order]


def improve(name: str, seed: int, settings: TrialSettings) -> dict[str, Any]:
    """Train one method on top of its start, and return the run's place and cost."""
    method = METHODS[name]
    row = {"run": f"seed{seed}/{name}", "start": f"seed{seed}/{method.start}", "method": name}
    output = settings.output_dir / row["run"]
    timing = output.with_suffix(".json")
    if not timing.exists():
        flags = f"{method.flags} --max_steps={method.steps} --learning_rate={method.learning_rate} --seed={seed} {RL}"
        began = time.process_time()
        start = output.with_name(method.start)
        train(rl.run, RLSettings, flags, lora_path=start, data_dir=settings.data_dir, output_dir=output)
        write_json(timing, {"cpu_seconds": round(time.process_time() - began)})
    return row | {"forward_passes": read_metrics(output)[-1]["forward_passes"]} | read_json(timing)


def decode(
    task: Task, folder: Path, name: str, split: Split, steps: int, temperature: float = 0
) -> tuple[Model, Cell]:
    model = Model.read(ModelSettings(lora_path=str(folder / name), device="cpu"), label=name)
    sampler = SamplerSettings(gen_length=CANVAS, steps=steps, temperature=temperature, batch_size=128)
    questions = Questions.of_split(task, split, None, model.spec)
    return model, evaluate(model, questions, [Decoding(sampler)], AnswerStore(folder / ANSWERS, None))[0]


@torch.no_grad()
def likelihood_errors(model: Model, cell: Cell) -> dict[int, float]:
    """Return for each N the mean distance per token between StepMerge's log-probability and the sampler's."""
    canvases = [answer.canvas for answer in cell.generations]
    steps = [answer.reveal_step for answer in cell.generations]
    rows = Trajectories.of(cell.questions.prompts, canvases, steps)
    exact = torch.tensor([answer.log_probs for answer in cell.generations])
    c = completion_mask(rows.x, model.spec.tokens.stops, model.spec.tokens.free)
    errors = dict.fromkeys(range(1, D2_STEPS + 1), 0.0)
    for N in errors:
        estimator = StepMerge(1.0, D2_STEPS, N)
        for passes in estimator.passes(rows, c).split(128):
            slots, log_probs = estimator.log_probs(model.load(), rows, c, passes)
            errors[N] += float((log_probs - exact[slots]).abs().sum() / c.sum())
    return errors


def plot_reward(runs: Runs, folder: Path) -> None:
    """Draw a line for each method: the mean of its seeds."""
    with figure(folder / "rl_reward.png", 9, 3.8) as canvas:
        training, validation = canvas.subplots(1, 2, sharex=True)
        for index, name in enumerate(METHODS):
            logs = [read_metrics(folder / row["run"]) for row in runs if row.get("method") == name]
            means = DataFrame(chain(*logs)).groupby("step").mean(numeric_only=True)
            smooth = means.rolling(SMOOTHING).mean()
            training.plot(smooth["forward_passes"], smooth["reward"], **line_style(index), markevery=[-1])
            validated = means.dropna(subset="val_accuracy")
            validation.plot(validated["forward_passes"], validated["val_accuracy"], **line_style(index))
        training.set_title(f"Training reward (mean of {SMOOTHING} steps)")
        validation.set_title("Validation puzzles solved")
        validation.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (training, validation):
            axes.set_xlabel("forward passes, of one sequence each")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        legend(canvas, validation.get_lines(), list(METHODS))


def plot_likelihood_error(errors: Mapping[int, float], path: Path) -> None:
    with figure(path, 5.5, 3.2) as canvas:
        axes = canvas.subplots()
        axes.plot(list(errors), list(errors.values()), **line_style(1), clip_on=False)
        axes.set(title="StepMerge's error in log-probability", xticks=list(errors), ylim=0)
        axes.set(xlabel="segments N", ylabel="mean absolute error (nats a token)")


if __name__ == "__main__":
    run(parse(TrialSettings, sys.argv[1:], "python -m rainbow_padding.eval.rl_trial"))
