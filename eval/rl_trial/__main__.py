"""python -m rainbow_padding.eval.rl_trial --data_dir DATA. What is already in --output_dir is reused."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rainbow_padding.console import show_table
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.eval.rl_trial import figures, start
from rainbow_padding.files import read_json, write_json
from rainbow_padding.flags import parse
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.grpo import completion_mask
from rainbow_padding.method.rl.objective import encode
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.train.metrics import read_metrics
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

T = start.CANVAS // 2
RL = (
    f"--task=sudoku --bare_prompt --gen_length={start.CANVAS} --steps={T} --temperature=1 "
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
    starts = start.build(task, folder / "start")
    runs = [
        improve(method, flags, starts[origin], seed, settings)
        for seed in settings.seeds
        for method, (origin, flags) in METHODS.items()
    ]
    rows: list[dict[str, Any]] = [{"run": f"start/{name}"} for name in starts] + runs
    results: list[dict[str, Any]] = [row | test(task, folder / row["run"]) for row in rows]
    errors = likelihood_errors(task, starts["standard"])
    write_json(folder / "results.json", {"format_version": 1, "runs": results, "likelihood_error": errors})
    curves = {m: [read_metrics(folder / row["run"]) for row in runs if row["method"] == m] for m in METHODS}
    figures.reward(curves, folder / "rl_reward.png")
    figures.likelihood_error(errors, folder / "stepmerge_error.png")
    shares = ("accuracy", "cell_accuracy", "parsed")
    show_table(
        ["test set", *shares, "CPU seconds"],
        [[r["run"], *(f"{r[name]:.1%}" for name in shares), str(r.get("cpu_seconds", ""))] for r in results],
    )


def improve(method: str, flags: str, origin: Path, seed: int, settings: TrialSettings) -> dict[str, Any]:
    name = f"{method}_seed{seed}"
    note = settings.output_dir / f"{name}.json"
    if not note.exists():
        began, paths = time.process_time(), (f"--lora_path={origin}", f"--data_dir={settings.data_dir}")
        start.train("rl", settings.output_dir / name, f"{RL} {flags} --seed={seed}", *paths)
        write_json(note, {"run": name, "method": method, "cpu_seconds": round(time.process_time() - began)})
    return read_json(note)


def answer(
    task: Task, adapter: Path, split: Split, temperature: float
) -> tuple[Sampler, list[list[int]], list[Generation]]:
    model = ModelSettings(lora_path=str(adapter), device="cpu")
    decoding = SamplerSettings(gen_length=start.CANVAS, steps=T, temperature=temperature, batch_size=128)
    sampler = Sampler(load_model(read_spec(model), model), decoding)
    prompts = [encode(task, sampler.encoder, item, training=False) for item in task.items(split)]
    return sampler, prompts, sampler(prompts)


def test(task: Task, adapter: Path) -> dict[str, float]:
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


if __name__ == "__main__":
    run(parse(TrialSettings, sys.argv[1:], "python -m rainbow_padding.eval.rl_trial"))
