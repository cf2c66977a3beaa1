"""One self-contained HTML page of notes, figures and tables. Every string on it is escaped."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from rainbow_padding.console import printable, say
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.core.results import text_length
from rainbow_padding.eval.report.tables import Entry, Table, number, save_tables
from rainbow_padding.files import atomic, require_writable

REPORT_FILE = "report.html"
SHOWN_ANSWERS = 5
_FIGURES = {
    "sweep.json": "sweep",
    "diagnose.json": "reveal|analyses",
    "study.json": r"table\d+(_cost)?",
    "repair.json": "repair",
}
"""Each command has its result file, and a pattern for the names of its figures."""
_MARKS = {".json": b'"format_version"', ".html": b"default-src 'none'; img-src data:"}
"""Every result file and page of this package holds this text."""
_VERDICTS = {True: "yes", False: "no", None: ""}
_REMARKS = {"load_in_4bit": "in 4 bits", "other_base": "not those that the adapter was trained on"}
_TEMPLATE = Path(__file__).with_name("report.html.jinja")

Result = Mapping[str, Any]
"""A result is a command's JSON file, or any object within it."""


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    figure: Path | None = None
    """This PNG file is copied into the page."""
    tables: Sequence[Table] = ()
    folded: Sequence[tuple[str, Table]] = ()
    """These tables open on a click, each under its heading. They are of one kind, and share their files."""


def prepare_folder(folder: Path, result_file: str) -> None:
    """Find out before any long work that `folder` can take this command's report."""
    for other in _FIGURES.keys() - {result_file}:
        require(
            not (folder / other).exists(),
            f"{folder} holds {other}, whose report would be replaced. Choose another --output_dir.",
        )
    require_writable(folder, "--output_dir")
    files = [path for path in (folder / result_file, folder / REPORT_FILE) if path.is_file()]
    foreign = [path for path in files if _MARKS[path.suffix] not in path.read_bytes()]
    if not files:  # a command writes its result before its figures
        foreign = [
            path
            for path in folder.glob("*")
            if re.fullmatch(rf"({_FIGURES[result_file]})\.(png|pdf)", path.name)
        ]
    for path in foreign:
        raise UserError(
            f"{path} is not from this command, and would be replaced. Move it, or choose another --output_dir."
        )
    if (folder / REPORT_FILE).exists():
        say(f"The report in {folder} will be replaced. Another --output_dir keeps it.")


def write_report(folder: Path, title: str, lead: Sequence[str], sections: Sequence[Section]) -> None:
    """Write report.html, which opens with the paragraphs of `lead`, and save its tables beside it."""
    source = _TEMPLATE.read_text(encoding="utf-8")
    template = Template(source, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = printable(template.render(title=title, lead=lead, sections=sections, base64=b64encode))
    with atomic(folder / REPORT_FILE) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    tables = [table for section in sections for table in section.tables]
    tables += [Table.stacked(section.folded) for section in sections if section.folded]
    figures = [section.figure for section in sections if section.figure]
    save_tables((folder / REPORT_FILE).with_suffix(""), tables, figures)
    say(f"Wrote {folder / REPORT_FILE}, with its JSON, tables (.csv, .tex) and figures (.png, .pdf).")


def answer_table(items: Sequence[Result]) -> Table:
    """Return the first few of a cell's rows."""
    rows: list[dict[str, Entry]] = [
        {
            "Prompt": clip(item["prompt"]),
            "Answer": clip(item["text"], 4000) if item["text"].strip() else "(empty)",
            "Length": text_length(item),
            "Correct": _VERDICTS.get(item["correct"], number(item["correct"], style=".2f")),
        }
        for item in items[:SHOWN_ANSWERS]
    ]
    return Table.of(rows, text_columns=2, name="answers")


def model_table(rows: Sequence[Result]) -> Table:
    """Return a line for each run among `rows`, which hold what `Model.describe` gives."""
    columns = {"Run": "run", "Model": "model", "Adapter": "adapter", "Device": "device", "Dtype": "dtype"}
    lines = {
        row["run"]: {name: without_folders(row[key]) for name, key in columns.items()}
        | {"Weights": ", ".join(remark for key, remark in _REMARKS.items() if row[key])}
        | {"Scheme": row["scheme"], "Pads": str(row["pad_num"])}
        for row in rows
    }
    return Table.of(list(lines.values()), text_columns=len(columns) + 2, name="models")


def without_folders(value: object) -> str:
    """Return a flag's value as text. A report is passed on, so a path from elsewhere keeps only its last name."""
    if isinstance(value, list):
        return " ".join(map(without_folders, value))
    text = "" if value is None else str(value)
    is_elsewhere = Path(text).is_absolute() or text.startswith("~") or ".." in Path(text).parts
    return Path(text).name if is_elsewhere else text


def distinct(rows: Sequence[Result], key: str) -> list[Any]:
    """Return the values that the rows have under `key`, each once and in order."""
    return list(dict.fromkeys(row[key] for row in rows))


def clip(text: str, limit: int = 600) -> str:
    """Leave out the middle of a long text: a few-shot prompt has its question at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
