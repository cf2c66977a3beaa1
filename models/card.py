"""Write model cards: the README.md of a run or an export. Whatever a user wrote is shown as code."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rainbow_padding.console import printable
from rainbow_padding.files import atomic, digest
from rainbow_padding.models.spec import ModelSpec

CARD_FILE = "README.md"
_DIGEST_COMMENT = "\n<!-- Rewritten when the run resumes, unless you have edited it. "


def model_card(spec: ModelSpec, summary: str, facts: Mapping[str, str], paragraphs: Sequence[str]) -> str:
    """Lay out a card from parts in Markdown. It names no path of `spec`."""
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
    """Write a card that ends in a digest of itself. A README without a fitting digest is the user's, and stays."""
    path = folder / CARD_FILE
    if path.exists():
        old = path.read_bytes().decode(errors="replace")
        if old != _with_digest(old.rpartition(_DIGEST_COMMENT)[0]):
            return
    with atomic(path) as scratch:
        scratch.write_bytes(_with_digest(card).encode(errors="backslashreplace"))


def code(text: str) -> str:
    """Mark text within a line as code."""
    text = printable(text).replace("\n", " ")
    ticks = _more_ticks_than(text, 1)
    space = " " if "`" in text else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def code_block(command: str) -> str:
    fence = _more_ticks_than(command, 3)
    return f"{fence}sh\n{command}\n{fence}"


def _more_ticks_than(text: str, minimum: int) -> str:
    return "`" * max([minimum, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _with_digest(card: str) -> str:
    return f"{card}{_DIGEST_COMMENT}{digest(card)} -->\n"
