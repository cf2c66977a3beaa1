"""Model cards: the README.md of a run or an export. Whatever a user wrote stands in them as code."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rainbow_padding.console import printable
from rainbow_padding.files import atomic, digest
from rainbow_padding.models.spec import ModelSpec

CARD_FILE = "README.md"
_SEAL = "\n<!-- Rewritten when the run resumes, unless you have edited it. "


def model_card(spec: ModelSpec, summary: str, facts: Mapping[str, str], paragraphs: Sequence[str]) -> str:
    """The arguments are Markdown. Of `spec`, the card names no path."""
    on_hub = not Path(spec.source).is_dir()
    lines = [
        "---",
        *([f"base_model: {json.dumps(spec.source)}"] if on_hub else []),
        "tags: [masked-diffusion, rainbow-padding]",
        "---",
        f"# {code(spec.name)}, tuned",
        "",
        f"{summary} The base model's licence applies.",
        "",
        *(f"- {name}: {fact}." for name, fact in facts.items()),
    ]
    return "\n\n".join(["\n".join(lines), *paragraphs]) + "\n"


def write_unless_edited(folder: Path, card: str) -> None:
    """A card ends in a digest of itself, so any other README is known to be the user's."""
    path = folder / CARD_FILE
    if path.exists():
        old = path.read_bytes().decode(errors="replace")
        if old != _sealed(old.rpartition(_SEAL)[0]):
            return
    with atomic(path) as scratch:
        scratch.write_bytes(_sealed(card).encode(errors="backslashreplace"))


def code(text: str) -> str:
    """Text within a line."""
    text = printable(text).replace("\n", " ")
    ticks, space = _more_ticks_than(text, 1), " " if "`" in text else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def code_block(command: str) -> str:
    fence = _more_ticks_than(command, 3)
    return f"{fence}sh\n{command}\n{fence}"


def _more_ticks_than(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _sealed(card: str) -> str:
    return f"{card}{_SEAL}{digest(card)} -->\n"
