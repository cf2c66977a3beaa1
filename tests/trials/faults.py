"""Fault trials on real processes. Run: PYTHONPATH=tests python -m trials.faults

Each fault must end in a clear message or in a resume that matches the unbroken run, and must not cost the last
good checkpoint.
"""

import argparse
import random
import resource
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rainbow_padding.cli import main
from rainbow_padding.method.train import run_folder
from trials.forks import PATIENCE, Fork, command, two_ranks
from trials.small_runs import arguments, assert_same_run

KEPT = 2


class Trials:
    def __init__(self, name, folder):
        self.name = name
        self.folder = folder
        self.unbroken = folder / "unbroken"
        command(folder, *self.flags(self.unbroken)).finish()

    def flags(self, run, **changes):
        """The same command line starts a run and resumes it, as in a job that is requeued."""
        resume = {"resume_dir": run} if (run / "run.json").exists() else {}
        return arguments(self.name, self.folder, run, save_steps=1, keep_checkpoints=KEPT, **resume | changes)

    def complete(self, run, tolerance=0.0):
        printed = command(self.folder, *self.flags(run)).finish()
        assert_same_run(run, self.unbroken, tolerance)
        assert not [*run.rglob("*.partial")]
        return printed

    def kills(self, count, seed=0):
        """SIGKILL at a random moment; every third time, as soon as a checkpoint is being written."""
        draw = random.Random(seed)
        runs = 0
        killed = 0
        in_save = 0
        while killed < count:
            run = self.folder / f"killed-{runs}"
            before = last_good_step(run)
            job = command(self.folder, *self.flags(run))
            scratch = f"checkpoints/.step-*.{job.process.pid}.partial"
            if killed % 3 == 0:
                wait(job, lambda: any(run.glob(scratch)))  # noqa: B023
            else:
                work_for(job, draw.uniform(0, 0.6))
            job.kill()
            assert last_good_step(run) >= before
            if job.process.exitcode == -signal.SIGKILL:
                killed = killed + 1
                in_save = in_save + any(run.glob(scratch))
            if job.process.exitcode != -signal.SIGKILL or killed == count:
                assert job.process.exitcode in (0, -signal.SIGKILL), job.log.read_text()
                self.complete(run)
                runs += 1
        return f"{killed} kills in {runs} runs, {in_save} of them while a checkpoint was half written"

    def one_of_two_ranks_killed(self, victim=1):
        run = self.folder / f"rank-{victim}"
        ranks = two_ranks(self.folder, main, self.flags(run))
        wait(ranks[0], lambda: run_folder.list_checkpoints(run))
        ranks[victim].kill()
        assert "Another process of this job has stopped" in ranks[1 - victim].finish(2)
        assert last_good_step(run) >= 1
        self.complete(run, tolerance=1e-4)

    def first_of_two_ranks_killed(self):
        self.one_of_two_ranks_killed(victim=0)

    def full_disk(self):
        """The kernel refuses to write the larger part of the next checkpoint."""
        run = self.folder / "full"
        command(self.folder, *self.flags(run, max_steps=3)).finish()
        limit = (run_folder.list_checkpoints(run)[-1] / run_folder.STATE_FILE).stat().st_size // 2
        assert "disk is full" in Fork(self.folder, _with_limit, limit, self.flags(run)).finish(2)
        assert last_good_step(run) == 3 and not [*run.rglob("*.partial")]
        self.complete(run)

    def truncated_checkpoint(self):
        run = self.folder / "truncated"
        command(self.folder, *self.flags(run, max_steps=4)).finish()
        state = run_folder.list_checkpoints(run)[-1] / run_folder.STATE_FILE
        state.write_bytes(state.read_bytes()[:-1])
        printed = self.complete(run)
        assert "Skipping the damaged checkpoint" in printed and "from step 3" in printed

    def second_run(self):
        run = self.folder / "contested"
        first = command(self.folder, *self.flags(run), name="first")
        wait(first, lambda: run_folder.list_checkpoints(run))
        paused = psutil.Process(first.process.pid)
        paused.suspend()
        try:
            assert "Another job is writing" in command(self.folder, *self.flags(run)).finish(2)
        finally:
            paused.resume()
        first.finish()
        assert_same_run(run, self.unbroken)
        assert [path.name for path in run_folder.list_checkpoints(run)] == ["step-000004", "step-000005"]


FAULTS = (
    "one_of_two_ranks_killed",
    "first_of_two_ranks_killed",
    "full_disk",
    "truncated_checkpoint",
    "second_run",
)


def last_good_step(run):
    saved = run_folder.list_checkpoints(run)
    assert not any(map(run_folder.find_damage, saved))
    return run_folder.step_of(saved[-1]) if saved else 0


def wait(job, condition):
    deadline = time.monotonic() + PATIENCE
    while job.process.is_alive() and not condition():
        assert time.monotonic() < deadline, job.log.read_text()
        time.sleep(0.001)


def work_for(job, seconds):
    """Wait for an amount of the job's CPU time, which a busy machine does not stretch."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(job.process.pid)
        wait(job, lambda: sum(process.cpu_times()[:2]) >= seconds)


def _with_limit(size, flags):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    main(flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in ("sft", "rl"):
        with tempfile.TemporaryDirectory() as folder:
            trials = Trials(name, Path(folder))
            for fault in FAULTS:
                getattr(trials, fault)()
                print(f"{name}: passed {fault.replace('_', ' ')}", flush=True)
            print(f"{name}: passed {trials.kills(options.kills, options.seed)}", flush=True)
