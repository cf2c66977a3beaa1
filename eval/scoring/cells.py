"""A cell is one model's answers under one set of sampler settings. Each is stored as soon as it is done."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError
from rainbow_padding.eval.scoring.intervals import paired_means, paired_shares, standard_error
from rainbow_padding.eval.scoring.questions import Item
from rainbow_padding.files import read_json, write_json

FORMAT_VERSION = 1


def cell_path(*inputs: object) -> Path:
    """Within a sweep's folder. The name is a digest of everything that decides the answers."""
    return Path("cells", hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16] + ".json")


def read_cell(path: Path) -> list[Item] | None:
    if not path.exists():
        return None
    try:
        return read_json(path, format_version=FORMAT_VERSION).get("items")
    except UserError as error:
        warn(f"{error} The cell is scored again.")
        return None


def write_cell(path: Path, about: dict[str, Any], items: Sequence[Item]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **about, "items": items})


def summarise(items: Sequence[Item]) -> dict[str, Any]:
    """Shares are from 0 to 1, and costs are means per answer."""
    grades, lengths = _column(items, "correct"), _column(items, "length")
    is_graded, overlaps = None not in grades, [item.get("overlap") for item in items]
    return {
        "n": len(items),
        "accuracy": fmean(grades) if is_graded else None,
        "accuracy_stderr": standard_error(grades) if is_graded else None,
        "overlap": None if None in overlaps else fmean(_column(items, "overlap")),
        "mean_length": fmean(lengths),
        "mean_length_stderr": standard_error(lengths),
        "empty_share": fmean(not item["text"].strip() for item in items),
        "out_of_canvas_share": fmean(not item["ended"] for item in items),
        "forward_passes": fmean(_column(items, "forward_passes")),
        "tokens_processed": fmean(_column(items, "tokens_processed")),
        "canvas_used": fmean(_column(items, "canvas_length")),
    }


def compare(baseline: Sequence[Item], other: Sequence[Item]) -> dict[str, Any]:
    """`other` minus `baseline`, item by item."""
    changes: dict[str, Any] = {"n": len(baseline), "accuracy": None, "gained": None, "lost": None}
    pairs = list(zip(_column(baseline, "correct"), _column(other, "correct"), strict=True))
    if None not in pairs[0]:
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        changes |= {"accuracy": paired_shares(gained, lost, len(pairs)), "gained": gained, "lost": lost}
    return changes | {"length": paired_means(_column(baseline, "length"), _column(other, "length"))}


def _column(items: Sequence[Item], name: str) -> list[Any]:
    return [item[name] for item in items]
