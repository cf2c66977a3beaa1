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

from rainbow_padding.data.corpus.load import Corpus, check_max_length, check_sources, load_corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.flags import flatten
from rainbow_padding.method.any_order.attention import one_pass
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.job import Job, absolute
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.train.run_folder import name_suffix
from rainbow_padding.method.train.supervised import Supervised, tally_by_kind, workload
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser


def padded_length(a: int, B: int) -> int:
    """An answer of a tokens is padded to whole blocks of B, with 2 to B + 1 tokens."""
    return ((a + 1) // B + 1) * B


def padded_answer(row: Mapping[str, Any], padding: Padding, B: int, context: int, key: str = "") -> list[int]:
    answer: list[int] = row["input_ids"][row["prompt_length"] :]
    L = min(padded_length(len(answer), B), context - row["prompt_length"])
    return answer if row["truncated"] else answer + padding.tail(L - len(answer), key)


def random_steps(L: int, B: int, *keys: int) -> list[int]:
    """One slot a step: blocks from left to right, and a uniform permutation inside each."""
    slot = torch.arange(L)
    return (slot // B + uniform(*keys, slot)).argsort().argsort().tolist()


class AnyOrderSFT(Supervised):
    """The mean over rows of each row's mean cross-entropy, with no weighting by time."""

    def __init__(
        self,
        model: Denoiser,
        corpus: Corpus,
        epochs: Epochs,
        processes: Processes,
        padding: Padding,
        block_length: int,
    ) -> None:
        super().__init__(model, corpus, epochs, processes)
        self.padding, self.block_length = padding, block_length

    def losses_of(self, indices: Sequence[int], seed: int, step: int) -> Iterator[tuple[Tensor, Tally]]:
        by_length = sorted(indices, key=lambda index: -self.corpus.lengths[index])
        for some in self.micro_batches(by_length):
            total, tally = self._summed_loss(some, seed, step)
            yield total / len(indices), tally

    def _summed_loss(self, indices: Sequence[int], seed: int, step: int) -> tuple[Tensor, Tally]:
        model, rows, B = self.model, self.corpus.rows(indices), self.block_length
        answers = [
            padded_answer(row, self.padding, B, model.spec.context, f"{seed} {step} {index}")
            for index, row in zip(indices, rows, strict=True)
        ]
        steps = [
            random_steps(len(answer), B, seed, Stream.REVEAL_ORDER, step, index)
            for index, answer in zip(indices, answers, strict=True)
        ]
        prompts = [row["input_ids"][: row["prompt_length"]] for row in rows]
        batch = Trajectories.of(prompts, answers, steps).to(model.device)
        slots = batch.step >= 0
        hidden = one_pass(model, batch, slots)
        ce = cross_entropy(model.head, hidden, batch.x[slots], model.chunks(len(hidden)))
        row, slot = slots.nonzero(as_tuple=True)
        ends = slot.new_tensor([len(one["input_ids"]) for one in rows]) - batch.prompt_length
        return (ce / slots.sum(dim=1)[row]).sum(), tally_by_kind(ce, slot - ends[row])


def run(settings: AnyOrderSFTSettings) -> Path:
    """Train, and return the run's folder."""
    require(
        settings.corpus.data or not settings.recipe,
        f"--recipe {settings.recipe} needs --data: d2's file of distilled answers, or any chats.",
    )
    check_sources(settings.corpus)
    job = Job("any-order-sft", settings)
    check_max_length(settings.corpus, job.spec)
    require(job.spec.architecture, "Any-order attention needs a LLaDA or Dream model.")
    padding = Padding.for_model(job.spec, settings.padding, len(Padding.for_decoding(job.spec).pad_ids))
    require(
        not padding.hides_pads,
        "Void never shows the model its <eos>, and an any-order model reads every earlier token. "
        "Choose another --scheme.",
    )
    job.resolve(data=[absolute(source) for source in settings.corpus.data])
    name = run_name(job.settings)
    job.resolve(**padding.flags())
    if settings.training.dry_run:
        work = workload(job.settings, job.spec, partial(_widths, settings.block_length))
        return job.dry_run(padding, name, work)
    with job.claim(padding, name) as claimed:
        corpus = load_corpus(job.settings.corpus, job.spec)
        job.resolve(max_length=corpus.max_length)
        epochs = Epochs(len(corpus), settings.validation_rows, job.settings.training)
        record = {
            "data": {"fingerprint": corpus.fingerprint, "rows": len(corpus)},
            "any_order": {"block_length": settings.block_length},
        }
        job.train(
            claimed,
            padding,
            epochs.total_steps,
            record,
            lambda tuning: AnyOrderSFT(
                tuning.model, corpus, epochs, job.processes, padding, settings.block_length
            ),
        )
    return claimed.folder


def _widths(B: int, lengths: list[int], prompts: list[int], _: int) -> list[int]:
    """A pass holds the prompt, the padded answer and as many masks."""
    return [P + 2 * padded_length(T - P, B) for T, P in zip(lengths, prompts, strict=True)]


def run_name(settings: AnyOrderSFTSettings) -> str:
    usual = flatten(AnyOrderSFTSettings.preset(settings.recipe, settings.model.model_type))
    for named_elsewhere in ("recipe", "model_type", "model_path"):
        del usual[named_elsewhere]
    recipe = f"_{settings.recipe}" if settings.recipe else ""
    return f"any_order{recipe}{name_suffix(flatten(settings), usual)}"
