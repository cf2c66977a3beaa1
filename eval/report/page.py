"""One self-contained HTML page of notes, figures and tables. Every string on it is escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from rainbow_padding.console import printable, say
from rainbow_padding.errors import require
from rainbow_padding.eval.report.tables import Table, save_tables
from rainbow_padding.eval.scoring.answers import text_length
from rainbow_padding.eval.scoring.intervals import Interval
from rainbow_padding.files import atomic, require_writable

REPORT_FILE = "report.html"
SHOWN_ANSWERS = 5
_RESULT_FILES = ("sweep.json", "diagnose.json", "study.json", "repair.json")
_TEMPLATE = Path(__file__).with_name("report.html.jinja")

Result = Mapping[str, Any]
"""A command's JSON file, or any object within it."""


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    figure: Path | None = None
    """A PNG file, which is copied into the page."""
    tables: Sequence[Table] = ()
    folded: Sequence[tuple[str, Table]] = ()
    """Tables that open on a click, each under its heading. They are of one kind, and share their files."""


def prepare_folder(folder: Path, result_file: str) -> None:
    """Find out before any long work that `folder` can take this command's report."""
    for other in set(_RESULT_FILES) - {result_file}:
        require(
            not (folder / other).exists(),
            f"{folder} holds {other}, whose report would be replaced. Choose another --output_dir.",
        )
    require_writable(folder, "--output_dir")
    if (folder / REPORT_FILE).exists():
        say(f"The report in {folder} will be replaced. Another --output_dir keeps it.")


def write_report(folder: Path, title: str, lead: Sequence[str], sections: Sequence[Section]) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    page = printable(template.render(title=title, lead=lead, sections=sections))
    with atomic(folder / REPORT_FILE) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    tables = [table for section in sections for table in section.tables]
    tables += [Table.stacked(section.folded) for section in sections if section.folded]
    figures = [section.figure for section in sections if section.figure]
    save_tables((folder / REPORT_FILE).with_suffix(""), tables, figures)
    say(
        f"Wrote {folder / REPORT_FILE}. Beside it are its JSON, tables (.csv, .tex) and figures (.png, .pdf)."
    )


def answer_table(items: Sequence[Result]) -> Table:
    rows = [
        {
            "Prompt": clip(item["prompt"]),
            "Answer": clip(item["text"], 4000) if item["text"].strip() else "(empty)",
            "Length": str(text_length(item)),
            "Correct": {True: "yes", False: "no", None: ""}[item["correct"]],
        }
        for item in items[:SHOWN_ANSWERS]
    ]
    return Table.of(rows, text_columns=2, name="answers")


def model_table(rows: Sequence[Result]) -> Table:
    """One line for each run among `rows`, which hold what `Arm.describe` gives."""
    columns = {"Run": "run", "Model": "model", "Adapter": "adapter", "Device": "device", "Dtype": "dtype"}
    lines = {
        row["run"]: {name: row[key] or "" for name, key in columns.items()}
        | {"Scheme": row["scheme"], "Pads": str(row["pad_num"])}
        for row in rows
    }
    return Table.of(list(lines.values()), text_columns=len(columns) + 1, name="models")


def distinct(rows: Sequence[Result], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def number(value: float | None, error: float | None = None, scale: float = 1) -> str:
    if value is None:
        return ""
    return f"{scale * value:.1f}" + ("" if error is None else f" ± {scale * error:.1f}")


def percent(value: float | None, error: float | None = None) -> str:
    return number(value, error, scale=100)


def interval(estimate: Interval | None, scale: float = 1, style: str = "+.1f") -> str:
    if estimate is None:
        return ""
    mean, low, high = estimate["mean"], estimate["low"], estimate["high"]
    ends = "" if low is None or high is None else f" ({scale * low:{style}} to {scale * high:{style}})"
    return f"{scale * mean:{style}}{ends}"


def clip(text: str, limit: int = 600) -> str:
    """Leave out the middle of a long text: a few-shot prompt has its question at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
