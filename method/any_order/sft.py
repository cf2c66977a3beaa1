"""Any-order fine-tuning: predict each token from those before it in a random order, all in one pass.

Departures from d2's trainer: rows are batched; a row over --max_length is cut, and gets no <eos>; the answer's
tail may be a rainbow; and Dream works too.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.flags import override
from rainbow_padding.method.any_order.attention import one_pass
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.job import Job, Start
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.supervised import Supervised, tally_by_kind, training_data, workload
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import absolute


def run(flags: AnyOrderSFTSettings) -> Path:
    """Train, and return the run's folder."""
    require(
        flags.corpus.data or not flags.recipe,
        f"--recipe {flags.recipe} needs --data: d2's file of distilled answers, or any chats.",
    )
    check_sources(flags.corpus)
    start = Start.find(flags)
    padding = Padding.for_model(start.spec, flags.padding, len(Padding.for_decoding(start.spec).pad_ids))
    settings = resolve(flags, start, padding)
    job = Job("any-order-sft", start, settings, padding, default_name(settings), settings.block_length)
    widths = partial(_widths, settings.block_length)
    if settings.training.dry_run:
        return job.dry_run(workload(settings, start, widths))

    with job.claim() as claimed:
        corpus = load_corpus(settings.corpus, start.spec)
        epochs = Epochs(len(corpus), settings.validation_rows, settings.training)
        if (tuning := job.load(claimed, training_data(corpus, epochs, widths))) is None:
            return claimed.folder
        model = tuning.model

        def losses(indices: Sequence[int], seed: int, step: int) -> Iterator[tuple[Tensor, Tally]]:
            by_length = sorted(indices, key=lambda index: -corpus.lengths[index])
            fed = widths(corpus.lengths[by_length].tolist(), corpus.prompt_lengths[by_length].tolist())
            for some in start.processes.even_micro_batches(by_length, fed, settings.training.batch_size):
                rows = corpus.rows(some)
                batch = make_batch(rows, some, padding, settings.block_length, model.spec.context, seed, step)
                total, tally = any_order_loss(
                    model, batch.to(model.device), [len(r["input_ids"]) for r in rows]
                )
                yield total / len(indices), tally

        job.train(claimed, tuning, Supervised(epochs, start.processes, losses))
    return claimed.folder


def padded_length(length: int, block_length: int) -> int:
    """An answer is padded to whole blocks, with 2 to block_length + 1 tokens."""
    return ((length + 1) // block_length + 1) * block_length


def padded_answer(
    row: Mapping[str, Any], padding: Padding, block_length: int, context: int, key: str = ""
) -> list[int]:
    answer: list[int] = row["input_ids"][row["prompt_length"] :]
    L = min(padded_length(len(answer), block_length), context - row["prompt_length"])
    return answer if row["truncated"] else answer + padding.tail(L - len(answer), key)


def random_steps(L: int, block_length: int, *keys: int) -> list[int]:
    """One slot a step: blocks from left to right, and a uniform permutation inside each."""
    slot = torch.arange(L)
    return (slot // block_length + uniform(*keys, slot)).argsort().argsort().tolist()


def make_batch(
    rows: Sequence[Mapping[str, Any]],
    indices: Sequence[int],
    padding: Padding,
    block_length: int,
    context: int,
    seed: int,
    step: int,
) -> Trajectories:
    """The padded answers, each with an order to be revealed in."""
    prompts, answers, steps = [], [], []
    for index, row in zip(indices, rows, strict=True):
        prompts.append(row["input_ids"][: row["prompt_length"]])
        answers.append(padded_answer(row, padding, block_length, context, f"{seed} {step} {index}"))
        steps.append(random_steps(len(answers[-1]), block_length, seed, Stream.REVEAL_ORDER, step, index))
    return Trajectories.of(prompts, answers, steps)


def any_order_loss(model: Denoiser, batch: Trajectories, lengths: Sequence[int]) -> tuple[Tensor, Tally]:
    """The sum over rows of each row's mean cross-entropy, with no weighting by time. `lengths` are before padding."""
    slots = batch.step >= 0
    hidden = one_pass(model, batch, slots)
    ce = cross_entropy(model.head, hidden, batch.x[slots], model.chunks(len(hidden)))
    row, slot = slots.nonzero(as_tuple=True)
    ends = slot.new_tensor(lengths) - batch.prompt_length
    return (ce / slots.sum(dim=1)[row]).sum(), tally_by_kind(ce, slot - ends[row])


def resolve(flags: AnyOrderSFTSettings, start: Start, padding: Padding) -> AnyOrderSFTSettings:
    """Fill in all that depends on the model, and refuse what does not fit it."""
    check_max_length(flags.corpus, start.spec)
    require(not start.spec.family.is_masked_lm, "Any-order attention does not work on a masked LM.")
    require(
        not padding.is_void,
        "Void never shows the model its <eos>, and an any-order model reads every earlier token. "
        "Choose another --scheme.",
    )
    data = [absolute(source) for source in flags.corpus.data]
    return override(flags, start.flags(flags.training) | {"data": data})


def default_name(settings: AnyOrderSFTSettings) -> str:
    stem = f"any_order_{settings.recipe}" if settings.recipe else "any_order"
    recipe = AnyOrderSFTSettings.preset(settings.recipe, settings.model.model_type)
    return run_name(stem, settings, recipe, in_stem=["recipe"])


def _widths(block_length: int, lengths: list[int], prompts: list[int], *_: int) -> list[int]:
    """A pass holds the prompt, the padded answer and as many masks."""
    return [P + 2 * padded_length(T - P, block_length) for T, P in zip(lengths, prompts, strict=True)]
