"""The `demo` command: two runs that differ in their padding alone, on canvases of growing length."""

from functools import partial
from pathlib import Path
from shlex import join

from rainbow_padding.console import say
from rainbow_padding.data.padding import PAPER_PAD_NUM
from rainbow_padding.eval import sweep
from rainbow_padding.eval.settings import EMBEDDED_BATCH_SIZE, DemoSettings, SweepSettings
from rainbow_padding.files import write_json
from rainbow_padding.flags import override
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.method.train.settings import run_name

ARMS = {0: "<eos> padding", PAPER_PAD_NUM: "Rainbow Padding"}
RESULTS_FILE = "results.json"
RESULT_KEYS = ("pad_num", "gen_length", "accuracy", "mean_length", "n")
REMARK = (
    "Both runs share the base model, the data, the seed and the steps; one pads with <eos>, the other "
    f"with a cycle of {PAPER_PAD_NUM} tokens. Model and task are a miniature, built to show the effect."
)


def run(settings: DemoSettings) -> None:
    folder, processes = settings.output_dir.expanduser(), Processes("auto")
    trainings = [_training(settings, folder, pad_num) for pad_num in ARMS]
    flags = {"gen_lengths": settings.gen_lengths, "limit": settings.limit, "batch_size": EMBEDDED_BATCH_SIZE}
    scoring = override(SweepSettings(output_dir=folder), flags)
    sweep.Plan.of(scoring)  # a canvas that does not fit shows before the training

    runs = []
    for number, (label, training) in enumerate(zip(ARMS.values(), trainings, strict=True), start=1):
        say(f"\n[{number}/3] Tuning with {label}")
        runs.append(str(train_or_resume(sft.run, training, "The demo")))
    say("\n[3/3] Answering test prompts that training never saw")
    scoring = override(scoring, {"runs": runs, "labels": list(ARMS.values())})
    result = sweep.sweep(scoring, "Rainbow Padding against <eos> padding", REMARK)
    rows = [{key: cell[key] for key in RESULT_KEYS} for cell in result["cells"]]
    processes.on_first(partial(write_json, folder / RESULTS_FILE, rows))
    say(f"To see why the two differ: rainbow diagnose --runs {join(runs)}")


def _training(settings: DemoSettings, folder: Path, pad_num: int) -> SFTSettings:
    """The recipe of `sft`. Another seed or step count gets a run folder of its own."""
    recipe, given = SFTSettings.recipe("tiny_base"), {"seed": settings.seed, "max_steps": settings.max_steps}
    varied = override(recipe, {name: value for name, value in given.items() if value is not None})
    name = run_name(f"pad{pad_num}", varied, recipe)
    return override(varied, {"pad_num": pad_num, "output_dir": folder / name})
