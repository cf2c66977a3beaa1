"""Write the report of a diagnosis: diagnose.json, and its tables, two figures and page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.legend_handler import HandlerTuple
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rainbow_padding.console import RAINBOW, counted, say
from rainbow_padding.eval.commands.diagnose.analyses import EARLY_STEPS, PAPER_PAD_NUMS
from rainbow_padding.eval.core.results import cell_label, text_length
from rainbow_padding.eval.report import page, plots
from rainbow_padding.eval.report.page import Result, Section, clip
from rainbow_padding.eval.report.tables import Entry, Table, interval, number, percent
from rainbow_padding.files import write_json

SCOPE = "This judges length alone: a long answer may still be wrong. To score answers, use sweep --task."
RESULT_FILE = "diagnose.json"
_MASKED = to_rgb("#f2f2f5")
_PADS = [tuple(0.4 + 0.6 * np.array(to_rgb(colour))) for colour in RAINBOW]  # pale, so that <eos> stands out
_KINDS = {"c": to_rgb("#22304a"), "e": to_rgb("#d92b32")} | {str(i): pad for i, pad in enumerate(_PADS)}
_ANALYSES = (
    "Prior: how likely <eos> is at each slot before anything is revealed. Near 1, it outranks all content.",
    "Cascade: how likely <eos> becomes in the middle of the answer once a single <eos> stands k slots to the "
    "right. Above the dotted line, each <eos> draws the next one further left.",
    "Early share: the share of <eos> among the tokens revealed in the first half of the steps.",
    f"Choice of K: the confidence of content in the first {EARLY_STEPS} steps that reveal any. A pad of "
    "unknown phase has probability 1/K, so content to the left of a dashed line would wait for the pads.",
)


def publish(folder: Path, result: Result) -> None:
    """Write diagnose.json, the figures and the page, and print the table and the verdicts."""
    write_json(folder / RESULT_FILE, result)
    runs = result["runs"]
    canvases = [canvas for run in runs for canvas in run["canvases"]]
    subject = f"{counted(canvases[0]['n'], 'prompt')} ({result['prompts']}), ± one standard error"
    lengths = Table.of([_length_row(canvas) for canvas in canvases], name="lengths")
    lengths.show(subject)
    heading = "Change in length, shortest to longest canvas (95% interval)"
    changes = [{"Run": run["run"], heading: interval(run["length_change"])} for run in runs]
    prompt = typical_prompt(runs[0])
    plot_reveals(folder / "reveal.png", runs, prompt)
    plot_analyses(folder / "analyses.png", runs)
    reveal_notes = (
        "Each line of a picture is the canvas after one step. The prompt is the one with the median "
        f"change in length under {runs[0]['run']}:",
        clip(canvases[0]["items"][prompt]["prompt"]),
    )
    samples = [(cell_label(canvas), page.answer_table(canvas["items"])) for canvas in canvases]
    pads = Table.of([_pad_row(run) for run in runs], name="choice_of_k")
    sections = [
        Section("Which slot was revealed when", reveal_notes, folder / "reveal.png"),
        Section(
            "Length against canvas", [f"{subject}."], tables=[lengths, Table.of(changes, name="changes")]
        ),
        Section("The paper's analyses", _ANALYSES, folder / "analyses.png", [pads]),
        Section("Answers", ["The first few on each canvas. diagnose.json has them all."], folded=samples),
        Section("Settings", tables=[page.model_table(runs)]),
    ]
    verdicts = [*map(verdict_line, runs), SCOPE]
    page.write_report(folder, "Overflow diagnosis", verdicts, sections)
    say("\n".join(verdicts))


def verdict_line(run: Result) -> str:
    advice = " To cure that from prompts alone, use rainbow repair." if run["verdict"] == "overflow" else ""
    return f"{run['verdict'].upper()} ({run['run']}): {run['reason']}.{advice}"


def _length_row(canvas: Result) -> dict[str, Entry]:
    return {
        "Run": canvas["run"],
        "Canvas": canvas["gen_length"],
        "Length": number(canvas["mean_length"], canvas["mean_length_stderr"]),
        "Empty %": percent(canvas["empty_share"]),
        "Cut off %": percent(canvas["out_of_canvas_share"]),
        "Early <eos> %": percent(canvas["early_share"]),
        "Last slot <eos> %": percent(canvas["prior"][-1]),
    }


def _pad_row(run: Result) -> dict[str, Entry]:
    below = run["choice_of_k"]["share_below"]
    shares = {f"Content below 1/{K}, %": percent(below.get(str(K))) for K in PAPER_PAD_NUMS[1:]}
    return {"Run": run["run"], **shares}


def typical_prompt(run: Result) -> int:
    """Return the prompt whose change in length, from the shortest canvas to the longest, is the median."""
    short = run["canvases"][0]["items"]
    long = run["canvases"][-1]["items"]
    order = sorted(range(len(short)), key=lambda index: text_length(long[index]) - text_length(short[index]))
    return order[(len(order) - 1) // 2]


def plot_reveals(path: Path, runs: Sequence[Result], prompt: int) -> None:
    """Draw one prompt's canvas as it fills from top to bottom, for each run on its shortest and longest canvas."""
    ratio = min(runs[0]["canvases"][-1]["gen_length"] / runs[0]["canvases"][0]["gen_length"], 2.0)
    with plots.figure(path, 10, 0.5 + 2.9 * len(runs)) as figure:
        for part, run in zip(figure.subfigures(len(runs), squeeze=False)[:, 0], runs, strict=True):
            title = f"{plots.one_line(run['run'], 70)}: {run['verdict']}"
            part.suptitle(title, x=0.005, ha="left", size=13, weight="bold")
            panels = part.subplots(1, 2, width_ratios=[1, ratio])
            for axes, end, share in zip(panels, (0, -1), (1, ratio), strict=True):
                _reveal(axes, run["canvases"][end], prompt, characters=int(125 * share / (1 + ratio)))
            panels[0].set_ylabel("Step")
        keys: dict[str, Any] = {
            "still masked": Patch(facecolor=_MASKED, edgecolor=plots.GREY, linewidth=0.5),
            "content": Patch(color=_KINDS["c"]),
            "<eos>": Patch(color=_KINDS["e"]),
            "pads": tuple(Patch(color=colour) for colour in _PADS),
        }
        handlers = {tuple: HandlerTuple(ndivide=None, pad=0)}
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), handler_map=handlers)


def _reveal(axes: Axes, canvas: Result, prompt: int, characters: int) -> None:
    item = canvas["items"][prompt]
    slots = canvas["gen_length"]
    steps = canvas["steps"]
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
        (prior, cascade), (early, choice) = figure.subplots(2, 2, subplot_kw={"ylim": (-0.03, 1.03)})
        lengths = [canvas["gen_length"] for canvas in runs[0]["canvases"]]
        for index, run in enumerate(runs):
            style = plots.line_style(index)
            colour = style["color"]
            percentiles = run["choice_of_k"]["percentiles"]
            prior.plot(run["canvases"][-1]["prior"], color=colour)
            cascade.plot(run["cascade"]["k"], run["cascade"]["p_eos"], **style)
            cascade.axhline(run["cascade"]["unconditional"], color=colour, linestyle=":", linewidth=1.2)
            early.plot(lengths, [canvas["early_share"] for canvas in run["canvases"]], **style)
            choice.plot(percentiles, np.linspace(0, 1, len(percentiles)), color=colour)
        prior.set(title="Prior", xlabel=f"Slot of an all-mask canvas of {lengths[-1]}", ylabel="p(<eos>)")
        prior.xaxis.set_major_locator(MaxNLocator(integer=True))
        cascade.set(title="Cascade", ylabel="p(<eos>) in mid-answer")
        distances = max((run["cascade"]["k"] for run in runs), key=len)
        plots.log_axis(cascade, distances, "Distance k to one revealed <eos> (dotted: none)")
        early.set(title="Early share", ylabel="<eos> among early tokens")
        plots.log_axis(early, lengths, "Canvas length")
        choice.set(title="Choice of K", xlabel="Confidence", ylabel="Early content below it", xlim=(0, 1.02))
        for pad_num in PAPER_PAD_NUMS[1:]:
            choice.axvline(1 / pad_num, color=plots.GREY, linestyle="--", linewidth=1)
            choice.text(1 / pad_num + 0.006, 0.98, f"K = {pad_num}", rotation=90, va="top", size=9)
        plots.legend(figure, early.get_lines(), [run["run"] for run in runs])
