"""A diagnosis's tables, two figures and page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.legend_handler import HandlerTuple
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rainbow_padding.console import RAINBOW, counted
from rainbow_padding.eval.commands.diagnose.analyses import EARLY_STEPS, PAPER_PAD_NUMS
from rainbow_padding.eval.report import page, plots
from rainbow_padding.eval.report.page import Result, Section, clip
from rainbow_padding.eval.report.tables import Table, interval, number, percent
from rainbow_padding.eval.scoring.answers import text_length

SCOPE = "This judges length alone: a long answer may still be wrong. To score answers, use sweep --task."
REVEAL_FILE, ANALYSES_FILE = "reveal.png", "analyses.png"
_MASKED = np.array(to_rgb("#f2f2f5"))
_PADS = [0.4 + 0.6 * np.array(to_rgb(colour)) for colour in RAINBOW]  # paler, so that <eos> stands out
_KINDS = {"c": np.array(to_rgb("#22304a")), "e": np.array(to_rgb("#d92b32"))}
_KINDS |= {str(place): colour for place, colour in enumerate(_PADS)}
_ANALYSES = (
    "Prior: how likely <eos> is at each slot before anything is revealed. Near 1, it outranks all content.",
    "Cascade: how likely <eos> becomes in the middle of the answer once a single <eos> stands k slots to the "
    "right. Above the dotted line, each <eos> draws the next one further left.",
    "Early share: the share of <eos> among the tokens revealed in the first half of the steps.",
    f"Choice of K: the confidence of content in the first {EARLY_STEPS} steps that reveal any. A pad of "
    "unknown phase has probability 1/K, so content to the left of a dashed line would wait for the pads.",
)


def publish(folder: Path, result: Result) -> None:
    """Print the table, and write the figures and the page."""
    runs = result["runs"]
    shown, canvases = typical_prompt(runs[0]), canvas_table(runs)
    subject = f"{counted(runs[0]['canvases'][0]['n'], 'prompt')} ({result['prompts']})"
    canvases.show(f"{subject}, ± one standard error")
    plot_reveals(folder / REVEAL_FILE, runs, shown)
    plot_analyses(folder / ANALYSES_FILE, runs)
    reveal_notes = (
        "Each line of a picture is the canvas after one step. The prompt is the one with the median "
        f"change in length under {runs[0]['run']}:",
        clip(runs[0]["canvases"][0]["items"][shown]["prompt"]),
    )
    samples = [
        (f"{run['run']}, canvas {canvas['gen_length']}", page.answer_table(canvas["items"]))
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
        Section("Settings", tables=[page.model_table(runs)]),
    ]
    page.write_report(folder, "Overflow diagnosis", [*map(verdict_line, runs), SCOPE], sections)


def verdict_line(run: Result) -> str:
    advice = " To cure that from prompts alone, use rainbow repair." if run["verdict"] == "overflow" else ""
    return f"{run['verdict'].upper()} ({run['run']}): {run['reason']}.{advice}"


def canvas_table(runs: Sequence[Result]) -> Table:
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
    return Table.of(rows, name="lengths")


def _changes(runs: Sequence[Result]) -> Table:
    rows = [[run["run"], interval(run["length_change"])] for run in runs]
    return Table(["Run", "Change in length, shortest to longest canvas (95% interval)"], rows, name="changes")


def _pad_table(runs: Sequence[Result]) -> Table:
    counts = list(map(str, PAPER_PAD_NUMS[1:]))
    rows = [
        [run["run"], *(percent(run["choice_of_k"]["share_below"].get(K)) for K in counts)] for run in runs
    ]
    return Table(["Run", *(f"Content below 1/{K}, %" for K in counts)], rows, name="choice_of_k")


def typical_prompt(run: Result) -> int:
    """The prompt whose change in length, from the shortest canvas to the longest, is the median."""
    short, long = (run["canvases"][end]["items"] for end in (0, -1))
    order = sorted(range(len(short)), key=lambda index: text_length(long[index]) - text_length(short[index]))
    return order[(len(order) - 1) // 2]


def plot_reveals(path: Path, runs: Sequence[Result], prompt: int) -> None:
    """One prompt's canvas as it fills from top to bottom, for each run on its shortest and longest canvas."""
    short, long = (runs[0]["canvases"][end]["gen_length"] for end in (0, -1))
    ratio = min(long / short, 2.0)
    with plots.figure(path, 10, 0.5 + 2.9 * len(runs)) as figure:
        for part, run in zip(figure.subfigures(len(runs), squeeze=False)[:, 0], runs, strict=True):
            title = f"{plots.one_line(run['run'], 70)}: {run['verdict']}"
            part.suptitle(title, x=0.005, ha="left", size=13, weight="bold")
            panels = part.subplots(1, 2, width_ratios=[1, ratio])
            for axes, end, share in zip(panels, (0, -1), (1, ratio), strict=True):
                _reveal(axes, run["canvases"][end], prompt, characters=int(125 * share / (1 + ratio)))
            panels[0].set_ylabel("Step")
        keys: dict[str, Any] = {
            "still masked": Patch(facecolor=tuple(_MASKED), edgecolor=plots.GREY, linewidth=0.5),
            "content": Patch(color=tuple(_KINDS["c"])),
            "<eos>": Patch(color=tuple(_KINDS["e"])),
            "pads": tuple(Patch(color=tuple(colour)) for colour in _PADS),
        }
        handlers = {tuple: HandlerTuple(ndivide=None, pad=0)}
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), handler_map=handlers)


def _reveal(axes: Axes, canvas: Result, prompt: int, characters: int) -> None:
    item, slots, steps = canvas["items"][prompt], canvas["gen_length"], canvas["steps"]
    colours = np.array([_KINDS[kind] for kind in item["kinds"]])
    is_revealed = np.arange(steps)[:, None] >= np.array(item["reveal_step"])
    picture = np.where(is_revealed[..., None], colours, _MASKED)
    axes.imshow(picture, aspect="auto", interpolation="nearest", extent=(0, slots, steps, 0))
    axes.set_title(f"Canvas of {slots} slots, answer of {item['length']:,}", weight="normal", size=10.5)
    text = plots.one_line(item["text"], characters)
    axes.set_xlabel(f"“{text}”" if text else "(empty)", loc="left", size=9, style="italic")
    axes.set_xticks(sorted({slots * quarter // 4 for quarter in range(5)}))
    axes.set_yticks(sorted({0, steps // 2, steps}))
    axes.grid(False)
    axes.spines[:].set_visible(False)


def plot_analyses(path: Path, runs: Sequence[Result]) -> None:
    with plots.figure(path, 10, 7) as figure:
        (prior, cascade), (early, choice) = panels = figure.subplots(2, 2)
        styles = [plots.line_style(index) for index in range(len(runs))]
        for run, style in zip(runs, styles, strict=True):
            canvases, colour, percentiles = run["canvases"], style["color"], run["choice_of_k"]["percentiles"]
            prior.plot(canvases[-1]["prior"], color=colour)
            cascade.plot(run["cascade"]["k"], run["cascade"]["p_eos"], **style)
            cascade.axhline(run["cascade"]["unconditional"], color=colour, linestyle=":", linewidth=1.2)
            early.plot([c["gen_length"] for c in canvases], [c["early_share"] for c in canvases], **style)
            choice.plot(percentiles, np.linspace(0, 1, len(percentiles)), color=colour)
        lengths = [canvas["gen_length"] for canvas in runs[0]["canvases"]]
        prior.set(title="Prior", xlabel=f"Slot of an all-mask canvas of {lengths[-1]}", ylabel="p(<eos>)")
        prior.xaxis.set_major_locator(MaxNLocator(integer=True))
        cascade.set(title="Cascade", ylabel="p(<eos>) in mid-answer")
        distances = max((run["cascade"]["k"] for run in runs), key=len)
        plots.log_axis(cascade, distances, "Distance k to one revealed <eos> (dotted: none)")
        early.set(title="Early share", ylabel="<eos> among early tokens")
        plots.log_axis(early, lengths, "Canvas length")
        choice.set(title="Choice of K", xlabel="Confidence", ylabel="Early content below it")
        choice.set_xlim(0, 1.02)
        for pad_num in PAPER_PAD_NUMS[1:]:
            choice.axvline(1 / pad_num, color=plots.GREY, linestyle="--", linewidth=1)
            choice.text(1 / pad_num + 0.006, 0.98, f"K = {pad_num}", rotation=90, va="top", size=9)
        for axes in panels.flat:
            axes.set_ylim(-0.03, 1.03)
        plots.legend(figure, [Line2D([], [], **style) for style in styles], [run["run"] for run in runs])
