"""The `score` command: grade saved generations with the graders that RL uses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, progress, say, warn
from rainbow_padding.data.readers.cells import as_text, is_blank, plain_name
from rainbow_padding.data.readers.files import Record, read_records
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.data.tasks.reading import cell
from rainbow_padding.data.tasks.settings import BUILT_IN
from rainbow_padding.data.tasks.task import Grade, Item, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.task_settings import ScoreSettings
from rainbow_padding.eval.core.protocol import ForeignTask
from rainbow_padding.eval.report.tables import Entry, Numbers, Table, number
from rainbow_padding.eval.task_names import open_task
from rainbow_padding.extensions import python_file
from rainbow_padding.files import read_json, replacing, require_replaceable, write_jsonl

SUFFIX = "_generations.json"
QUESTION = ("question", "problem", "puzzle", "prompt")
TRUTH = ("gold", "ground_truth", "reward_model", "answer", "solution")
GENERATION = (
    "generation", "completion", "completions", "response", "responses", "output", "outputs", "prediction",
    "generated_text", "model_output", "model_response", "model_answer", "text",
)  # fmt: skip
"""Other people's files have these names for `generations`."""
_NAME_IN_FILE = re.compile(r"(?<![a-z])(gsm|math|countdown|sudoku|running_sum)")
_RANK = re.compile(rf"(?:_(\d+))?{re.escape(SUFFIX)}$")
_WORKED = re.compile(r"\s(?:####|A:) ")


def run(settings: ScoreSettings) -> None:
    groups = find_groups(settings.input, settings.task)
    job = ["score", settings.input.resolve()]
    if settings.output:
        require_replaceable(settings.output, job)
    rows = []
    summaries = []
    for (label, name), paths in groups.items():
        task = open_task(name, settings.data_dir, settings, num_fewshot=0)
        named = task_of_file(paths[0])
        if named not in (None, name) and not label.startswith(task.name):
            warn(f"The name of {paths[0].name} says {named}, but it is graded as --task {name}.")
        graded = [row for path in paths for row in grade_file(task, path, settings)]
        require(graded, f"{paths[0]} has no rows.")
        rows += graded
        summaries.append((label, len(graded), task.summarize(graded)))
    summary_table("file", summaries).show()
    if settings.output:
        with replacing(settings.output, job) as scratch:
            write_jsonl(scratch, rows)
        say(f"Wrote {counted(len(rows), 'row')} to {settings.output}.")


def find_groups(path: Path, task: str | None) -> dict[tuple[str, str], list[Path]]:
    """Return the files of each evaluation, by rank, under its label and task."""
    require(path.exists(), f"--input {path} does not exist.")
    files = [path]
    if path.is_dir():
        files = sorted(path.glob(f"[!.]*{SUFFIX}"), key=label_and_rank)
        if task and not python_file(task):
            files = [file for file in files if task_of_file(file) in (None, task)]
        require(files, f"{path} has no {task or ''}*{SUFFIX} files. Give another folder, or a file.")
    groups: dict[tuple[str, str], list[Path]] = {}
    for file in files:
        name = task or task_of_file(file)
        require(name, f"The name of {file} does not say which task it holds. Add --task.")
        groups.setdefault((label_and_rank(file)[0], str(name)), []).append(file)
    return groups


def task_of_file(path: Path) -> str | None:
    """Return the task that a file names. What `eval-tasks` recorded comes first, since gsm8k_cot is not gsm8k."""
    if path.name.endswith(SUFFIX):
        with suppress(UserError, LookupError, TypeError):  # other people's files have no such header
            header = read_json(path)
            if str(header["protocol"]["prompt"]).startswith("lm-eval "):
                return str(header["task"])
    match = _NAME_IN_FILE.search(path.name.lower())  # the first counts, since a model's name may hold another
    return match and next(name for name in BUILT_IN if name.startswith(match[1]))


def grade_file(task: Task, path: Path, settings: ScoreSettings) -> Iterator[Grade]:
    # `generations` is not named as a column, since in d2's files it is the list of rows.
    records = list(read_records(path, (*QUESTION, *TRUTH)))
    if not records:
        return
    knows_truth = isinstance(task, ForeignTask)
    graded, truths = choose_columns(path, records, settings, needs_truth=not knows_truth)
    against = f"the documents of {task.name}" if knows_truth else ", else ".join(truths)
    say(f"Grading the column {' or '.join(graded)} of {path} against {against}.")

    @cache
    def test_items() -> dict[str, Item]:
        say("A row has no ground truth, so it is looked up in the test set. --data_dir names a local one.")
        return {item.question.strip(): item for item in task.items("test")}

    report = ReadReport()
    with progress("Scoring", len(records)) as advance:
        for place, record in enumerate(records):
            try:
                with report.row(record) as row:
                    text = _generation(row, graded)
                    question = str(cell(row, QUESTION))
                    row_id = row.take("id")
                    truth = cell(row, truths) if "reward_model" in truths else row.take(*truths)
                # d2 writes null for GSM8K's negative answers.
                is_missing = is_blank(truth) and not knows_truth
                item = test_items().get(question.strip()) if is_missing else task.item(question, truth)
                if item is None:
                    raise UserError("it has no ground truth, and is not in the test set. See --data_dir")
            except ValueError as error:
                hint = "" if isinstance(error, UserError) else f" Is --task {task.name} right?"
                raise UserError(f"{record.where}: {str(error).removesuffix('.')}.{hint}") from None
            if is_blank(text):
                report.warn("A row with no text to grade counts as wrong")
            row_id = getattr(item, "id", place) if row_id is None else row_id
            facts = {
                "id": row_id,
                "question": question,
                "generations": text,
                "ground_truth": item.ground_truth,
            }
            yield facts | task.checked_grade(item, text)
            advance()
    report.show(path)


def choose_columns(
    path: Path, records: Sequence[Record], settings: ScoreSettings, *, needs_truth: bool
) -> tuple[list[str], list[str]]:
    """Return the columns with the model's text, and those with the ground truth, of which a row's first counts."""
    present = list(dict.fromkeys(name for record in records for name in record.fields))
    listing = f"{path} has the columns {', '.join(present[:20])}"

    def named(flag: str) -> list[str]:
        given = getattr(settings, flag)
        require(not given or plain_name(given) in present, f"--{flag} {given} is not a column: {listing}.")
        return [plain_name(given)] if given else []

    truths = named("ground_truth_column")
    others = [name for name in present if name not in truths]
    graded = named("generation_column") or _generation_columns(records, others)
    hint = "`solution` may be the reference. " if "solution" in present else ""
    require(graded, f"{listing}. {hint}Name the one with the model's text: --generation_column NAME.")
    usual = [name for name in TRUTH if name in present and name not in graded]
    # A worked solution counts only if its result has no column of its own.
    truths = truths or [name for name in usual if name != "solution"] or usual
    require(truths or not needs_truth, f"{listing}. Name the gold answer's: --ground_truth_column NAME.")
    require(truths != graded, f"The column {graded[0]} cannot be graded against itself.")
    return graded, truths


def _generation_columns(records: Sequence[Record], present: Sequence[str]) -> list[str]:
    """Return the columns that may hold the model's text."""
    if "generations" in present:
        return ["generations"]
    names = [name for name in GENERATION if name in present]
    rows = [record.fields for record in records]
    if len(names) > 1 and "text" in names and all(map(_text_is_the_prompt, rows)):
        names.remove("text")
    # Data sets keep their reference in `solution`. It is a model's where the reference is elsewhere, as in OpenAI's.
    if not names and "solution" in present and all(map(_has_another_solution, rows)):
        return ["solution"]
    return [name for name in names if any(not is_blank(row.get(name)) for row in rows)] or names


def _text_is_the_prompt(row: Mapping[str, Any]) -> bool:
    return any(str(row[name]).strip() in str(row.get("text")) for name in QUESTION if row.get(name))


def _has_another_solution(row: Mapping[str, Any]) -> bool:
    truth = str(row.get("ground_truth")).strip()
    return bool(_WORKED.search(truth)) and truth != str(row.get("solution")).strip()


def _generation(row: Cells, names: Sequence[str]) -> str:
    """Take the model's text from those of `names` that the row has. They must agree."""
    texts = set()
    for name in filter(row.fields.__contains__, names):
        value = row.take(name)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        require(not isinstance(value, list | dict), f"{name} must hold one generation, as text.")
        texts.add(as_text(value, name))
    columns = " or ".join(names)
    require(texts, f"the row needs a value for {columns}.")
    require(len(texts) == 1, f"the model's text could be in {columns}. Choose with --generation_column NAME.")
    return texts.pop()


def summary_table(
    heading: str, summaries: Sequence[tuple[str, int, Mapping[str, float]]], name: str = "scores"
) -> Table:
    """Return a row for each label, count of items and summary. lm-eval's `metric,filter` may have any scale."""
    rows = []
    for label, count, summary in summaries:
        row: dict[str, Entry] = {heading: label, "items": number(count, style=",")}
        for measure, value in summary.items():
            is_share = "," not in measure
            row[measure] = Numbers({" %": 100 * value}, "{}%") if is_share else number(value, style=".4g")
        rows.append(row)
    return Table.of(rows, name=name)


def label_and_rank(path: Path) -> tuple[str, int]:
    match = _RANK.search(path.name)
    return (path.name[: match.start()], int(match[1] or 0)) if match else (path.name, 0)
