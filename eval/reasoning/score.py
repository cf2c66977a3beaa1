"""The `score` command: grade saved generations with the graders that RL uses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rainbow_padding.console import progress, say, show_table, warn
from rainbow_padding.data.readers.files import Record, read_records
from rainbow_padding.data.tasks.reading import cell
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings
from rainbow_padding.data.tasks.task import Grade, Item, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.reasoning.settings import ScoreSettings
from rainbow_padding.files import write_jsonl

SUFFIX = "_generations.json"
QUESTION, TRUTH = ("question", "problem", "puzzle"), ("gold", "ground_truth", "answer")
TEXT = ("generations", "generation", "text", "completion", "response", "solution")
_NAME_IN_FILE = re.compile(r"(?<![a-z])(gsm|math|countdown|sudoku|running_sum)")
_RANK = re.compile(rf"(?:_(\d+))?{re.escape(SUFFIX)}$")
_END = re.compile(r"<\|(?:eot_id|endoftext|im_end)\|>")
_SPECIAL = re.compile(r"<\|\w{1,40}\|>")


def run(settings: ScoreSettings) -> None:
    groups = find_groups(settings.input.expanduser(), settings.task)
    if settings.output:
        inputs = {path.resolve() for paths in groups.values() for path in paths}
        require(settings.output.resolve() not in inputs, "--output is an input file, and would replace it.")
    rows, summaries = [], []
    for (label, name), paths in groups.items():
        task = load_task(TaskSettings(task=name, data_dir=settings.data_dir))
        named = task_in_name(paths[0])
        if named not in (None, name) and not label.startswith(task.name):
            warn(f"The name of {paths[0].name} says {named}, but it is graded as --task {name}.")
        # `generations` is not named as a column, since in d2's files it is the list of rows.
        records = [record for path in paths for record in read_records(path, (*QUESTION, *TRUTH))]
        require(records, f"{paths[0]} has no rows.")
        graded = list(grade_records(task, records))
        rows += graded
        summaries.append((label, len(graded), task.summarize(graded)))
    show_summaries("file", summaries)
    if settings.output:
        write_jsonl(settings.output, rows)
        say(f"Wrote {len(rows):,} rows to {settings.output}.")


def find_groups(path: Path, task: str | None) -> dict[tuple[str, str], list[Path]]:
    """(Label, task) -> the files of one evaluation, by rank."""
    require(path.exists(), f"--input {path} does not exist.")
    files = [path]
    if path.is_dir():
        files = sorted(path.glob(f"[!.]*{SUFFIX}"), key=_label_and_rank)
        files = [file for file in files if task not in BUILT_IN or task_in_name(file) in (None, task)]
        require(files, f"{path} has no {task or ''}*{SUFFIX} files. Give another folder, or a file.")
    groups: dict[tuple[str, str], list[Path]] = {}
    for file in files:
        name = task or task_in_name(file)
        require(name, f"The name of {file} does not say which task it holds. Add --task.")
        groups.setdefault((_label_and_rank(file)[0], str(name)), []).append(file)
    return groups


def task_in_name(path: Path) -> str | None:
    """The first task named: a model's name, which follows it, may hold another."""
    match = _NAME_IN_FILE.search(path.name.lower())
    return match and next(name for name in BUILT_IN if name.startswith(match[1]))


def grade_records(task: Task, records: Sequence[Record]) -> Iterator[Grade]:
    @cache
    def test_items() -> dict[str, Item]:
        return {item.question.strip(): item for item in task.items("test")} if task.settings.data_dir else {}

    unknown = []
    with progress("Scoring", len(records)) as advance:
        for record in records:
            try:
                question, text, truth = _cells(record.fields)
                item = test_items().get(question.strip()) if truth is None else task.item(question, truth)
            except UserError:
                raise
            except ValueError as error:
                raise UserError(f"{record.where}: {error}. Is --task {task.name} right?") from None
            if item is None:
                # d2 writes null for GSM8K's negative answers.
                require(task.name == "gsm8k", f"{record.where}: the ground truth is missing. Add --data_dir.")
                unknown.append(record.where)
            grade = task.checked_grade(item or Item(question, float("nan")), answer_text(text))
            yield {
                "question": question,
                "generations": text,
                "ground_truth": item and item.ground_truth,
                **grade,
            }
            advance()
    if unknown:
        warn(
            f"{len(unknown)} items have no ground truth and count as wrong; the first is {unknown[0]}. "
            "With --data_dir they are looked up in the test set."
        )


def answer_text(generation: str) -> str:
    """What the sampler would have returned: the text before the first end token, with no special tokens."""
    return _SPECIAL.sub("", _END.split(generation, maxsplit=1)[0])


def show_summaries(what: str, summaries: Sequence[tuple[str, int, Mapping[str, float]]]) -> None:
    names = list(dict.fromkeys(name for _, _, summary in summaries for name in summary))
    rows = [
        [label, f"{count:,}", *(f"{summary[name]:.1%}" if name in summary else "" for name in names)]
        for label, count, summary in summaries
    ]
    show_table([what, "items", *names], rows)


def _cells(fields: Mapping[str, Any]) -> tuple[str, str, Any]:
    for names in (TEXT, TRUTH):
        if fields.keys().isdisjoint(names):
            cell(fields, names)  # raises, naming the columns
    text = next(fields[name] for name in TEXT if name in fields)
    if isinstance(text, list) and len(text) == 1:
        (text,) = text
    if isinstance(text, list | dict):
        raise ValueError("a row must hold one generation, as text")
    truth = next((fields[name] for name in TRUTH if fields.get(name) not in (None, "")), None)
    return str(cell(fields, QUESTION)), "" if text is None else str(text), truth


def _label_and_rank(path: Path) -> tuple[str, int]:
    match = _RANK.search(path.name)
    return (path.name[: match.start()], int(match[1] or 0)) if match else (path.name, 0)
