"""The `study` command: train and score each run of a plan, sharing the work with other copies of itself."""

from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from rainbow_padding.budget import BUDGET
from rainbow_padding.console import counted, inform, say
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work, announce
from rainbow_padding.errors import require
from rainbow_padding.eval.commands.study.plan import ArmRun, Job, StudyPlan
from rainbow_padding.eval.commands.study.report import RESULT_FILE, Cells, publish, summarise
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import evaluate, plan_evaluation, work_of
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.files import LOCK_FILE
from rainbow_padding.flags import override
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.cost import LARGER_BATCH
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.identity import model_identity
from rainbow_padding.models.record import STARTING_ADAPTER, read_run
from rainbow_padding.models.spec import ModelSpec

_FIX = "Choose another --output_dir, or move it away with all that was made of it."


def run(settings: StudySettings) -> None:
    processes = Processes(settings.model.device)
    plan = StudyPlan(settings)
    decodings = [decoding for job in plan.jobs for decoding in job.decodings]
    say(plan.grid.title)
    say(f"{counted(len(plan.runs), 'run')} and {counted(len(decodings), 'cell')}, in {plan.folder}.")
    if plan.models:
        say(f"Not trained by the study: {', '.join(plan.models)}.")
    for arm_run in plan.runs:
        _check_stored(arm_run, arm_run.model.spec)
    if BUDGET.get():
        _price(plan)
        return
    if not settings.train_only:  # each run announces its training itself, once it has read its data
        work = sum((work_of(job.model, job.questions, job.decodings) for job in plan.jobs), Work())
        exact = (MORE_PROCESSES, "a copy of this command on each GPU", LARGER_BATCH)
        inexact = ("fewer --seeds, --arms or --gen_lengths", "--limit", "--tokens_per_step 2")
        announce(f"besides the training, {work}", work.tokens, Shortcuts(exact, inexact))
    if settings.dry_run:
        say("\n".join(f"{arm_run.label}: {arm_run.command_line}" for arm_run in plan.runs))
        return
    report_folder = plan.folder / Path(settings.grid).stem
    processes.on_first(partial(prepare_folder, report_folder, RESULT_FILE))
    cells = train_and_evaluate(plan, processes)
    if settings.train_only:
        say("\nEvery run is trained. Leave out --train_only to score them.")
    else:
        processes.on_first(partial(_write_results, plan, cells, report_folder))


def train_and_evaluate(plan: StudyPlan, processes: Processes) -> Cells:
    store = AnswerStore(plan.folder / ANSWERS, processes)
    cells: Cells = {}
    for place, job in enumerate(lock_in_turn(plan.jobs, processes), start=1):
        say(f"\n[{place}/{len(plan.jobs)}] {job.label}")
        if isinstance(job, ArmRun):
            train_or_resume(_train, job.settings, "The study")
        if not plan.settings.train_only:
            model = job.model
            if isinstance(job, ArmRun):
                model = Model.read(replace(job.settings.model, lora_path=str(job.folder)), label=job.label)
            for cell in evaluate(model, job.questions, job.decodings, store):
                cells[job.arm, job.seed, cell.description["decoding"], cell.description["gen_length"]] = cell
            model.unload()
    return cells


def _train(settings: SFTSettings | RLSettings) -> Path:
    return sft.run(settings) if isinstance(settings, SFTSettings) else rl.run(settings)


def _price(plan: StudyPlan) -> None:
    """Add every job to the budget. A parent is not trained yet, so the model that it starts from stands in."""
    for job in {job.folder: job for job in plan.runs}.values():
        inform(f"{job.label}:")
        with redirect_stdout(None):  # a table for each run would bury the estimate
            _train(override(job.settings, {"dry_run": True, "lora_path": job.model.settings.lora_path}))
    for scored in [] if plan.settings.train_only else plan.jobs:
        plan_evaluation(replace(scored.model, label=scored.label), scored.questions, scored.decodings)


def lock_in_turn(runs: Sequence[Job], processes: Processes) -> Iterator[Job]:
    """Yield each run after its parent, holding its lock. Those that another copy is busy with are put off."""
    pending = list(runs)
    while pending:
        unfinished = {arm_run.folder for arm_run in pending}
        ready = [arm_run for arm_run in pending if arm_run.parent not in unfinished]
        for attempt, arm_run in enumerate([*ready, ready[0]]):
            lock = FileLock(arm_run.folder.with_name(f".{arm_run.folder.name}.lock"))
            if must_wait := attempt == len(ready):
                say(f"Waiting for another copy of the study to finish {arm_run.label}.")
            if processes.on_first(partial(_acquire, lock, must_wait)):
                break
        try:
            yield arm_run
        finally:
            lock.release()
        pending.remove(arm_run)


def _acquire(lock: FileLock, blocking: bool) -> bool:
    with suppress(Timeout):
        lock.acquire(blocking=blocking)
    return lock.is_locked


def _write_results(plan: StudyPlan, cells: Cells, report_folder: Path) -> None:
    if plan.perplexity_model:
        plan.perplexity_model.rate(list(cells.values()))
    for cell in cells.values():
        cell.save(plan.folder)
    with FileLock(report_folder / LOCK_FILE):  # the copies write their reports in turn
        publish(report_folder, summarise(plan, cells), cells)


def _check_stored(arm_run: ArmRun, start: ModelSpec) -> None:
    """Refuse what `--resume_dir` would allow: another budget, or a --lora_path that has since changed."""
    require_same_budget(arm_run.folder, arm_run.settings.training, arm_run.label)
    if read_run(arm_run.folder) and start.adapter and not arm_run.parent:
        copy = replace(start, adapter=arm_run.folder / STARTING_ADAPTER)
        cause = f"{arm_run.folder} ({arm_run.label}) started from other contents of --lora_path."
        require(model_identity(copy) == model_identity(start), f"{cause} {_FIX}")


def require_same_budget(folder: Path, planned: TrainingSettings, label: str) -> None:
    stored = read_run(folder).get("settings", vars(planned))
    for name in ("epochs", "max_steps"):
        cause = f"{folder} ({label}) was trained with --{name} {stored[name]}, not as this study asks."
        require(stored[name] == getattr(planned, name), f"{cause} {_FIX}")
