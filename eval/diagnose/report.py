"""A diagnosis's tables and page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rainbow_padding.eval.diagnose.analyses import EARLY_STEPS, PAPER_PAD_NUMS
from rainbow_padding.eval.diagnose.plots import plot_analyses, plot_reveals, typical_prompt
from rainbow_padding.eval.report.page import Section, Table, clip, interval, number, percent, write_report
from rainbow_padding.eval.sweep_report import answer_table, model_table

REVEAL_FILE, ANALYSES_FILE = "reveal.png", "analyses.png"
Row = Mapping[str, Any]

_ANALYSES = (
    "Prior: how likely <eos> is at each slot before anything is revealed. Near 1, it outranks all content.",
    "Cascade: how likely <eos> becomes in the middle of the answer once a single <eos> stands k slots to the "
    "right. Above the dotted line, each <eos> draws the next one further left.",
    "Early share: the share of <eos> among the tokens revealed in the first half of the steps.",
    f"Choice of K: the confidence of content in the first {EARLY_STEPS} steps that reveal any. A pad of "
    "unknown phase has probability 1/K, so content to the left of a dashed line would wait for the pads.",
)


def publish(folder: Path, result: Row) -> None:
    """Print the table, and write the figures and the page."""
    runs = result["runs"]
    shown, canvases = typical_prompt(runs[0]), canvas_table(runs)
    subject = f"{runs[0]['canvases'][0]['n']:,} prompts ({result['prompts']})"
    canvases.show(f"{subject}, ± one standard error")
    plot_reveals(folder / REVEAL_FILE, runs, shown)
    plot_analyses(folder / ANALYSES_FILE, runs)
    reveal_notes = (
        "Each line of a picture is the canvas after one step. The prompt is the one with the median "
        f"change in length under {runs[0]['run']}:",
        clip(runs[0]["canvases"][0]["items"][shown]["prompt"]),
    )
    samples = [
        (f"{run['run']}, canvas {canvas['gen_length']}", answer_table(canvas["items"]))
        for run in runs
        for canvas in run["canvases"]
    ]
    sections = [
        Section("Which slot was revealed when", reveal_notes, folder / REVEAL_FILE),
        Section(
            "Length against canvas",
            [f"{subject}; ± is one standard error."],
            tables=[canvases, _changes(runs)],
        ),
        Section("The paper's analyses", _ANALYSES, folder / ANALYSES_FILE, [_pad_table(runs)]),
        Section("Answers", ["The first few on each canvas. diagnose.json has them all."], folded=samples),
        Section("Settings", tables=[model_table(runs)]),
    ]
    write_report(folder, "Overflow diagnosis", list(map(verdict_line, runs)), sections)


def verdict_line(run: Row) -> str:
    return f"{run['verdict'].upper()} ({run['run']}): {run['reason']}."


def canvas_table(runs: Sequence[Row]) -> Table:
    rows = [
        {
            "Run": run["run"],
            "Canvas": str(canvas["gen_length"]),
            "Length": number(canvas["mean_length"], canvas["mean_length_stderr"]),
            "Empty %": percent(canvas["empty_share"]),
            "Cut off %": percent(canvas["out_of_canvas_share"]),
            "Early <eos> %": percent(canvas["early_share"]),
            "Last slot <eos> %": percent(canvas["prior"][-1]),
        }
        for run in runs
        for canvas in run["canvases"]
    ]
    return Table.of(rows)


def _changes(runs: Sequence[Row]) -> Table:
    rows = [[run["run"], interval(run["length_change"])] for run in runs]
    return Table(["Run", "Change in length, shortest to longest canvas (95% interval)"], rows)


def _pad_table(runs: Sequence[Row]) -> Table:
    counts = list(map(str, PAPER_PAD_NUMS[1:]))
    rows = [
        [run["run"], *(percent(run["choice_of_k"]["share_below"].get(K)) for K in counts)] for run in runs
    ]
    return Table(["Run", *(f"Content below 1/{K}, %" for K in counts)], rows)
