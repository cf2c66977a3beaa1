"""From a model, questions and sampler settings to graded answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from rainbow_padding.console import progress, warn
from rainbow_padding.cost import Work
from rainbow_padding.data.tasks.task import Grade
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import AnswerStore, sampler_key
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions
from rainbow_padding.eval.core.results import Cell, cell_label
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.sampler.settings import SamplerSettings


@dataclass(frozen=True)
class Decoding:
    """A decoding is one way to decode on one canvas."""

    sampler: SamplerSettings
    name: str = ""
    """The name tells it from the other ways on the same canvas, as in "4 blocks, entropy"."""


def evaluate(
    model: Model, questions: Questions, decodings: Sequence[Decoding], store: AnswerStore
) -> list[Cell]:
    """Return a cell for each decoding, in every process. Only the answers that `store` lacks are decoded."""
    cells = {}
    # The longest canvas goes first, so that a lack of memory shows at once.
    for decoding in sorted(decodings, key=lambda decoding: -decoding.sampler.gen_length):
        description = _describe(model, questions, decoding)
        generations = store.generate(model, decoding.sampler, questions.prompts, cell_label(description))
        grade_all = partial(_grade_all, questions, generations)
        grades = store.processes.on_first(grade_all) if store.processes else grade_all()
        cells[decoding] = Cell(description, questions, generations, grades)
    return [cells[decoding] for decoding in decodings]


def work_of(model: Model, questions: Questions, decodings: Iterable[Decoding]) -> Work:
    """Return the most that `evaluate` can cost. It needs no weights."""
    costs = [decoding_work(model.resolve(decoding.sampler), questions.lengths) for decoding in decodings]
    return sum(costs, Work())


def plan_evaluation(model: Model, questions: Questions, decodings: Iterable[Decoding]) -> None:
    """Do as `evaluate`, in a dry run."""
    for decoding in decodings:
        label = ", ".join(filter(None, [model.label, f"canvas {decoding.sampler.gen_length}", decoding.name]))
        model.pricer.add_decoding(
            label, work_of(model, questions, [decoding]), model.resolve(decoding.sampler)
        )


def block_length(gen_length: int, blocks: int) -> int:
    """Return the size of block that splits a canvas into `blocks`, or into as nearly that many as can be."""
    require(blocks <= gen_length, f"--blocks {blocks} is more than the {gen_length} slots of a canvas.")
    size = math.ceil(gen_length / blocks)
    if (count := math.ceil(gen_length / size)) != blocks:
        warn(f"A canvas of {gen_length} splits into {count} blocks of up to {size} slots, not {blocks}.")
    return size


def _describe(model: Model, questions: Questions, decoding: Decoding) -> dict[str, object]:
    sampler = model.resolve(decoding.sampler)
    file_name = digest([model.key, sampler_key(sampler), questions.prompts, questions.protocol], 20)
    return model.describe() | {
        "decoding": decoding.name,
        "gen_length": sampler.gen_length,
        "blocks": math.ceil(sampler.gen_length / sampler.slots_per_block),
        "alg": sampler.alg,
        "protocol": questions.protocol,
        "settings": flatten(sampler),
        "items_file": f"cells/{file_name}.json",
    }


def _grade_all(questions: Questions, generations: Sequence[Generation]) -> list[Grade]:
    grades = []
    with progress("Grading", len(generations)) as advance:
        for question, generation in zip(questions.entries, generations, strict=True):
            grades.append(questions.grade(question, generation.text))
            advance()
    return grades
