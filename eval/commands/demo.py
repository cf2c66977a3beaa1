"""The `demo` command: two runs that differ in their padding alone, on canvases of growing length."""

import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from shlex import join

import torch

from rainbow_padding.console import say
from rainbow_padding.data.padding import PAPER_PAD_NUM
from rainbow_padding.eval.commands.sweep import Sweep
from rainbow_padding.eval.settings import EMBEDDED_BATCH_SIZE, DemoSettings, SweepSettings
from rainbow_padding.files import write_json
from rainbow_padding.flags import override
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.settings import EMBEDDED

EOS_LABEL = "<eos> padding"
RAINBOW_LABEL = "Rainbow Padding"
RESULTS_FILE = "results.json"
RESULT_KEYS = ("pad_num", "gen_length", "accuracy", "mean_length", "n")
REMARK = (
    "Both runs share the base model, the data, the seed and the steps; one pads with <eos>, the other "
    f"with a cycle of {PAPER_PAD_NUM} tokens. Model and task are a miniature, built to show the effect."
)


def run(settings: DemoSettings) -> None:
    folder = settings.output_dir.expanduser()
    processes = Processes("auto")
    eos = _training(settings, folder, pad_num=0)
    rainbow = _training(settings, folder, PAPER_PAD_NUM)
    flags = {"gen_lengths": settings.gen_lengths, "limit": settings.limit, "batch_size": EMBEDDED_BATCH_SIZE}
    scoring = override(SweepSettings(output_dir=folder), flags)
    Sweep(scoring)  # a canvas that does not fit shows before the training

    with processes.owning(folder):
        second_run = partial(_tune_and_answer, rainbow, RAINBOW_LABEL, scoring)
        with _on_spare_cores(second_run, processes) as is_parallel:
            meanwhile = f", and in a second process with {RAINBOW_LABEL}" if is_parallel else ""
            say(f"\n[1/3] Tuning with {EOS_LABEL}{meanwhile}")
            _tune_and_answer(eos, EOS_LABEL, scoring)
            say(f"\n[2/3] {'Waiting for' if is_parallel else 'Tuning with'} {RAINBOW_LABEL}")
        second_run()

        say("\n[3/3] Comparing their answers to test prompts that training never saw")
        runs = [str(eos.training.output_dir), str(rainbow.training.output_dir)]
        sweep = Sweep(override(scoring, {"runs": runs, "labels": [EOS_LABEL, RAINBOW_LABEL]}))
        results = sweep.run(processes, f"{RAINBOW_LABEL} against {EOS_LABEL}", REMARK)
        summaries = [cell.summary() for cell in results.cells]
        rows = [{key: summary[key] for key in RESULT_KEYS} for summary in summaries]
        processes.on_first(partial(write_json, folder / RESULTS_FILE, rows))
    say(f"To see why the two differ: rainbow diagnose --runs {join(runs)}")


def _training(settings: DemoSettings, folder: Path, pad_num: int) -> SFTSettings:
    """Return the recipe of `sft`. Another seed or step count gets a run folder of its own."""
    recipe = SFTSettings.recipe(EMBEDDED)
    given = {"seed": settings.seed, "max_steps": settings.max_steps}
    varied = override(recipe, {name: value for name, value in given.items() if value is not None})
    name = run_name(f"pad{pad_num}", varied, recipe)
    return override(varied, {"pad_num": pad_num, "output_dir": folder / name})


def _tune_and_answer(training: SFTSettings, label: str, scoring: SweepSettings) -> None:
    """Train a run and decode its answers, unless the folder has them already."""
    folder = train_or_resume(sft.run, training, "The demo")
    Sweep(override(scoring, {"runs": [str(folder)], "labels": [label]})).evaluate(Processes("auto"))


@contextmanager
def _on_spare_cores(work: Callable[[], None], processes: Processes) -> Iterator[bool]:
    """Give half of the CPU's threads to a process that does `work`. Yield whether there was room for one.

    The miniature's tensors are too small to keep several threads busy. Whatever that process leaves undone, the
    caller does afterwards, and so meets and reports the same errors.
    """
    threads = torch.get_num_threads()
    if threads < 2 or processes.count > 1 or torch.cuda.is_available():
        yield False
        return
    child = multiprocessing.get_context("spawn").Process(target=_in_child, args=(work, threads // 2))
    child.start()
    torch.set_num_threads(threads - threads // 2)
    try:
        yield True
        child.join()
    finally:
        torch.set_num_threads(threads)
        child.terminate()  # it saves a checkpoint first
        child.join()


def _in_child(work: Callable[[], None], threads: int) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    sys.stdout = sys.stderr = io.StringIO()
    work()
