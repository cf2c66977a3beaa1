"""Any-order fine-tuning predicts each token from those before it in a random order, all in one pass.

Departures from d2's trainer: rows are batched; a row over --max_length is cut, and gets no <eos>; the answer's
tail may be a rainbow; and Dream works too.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus, needs_download
from rainbow_padding.data.corpus.store import Corpus, answer_of, prompt_of
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.settings import DEFAULT_MAX_LENGTH
from rainbow_padding.errors import require
from rainbow_padding.method.any_order.attention import one_pass
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.metrics import Tally, tally_by_kind
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.tuning_run import TuningRun, resolve_model
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.lora.tuning import Tuning

AnyOrderRun = TuningRun[AnyOrderSFTSettings]


def run(flags: AnyOrderSFTSettings) -> Path:
    """Train, and return the run's folder."""
    run = resolve(flags)
    settings = run.settings
    if settings.training.dry_run and needs_download(settings.corpus, run.spec):
        max_length = settings.corpus.max_length or min(DEFAULT_MAX_LENGTH, run.spec.context)
        width = 2 * padded_length(max_length, settings.block_length)
        return run.show_plan(Workload.without_data(settings.training, width))

    with run.locked():
        corpus = load_corpus(settings.corpus, run.spec)
        epochs = Epochs(len(corpus), settings.validation_rows, settings.training)
        widths = [_widths(corpus, indices, settings.block_length) for indices in epochs.first_epoch()]
        if tuning := run.load_for(corpus, widths, epochs.total_steps):
            train(run, tuning, corpus, epochs)
    return run.folder


def resolve(flags: AnyOrderSFTSettings) -> AnyOrderRun:
    """Fill in all that depends on the model, and refuse what does not fit it."""
    require(
        flags.corpus.data or not flags.recipe,
        f"--recipe {flags.recipe} needs --data: d2's file of distilled answers, or any chats.",
    )
    check_sources(flags.corpus)
    settings, spec, resume = resolve_model(flags)
    check_max_length(settings.corpus, spec)
    require(not spec.family.is_masked_lm, "Any-order attention does not work on a masked LM.")
    padding = Padding.for_model(spec, settings.padding, len(Padding.for_decoding(spec).pad_ids))
    padding.require_writable()
    require(
        not padding.is_void,
        "Void never shows the model its <eos>, and an any-order model reads every earlier token. "
        "Choose another --scheme.",
    )
    stem = f"any_order_{settings.recipe}" if settings.recipe else "any_order"
    recipe = AnyOrderSFTSettings.preset(settings.recipe, spec.model_type)
    name = run_name(stem, settings, recipe, in_stem=["recipe"])
    return TuningRun("any-order-sft", settings, spec, padding, resume, name, settings.block_length)


def train(run: AnyOrderRun, tuning: Tuning, corpus: Corpus, epochs: Epochs) -> None:
    with run.trainer(tuning) as trainer:
        for step in trainer.steps():
            indices = epochs.rows(step)
            for batch, lengths in micro_batches(run, corpus, indices, run.settings.training.seed, step):
                loss, tally = any_order_loss(tuning.model, batch.to(tuning.model.device), lengths)
                trainer.backward(loss / len(indices), tally)
            trainer.finish_step()
            if trainer.should_validate:
                trainer.log_validation(validate(run, tuning.model.eval(), corpus, epochs))


def micro_batches(
    run: AnyOrderRun, corpus: Corpus, indices: Sequence[int], seed: int, step: int
) -> Iterator[tuple[Trajectories, list[int]]]:
    """Yield this process's share of the rows, each padded and with an order to be revealed in, and their lengths."""
    block_length = run.settings.block_length
    longest_first = sorted(indices, key=lambda index: -corpus.lengths[index])
    widths = _widths(corpus, longest_first, block_length)
    for micro_batch in run.processes.even_micro_batches(longest_first, widths, run.training.batch_size):
        prompts = []
        answers = []
        orders = []
        for index, row in zip(micro_batch, corpus.rows(micro_batch), strict=True):
            answer = padded_answer(row, run.padding, block_length, run.spec.context, f"{seed} {step} {index}")
            prompts.append(prompt_of(row))
            answers.append(answer)
            orders.append(random_steps(len(answer), block_length, seed, Stream.REVEAL_ORDER, step, index))
        yield Trajectories.of(prompts, answers, orders), corpus.lengths[micro_batch].tolist()


def padded_length(length: int, block_length: int) -> int:
    """An answer is padded to whole blocks, with 2 to block_length + 1 tokens."""
    return ((length + 1) // block_length + 1) * block_length


def padded_answer(
    row: Mapping[str, Any], padding: Padding, block_length: int, context: int, key: str = ""
) -> list[int]:
    answer = answer_of(row)
    L = min(padded_length(len(answer), block_length), context - row["prompt_length"])
    tail_length = 0 if row["truncated"] else L - len(answer)
    return answer + padding.tail(tail_length, key, answer, len(row["input_ids"]))


def random_steps(L: int, block_length: int, *keys: int) -> list[int]:
    """Draw the step that reveals each slot: blocks go from left to right, in a uniform permutation inside each."""
    slot = torch.arange(L)
    return (slot // block_length + uniform(*keys, slot)).argsort().argsort().tolist()


def any_order_loss(model: Denoiser, batch: Trajectories, lengths: Sequence[int]) -> tuple[Tensor, Tally]:
    """Sum each row's mean cross-entropy, with no weighting by time. `lengths` are the rows' before padding."""
    slots = batch.step >= 0
    hidden = one_pass(model, batch, slots)
    ce = cross_entropy(model.head, hidden, batch.x[slots], model.chunks(len(hidden)))
    row, slot = slots.nonzero(as_tuple=True)
    answer_lengths = slot.new_tensor(lengths) - batch.prompt_length
    return (ce / slots.sum(dim=1)[row]).sum(), tally_by_kind(ce, slot - answer_lengths[row])


@torch.no_grad()
def validate(run: AnyOrderRun, model: Denoiser, corpus: Corpus, epochs: Epochs) -> dict[str, float]:
    """Return the losses on the held-out rows. Their orders are the same at every step and in every run."""
    tallies = []
    for indices in epochs.validation_batches():
        for batch, lengths in micro_batches(run, corpus, indices, seed=0, step=0):
            loss, tally = any_order_loss(model, batch.to(model.device), lengths)
            tallies.append({"loss": (loss, len(batch)), **tally})
    return run.means(tallies, prefix="val_")


def _widths(corpus: Corpus, indices: Sequence[int], block_length: int) -> list[int]:
    """Count the tokens that are fed for each row: the prompt, the padded answer and as many masks."""
    lengths = zip(corpus.lengths[indices].tolist(), corpus.prompt_lengths[indices].tolist(), strict=True)
    return [P + 2 * padded_length(T - P, block_length) for T, P in lengths]
