"""The `study` command: train and score each run of a plan, sharing the work with other copies of itself."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout

from rainbow_padding.console import counted, duration, say
from rainbow_padding.cost import Shortcuts, announce
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.eval.commands.study.plan import ArmRun, StudyPlan
from rainbow_padding.eval.commands.study.report import RESULT_FILE, Cells, publish, summarise
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.cells import score_arm, work_of
from rainbow_padding.eval.scoring.questions import HarnessQuestions
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.sampler.cost import LARGER_BATCH
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.models.identity import model_identity
from rainbow_padding.models.record import STARTING_ADAPTER, read_run
from rainbow_padding.models.spec import ModelSpec

_SECONDS_TO_REUSE_A_RUN = 15
"""A run that takes less was found on disk, and says nothing of the pace."""


def run(settings: StudySettings) -> None:
    processes, plan = Processes(settings.model.device), StudyPlan.of(settings)
    require(
        processes.count == 1 or settings.train_only or not isinstance(plan.questions, HarnessQuestions),
        "A benchmark is scored in one process. Add --train_only here, then start `python main.py study` "
        "once for each GPU.",
    )
    count = sum(len(plan.points_of(one)) for one in plan.runs)
    say(plan.grid.title)
    say(f"{counted(len(plan.runs), 'run')} and {counted(count, 'cell')}, in {plan.folder}.")
    for one in plan.runs:
        _check_stored(one, plan.spec)
    if not settings.train_only:
        _announce_scoring(plan, settings)
    if settings.dry_run:
        for one in plan.runs:
            say(f"{one.arm}, seed {one.seed}: {one.command_line}")
        return
    report = plan.folder / Path(settings.grid).stem
    processes.on_first(partial(prepare_folder, report, RESULT_FILE))
    cells: Cells = {}
    seconds: list[float] = []
    for number, one in enumerate(claim_in_turn(plan.runs, processes), start=1):
        label = f"{one.arm}, seed {one.seed}"
        began, left = time.monotonic(), len(plan.runs) - number + 1
        pace = f" (alone, about {duration(fmean(seconds) * left)} left)" if seconds else ""
        say(f"\n[{number}/{len(plan.runs)}] {label}{pace}")
        gc.collect()  # the last model's weights may be held by a cycle
        train: Callable[[Any], Path] = sft.run if isinstance(one.settings, SFTSettings) else rl.run
        train_or_resume(train, one.settings, "The study")
        if not settings.train_only:
            arm = Arm.of(replace(one.settings.model, lora_path=str(one.folder)), label=label)
            points = plan.points_of(one)
            scored = score_arm(arm, plan.questions, list(points.values()), plan.folder, processes)
            cells |= {(one.arm, one.seed, *place): cell for place, cell in zip(points, scored, strict=True)}
        if (taken := time.monotonic() - began) > _SECONDS_TO_REUSE_A_RUN:
            seconds.append(taken)
    if settings.train_only:
        say("\nEvery run is trained. Leave out --train_only to score them.")
    else:
        if plan.judge:
            processes.on_first(partial(plan.judge.rate, [*cells.values()], plan.questions, plan.spec))
        processes.on_first(lambda: publish(report, summarise(plan, settings, cells), cells))


def _announce_scoring(plan: StudyPlan, settings: StudySettings) -> None:
    """Each run announces its own training, once it has read its data."""
    samplers = [point.sampler for one in plan.runs for point in plan.points_of(one).values()]
    base = Arm("", settings.model, plan.spec, Padding.for_decoding(plan.spec))
    exact = "a copy of this command on each GPU", LARGER_BATCH
    inexact = "fewer --seeds, --arms or --gen_lengths", "--limit", "--tokens_per_step 2"
    work = work_of(base, plan.questions, samplers)
    announce(f"besides the training, {work}", work.tokens, Shortcuts(exact, inexact))


def claim_in_turn(runs: Sequence[ArmRun], processes: Processes) -> Iterator[ArmRun]:
    """Yield each run after its parent, holding its lock. Those that another copy is busy with are put off."""
    pending, done = list(runs), set()
    while pending:
        ready = [one for one in pending if one.parent is None or one.parent in done]
        for one, waits in [*((one, False) for one in ready), (ready[0], True)]:
            lock = FileLock(one.folder.with_name(f".{one.folder.name}.lock"))
            if waits:
                say(f"Waiting for another copy of the study to finish {one.arm}, seed {one.seed}.")
            if processes.on_first(partial(_acquire, lock, waits)):
                break
        try:
            yield one
        finally:
            lock.release()
        pending.remove(one)
        done.add(one.folder)


def _acquire(lock: FileLock, waits: bool) -> bool:
    try:
        lock.acquire(blocking=waits)
    except Timeout:
        return False
    return True


def _check_stored(one: ArmRun, start: ModelSpec) -> None:
    """Refuse what `--resume_dir` would allow: another budget, or a --lora_path that has since changed."""
    if not (record := read_run(one.folder)):
        return
    what = f"{one.folder} ({one.arm}, seed {one.seed})"
    fix = "Move it away to train the arm anew, or choose another --output_dir."
    for name in ("epochs", "max_steps"):
        found, planned = record["settings"][name], getattr(one.settings.training, name)
        require(found == planned, f"{what} was trained on with --{name} {found}, outside the study. {fix}")
    if start.adapter and not one.parent:
        then, now = (
            model_identity(replace(start, adapter=one.folder / STARTING_ADAPTER)),
            model_identity(start),
        )
        require(then == now, f"{what} started from other contents of --lora_path. {fix}")
