"""A repair's tables, figure and page."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from rainbow_padding.console import counted, say
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.scores import plot_scores, score_table
from rainbow_padding.eval.report.tables import Table, interval, percent
from rainbow_padding.eval.scoring.cells import Cell, cell_label

RESULT_FILE, FIGURE_FILE = "repair.json", "repair.png"
_HARM = {
    "accuracy": "Harm is judged by accuracy on this task alone. Other skills are not tested.",
    "agreement": "Harm is judged by agreement: the overlap in words with the model's own answers in small blocks. That "
    "cannot show whether an answer is right, and it counts a good answer in other words as a loss. --task judges by "
    "accuracy.",
}
_NEXT = {
    "REPAIRED": "Use it with --lora_path {run}",
    "REGRESSED": "Do not use {run}. Check that the data is like what the model was tuned on, or try --input.",
    "NOT REPAIRED": "Try more prompts, or more steps as --sft_flags max_steps=N, in another --output_dir.",
    "NOT NEEDED": "Nothing was trained. --gen_lengths tries other canvases.",
}


def publish(folder: Path, result: Result, cells: Sequence[Cell]) -> None:
    headline, harm = f"{result['verdict']}: {result['reason']}.", _HARM[result["judged_by"]]
    subject, scores = (
        f"{counted(result['cells'][0]['n'], 'prompt')}, {result['prompts']}",
        score_table(result["cells"]),
    )
    scores.show(subject)
    plot_scores(folder / FIGURE_FILE, result["cells"])
    note = "Each canvas is decoded greedily in one block, a slot a step. Bars and ± are one standard error."
    sections = [Section("Scores", [note], folder / FIGURE_FILE, [scores])]
    if result["changes"]:
        changes = _change_table(result["changes"])
        changes.show("After against before (95% intervals)")
        say(harm)
        flags = [[name, str(value)] for name, value in result["recipe"].items()]
        recipe = Table(["Flag of sft", "Value"], flags, text_columns=2, name="recipe")
        sections += [
            Section(
                "After against before",
                [harm, "The 95% intervals cover the prompts, not the training seed."],
                tables=[changes],
            ),
            Section(
                "Training",
                [f"{counted(result['training_rows'], 'row')}, none with a prompt that is judged."],
                tables=[recipe],
            ),
        ]
    samples = [(cell_label(row), page.answer_table(answers)) for row, answers in cells]
    sections += [
        Section("Answers", ["The first few of each cell. The folder cells/ has them all."], folded=samples),
        Section("Models", tables=[page.model_table(result["cells"])]),
    ]
    advice = _NEXT[result["verdict"]].format(run=quote(str(result["run"])))
    page.write_report(folder, f"Repair: {result['verdict']}", [headline, f"{subject}.", advice], sections)
    say(f"\n{headline}\n{advice}")


def _change_table(changes: Sequence[Result]) -> Table:
    rows = [
        {
            "Measure": one["measure"],
            "Canvas": str(one["gen_length"]),
            "Before %": percent(one["before"]),
            "After %": percent(one["after"]),
            "Change, points": interval(one["change"], scale=100),
            "Harm": "yes" if one["is_harm"] else "no",
        }
        for one in sorted(changes, key=lambda one: one["measure"])
    ]
    return Table.of(rows, name="changes")
