"""Write the report of a repair: repair.json, and its tables, figure and page."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from rainbow_padding.console import counted, say
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.scores import plot_scores, score_table
from rainbow_padding.eval.report.tables import Entry, Table, interval, percent
from rainbow_padding.files import write_json

RESULT_FILE = "repair.json"
_HARM = {
    "accuracy": "Harm is judged by accuracy on this task alone. Other skills are not tested.",
    "agreement": "Harm is judged by agreement: the overlap in words with the model's own answers to these prompts. "
    "That cannot show whether an answer is right, or what became of other kinds of prompt, and it counts a good answer "
    "in other words as a loss. --task judges by accuracy.",
}
_ADVICE = {
    "REPAIRED": "Use it with --lora_path {run}",
    "REGRESSED": "Do not use {run}. Give prompts or chats that are more like what the model was tuned on.",
    "NOT REPAIRED": "Try more prompts, or more steps as --sft_flags max_steps=N, in another --output_dir.",
    "NOT NEEDED": "Nothing was trained. --gen_lengths tries other canvases.",
}


def publish(folder: Path, result: Result, cells: Sequence[Cell]) -> None:
    write_json(folder / RESULT_FILE, result)
    subject = f"{counted(result['cells'][0]['n'], 'prompt')}, {result['prompts']}"
    scores = score_table(result["cells"])
    scores.show(subject)
    plot_scores(folder / "repair.png", result["cells"])
    note = "Each canvas is decoded greedily in one block, a slot a step. Bars and brackets are 95% intervals."
    sections = [Section("Scores", [note], folder / "repair.png", [scores])]
    if result["changes"]:
        changes = Table.of([_change_row(change) for change in result["changes"]], name="changes")
        changes.show("After against before (95% intervals)")
        notes = [_HARM[result["judged_by"]], "The 95% intervals cover the prompts, not the training seed."]
        say(notes[0])
        flags = [[name, page.without_folders(value)] for name, value in result["recipe"].items()]
        recipe = Table(["Flag of sft", "Value"], flags, text_columns=2, name="recipe")
        rows = f"{counted(result['training_rows'], 'row')}, none with a prompt that is judged."
        sections.append(Section("After against before", notes, tables=[changes]))
        sections.append(Section("Training", [rows], tables=[recipe]))
    samples = [(cell.label, page.answer_table(cell.rows)) for cell in cells]
    sections += [
        Section("Answers", ["The first few of each cell. The folder cells/ has them all."], folded=samples),
        Section("Models", tables=[page.model_table(result["cells"])]),
    ]
    headline = f"{result['verdict']}: {result['reason']}."
    advice = _ADVICE[result["verdict"]]
    lead = [headline, f"{subject}.", advice.format(run="run/, which is beside this page")]
    page.write_report(folder, f"Repair: {result['verdict']}", lead, sections)
    say(f"\n{headline}\n{advice.format(run=quote(str(result['run'])))}")


def _change_row(change: Result) -> dict[str, Entry]:
    return {
        "Measure": change["measure"],
        "Canvas": change["gen_length"],
        "Before %": percent(change["before"]),
        "After %": percent(change["after"]),
        "Change, points": interval(change["change"], scale=100),
        "Harm": "yes" if change["is_harm"] else "no",
    }
