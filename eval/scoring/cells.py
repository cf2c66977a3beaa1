"""A cell is one model's answers under one set of sampler settings. Each is stored as soon as it is done."""

import gc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from rainbow_padding.console import counted, say, warn
from rainbow_padding.cost import Work, skip
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.core.intervals import exponentiated, paired_means, paired_scores, standard_error
from rainbow_padding.eval.scoring import old_keys
from rainbow_padding.eval.scoring.answers import Answer, length_statistics, text_length
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.decoder import Decoder
from rainbow_padding.eval.scoring.keys import settings_key
from rainbow_padding.eval.scoring.questions import Questions
from rainbow_padding.eval.scoring.store import Shelf
from rainbow_padding.files import digest, read_json, write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.settings import SamplerSettings

FORMAT_VERSION = 1
CELLS = Path("cells")

Cell = tuple[dict[str, Any], list[Answer]]
"""Its row of sweep.json, and its answers."""


@dataclass(frozen=True)
class Point:
    """One place on the grid."""

    decoding: str
    """Names the block count and the order, where the sweep sets them."""
    sampler: SamplerSettings


def block_length(length: int, blocks: int) -> int:
    require(blocks <= length, f"--blocks {blocks} is more than the {length} slots of a canvas.")
    size = math.ceil(length / blocks)
    if (count := math.ceil(length / size)) != blocks:
        warn(f"A canvas of {length} splits into {count} blocks of up to {size} slots, not {blocks}.")
    return size


def work_of(arm: Arm, questions: Questions, samplers: Iterable[SamplerSettings]) -> Work:
    """Of one model's cells. It needs no weights."""
    resolved = (sampler.for_model(arm.spec, arm.padding) for sampler in samplers)
    return sum((decoding_work(sampler, questions.lengths) for sampler in resolved), Work())


def score_arm(
    arm: Arm, questions: Questions, points: Sequence[Point], folder: Path, processes: Processes
) -> list[Cell]:
    """One model's cells, in the order of `points`. Its weights are loaded only if `folder` lacks a cell."""
    gc.collect()  # lm-eval's objects form cycles, which would keep the last model's weights alive
    about, decoder, found, reused = arm.describe(), Decoder(arm, processes, Shelf.beside(folder)), {}, 0
    key = [decoder.model_key, about["device"], questions.key]

    def stored(path: Path, sampler: SamplerSettings, row: dict[str, Any]) -> list[Answer] | None:
        if not path.exists() and any(path.parent.glob(old_keys.CELL_PATTERN)):
            for spelling in old_keys.spellings(sampler):
                old_name = old_keys.cell_name(arm, questions, spelling, about["device"], about["dtype"])
                if answers := read_cell(path.with_name(old_name)):
                    write_cell(path, row, answers)
        return read_cell(path)

    # The longest canvas goes first, so that a lack of memory shows at once.
    for point in sorted(points, key=lambda point: -point.sampler.gen_length):
        sampler = point.sampler.for_model(arm.spec, arm.padding)
        path = CELLS / f"{digest([key, settings_key(sampler)], 20)}.json"
        row = about | {
            "decoding": point.decoding,
            "gen_length": sampler.gen_length,
            "blocks": math.ceil(sampler.gen_length / sampler.slots_per_block),
            "alg": sampler.alg,
            "protocol": questions.protocol,
        }
        answers = processes.on_first(partial(stored, folder / path, sampler, row))
        if answers:
            reused += 1
            skip(decoding_work(sampler, questions.lengths))
        else:
            answers = questions.answer(decoder, sampler, cell_label(row))
            processes.on_first(partial(write_cell, folder / path, row, answers))
            decoder.shelf.clear()
        row |= summarise(answers) | {"settings": flatten(sampler), "items_file": path.as_posix()}
        found[point] = row, answers
    if reused:
        say(f"{arm.label}: reused {reused} of {counted(len(points), 'cell')} from {folder}.")
    return [found[point] for point in points]


def cell_label(row: dict[str, Any]) -> str:
    return ", ".join(filter(None, (row["run"], row["decoding"], f"canvas {row['gen_length']}")))


def read_cell(path: Path) -> list[Answer] | None:
    if not path.exists():
        return None
    try:
        return read_json(path, format_version=FORMAT_VERSION).get("items")
    except UserError as error:
        warn(f"{error} The cell is scored again.")
        return None


def write_cell(path: Path, about: dict[str, Any], answers: Sequence[Answer]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **about, "items": answers})


def summarise(answers: Sequence[Answer]) -> dict[str, Any]:
    """Shares are from 0 to 1, and costs are means per answer."""
    grades, overlaps = column(answers, "correct"), column(answers, "overlap")
    scores = column(answers, "score")
    return {
        "n": len(answers),
        "accuracy": None if None in grades else fmean(grades),
        "accuracy_stderr": None if None in grades else standard_error(grades),
        "score": None if None in scores else fmean(scores),
        "overlap": None if None in overlaps else fmean(overlaps),
        **length_statistics(answers),
        "mean_length_stderr": standard_error(column(answers, "length")),
        "forward_passes": fmean(column(answers, "forward_passes")),
        "tokens_processed": fmean(column(answers, "tokens_processed")),
        "canvas_used": fmean(column(answers, "canvas_length")),
    }


def compare(baseline: Cell, other: Cell) -> dict[str, Any]:
    """`other` minus `baseline`, item by item."""
    (first, before), (row, after) = baseline, other
    changes = {name: row[name] for name in ("run", "decoding", "gen_length", "n")}
    changes |= {"baseline": first["run"], "accuracy": None, "gained": None, "lost": None}
    pairs = list(zip(column(before, "correct"), column(after, "correct"), strict=True))
    if None not in pairs[0]:
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        changes |= {"accuracy": paired_scores([b - a for a, b in pairs]), "gained": gained, "lost": lost}
    for name in ("length", "overlap", "log_perplexity", "repetition"):
        if None not in (then := column(before, name)):
            changes[name] = paired_means(then, column(after, name))
    if "log_perplexity" in changes:
        changes["perplexity"] = exponentiated(changes.pop("log_perplexity"))
    return changes


def column(answers: Sequence[Answer], name: str) -> list[Any]:
    """One measure of each answer, or None where it has none."""
    return [text_length(answer) if name == "length" else answer.get(name) for answer in answers]
