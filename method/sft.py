"""Supervised fine-tuning with Rainbow Padding (arXiv 2510.03680).

Departures from the authors' trainer: the canvas leaves room for a tail after the longest row; a cut row gets no
<eos>; and canvases, noise and loss weights are fixed for a whole step before it is split into micro-batches.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.console import counted, say
from rainbow_padding.data.collator import IGNORED, PaddingCollator
from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.extensions import look_up, short_name
from rainbow_padding.flags import override
from rainbow_padding.method.losses import (
    LOSS_WEIGHTS,
    add_noise,
    always_mask,
    any_pad_cross_entropy,
    cross_entropy,
)
from rainbow_padding.method.noise import NOISES, Noised, change_noise
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.job import Job, Start
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.supervised import TOKENS, Supervised, tally_by_kind, training_data, workload
from rainbow_padding.method.trajectories import pack
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import Family
from rainbow_padding.models.settings import absolute

SAMPLED_PROMPTS = 4
SAMPLING_STEPS = 32


def run(flags: SFTSettings) -> Path:
    """Train, and return the run's folder."""
    check_sources(flags.corpus)
    start = Start.find(flags)
    padding = Padding.for_model(start.spec, flags.padding)  # one <eos>, then a cycle of --pad_num pads
    settings = resolve(flags, start, padding)
    job = Job("sft", start, settings, padding, default_name(settings, padding))
    widths = partial(_widths, settings, start, padding)
    if settings.training.dry_run:
        return job.dry_run(workload(settings, start, widths))

    with job.claim() as claimed:
        corpus = load_corpus(settings.corpus, start.spec)
        epochs = Epochs(len(corpus), settings.validation_rows, settings.training)
        collator = _collator(settings, start, padding, corpus.max_length)
        say(
            f"{counted(len(epochs.training), 'row')} to train on and {len(epochs.validation)} to validate. "
            f"Padding: {padding.describe()}."
        )
        if (tuning := job.load(claimed, training_data(corpus, epochs, widths))) is None:
            return claimed.folder
        model = tuning.model

        def losses(
            indices: Sequence[int], seed: int, step: int, noise: str | None = None
        ) -> Iterator[tuple[Tensor, Tally]]:
            batch, groups = make_batch(
                corpus.rows(indices),
                indices,
                collator,
                model.spec.family,
                seed=seed,
                step=step,
                canvas_key=f"{seed} {step} ",
                fully_masked=settings.fully_masked,
                always_mask_eos=bool(settings.always_mask_eos),
                loss_weights=settings.loss_weights,
                noise=noise,
            )
            order = [*chain(*groups)]
            fed = batch.visible[order].sum(dim=1).tolist()
            for some in start.processes.even_micro_batches(order, fed, settings.training.batch_size):
                loss, tally = denoising_loss(model, batch.select(some, model.device), padding.pad_ids)
                yield loss, {**tally, TOKENS: (sum(fed), 1)}

        sample = partial(_sample_lengths, model, corpus, epochs, padding, settings)
        own = partial(losses, noise=settings.noise)  # validation has the usual noise, so that runs compare
        job.train(claimed, tuning, Supervised(epochs, start.processes, own, sample, losses))
    return claimed.folder


@dataclass(frozen=True)
class NoisyBatch:
    """All are [B, T]."""

    x0: Tensor
    visible: Tensor
    masked: Tensor
    weight: Tensor
    tail: Tensor
    """The slot's place in the tail: 0 at the first <eos>, negative before it."""
    positions: Tensor | None = None
    """Where --noise has taken slots out of a row."""
    any_pad: Tensor | None = None

    def select(self, rows: Sequence[int], device: torch.device) -> "NoisyBatch":
        """Some rows, without the columns that none of them uses."""
        width = int(self.visible[list(rows)].sum(dim=1).max())
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return NoisyBatch(**{name: tensor[list(rows), :width].to(device) for name, tensor in tensors.items()})

    def packed(self) -> "NoisyBatch":
        """With each row's visible slots side by side."""
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        tensors |= {
            "masked": self.masked & self.visible,
            "positions": torch.arange(self.x0.shape[1]).expand_as(self.x0),
        }
        return NoisyBatch(**dict(zip(tensors, pack(self.visible, *tensors.values())[1:], strict=True)))


def make_batch(
    rows: Sequence[Mapping[str, Any]],
    indices: Sequence[int],
    collator: PaddingCollator,
    family: Family,
    *,
    seed: int,
    step: int,
    canvas_key: str = "",
    fully_masked: float = 0,
    always_mask_eos: bool = False,
    loss_weights: str | None = None,
    noise: str | None = None,
) -> tuple[NoisyBatch, list[list[int]]]:
    """Pad, mask and weigh all the rows of a step. Also returns the groups of rows that share a canvas."""
    lengths = [len(row["input_ids"]) for row in rows]
    padded, groups = collator(rows, canvas_key), collator.groups(lengths)
    x0, answer = padded["input_ids"], padded["labels"] != IGNORED
    tail = torch.arange(x0.shape[1]) - torch.tensor(lengths)[:, None]
    group = torch.zeros(len(rows), dtype=torch.long)
    for number, members in enumerate(groups):
        group[members] = number
    row, visible = torch.tensor(indices), padded["attention_mask"].bool()

    masked, p = add_noise(answer, seed, step, row, fully_masked)
    factor, any_pad = torch.ones(x0.shape), torch.zeros_like(masked)
    step_rows = Noised(x0, answer, tail, masked, p, visible, factor, any_pad, row, group, (seed, step))
    if noise:
        step_rows = change_noise(replace(step_rows, p=p.expand_as(x0)), noise)
        groups = [(step_rows.group == number).nonzero()[:, 0].tolist() for number in step_rows.group.unique()]
    batch = weighed(step_rows, loss_weights or family.loss_weights, always_mask_eos)
    return (replace(batch, any_pad=step_rows.any_pad).packed() if noise else batch), groups


def weighed(rows: Noised, loss_weights: str, always_mask_eos: bool) -> NoisyBatch:
    masked, p = rows.masked, rows.p
    if always_mask_eos:
        masked, p = always_mask(rows.answer & (rows.tail == 0), masked, p)
    weight = look_up(LOSS_WEIGHTS, loss_weights, "--loss_weights")(masked, p, rows.answer, rows.group)
    require(
        getattr(weight, "shape", None) == masked.shape,
        f"--loss_weights {loss_weights} must return a tensor [B, T].",
    )
    return NoisyBatch(rows.x0, rows.visible, masked, weight * rows.factor, rows.tail)


def denoising_loss(model: Denoiser, batch: NoisyBatch, pads: Sequence[int] = ()) -> tuple[Tensor, Tally]:
    """These rows' share of the step's loss, and their plain cross-entropy by kind of token."""
    xt, visible = batch.x0.masked_fill(batch.masked, model.spec.tokens.mask), batch.visible
    hidden = model.hidden(
        xt, batch.masked, positions=batch.positions, visible=None if visible.all() else visible
    )
    x0, chunks = batch.x0[batch.masked], model.chunks(len(hidden))
    if batch.any_pad is not None and pads and batch.any_pad.any():
        ce = any_pad_cross_entropy(model.head, hidden, x0, batch.any_pad[batch.masked], pads, chunks)
    else:
        ce = cross_entropy(model.head, hidden, x0, chunks)
    return (batch.weight[batch.masked] * ce).sum(), tally_by_kind(ce, batch.tail[batch.masked])


def resolve(flags: SFTSettings, start: Start, padding: Padding) -> SFTSettings:
    """Fill in all that depends on the model. Only --max_length has to wait for the data."""
    check_max_length(flags.corpus, start.spec)
    look_up(LOSS_WEIGHTS, flags.loss_weights or start.spec.family.loss_weights, "--loss_weights")
    look_up(NOISES, flags.noise or "uniform", "--noise")
    own = {
        "data": [absolute(source) for source in flags.corpus.data],
        "always_mask_eos": padding.is_void if flags.always_mask_eos is None else flags.always_mask_eos,
    }
    return override(flags, start.flags(flags.training) | own)


def default_name(settings: SFTSettings, padding: Padding) -> str:
    """The authors' pattern, with a suffix for whatever else departs from the recipe."""
    training, adapter = settings.training, settings.adapter
    kind, rank = ("full", "") if adapter.full_finetune else ("lora", f"_rank{adapter.lora_rank}")
    scheme = "" if padding.scheme in ("eos", "rainbow") else f"_{short_name(padding.scheme)}"
    stem = (
        f"sft_{training.learning_rate}_{kind}_epoch{training.epochs}{rank}_pad{len(padding.pad_ids)}{scheme}"
    )
    recipe = SFTSettings.recipe(settings.model.model_type, has_data=bool(settings.corpus.data))
    in_stem = ("learning_rate", "lora_rank", "full_finetune", "scheme", "pad_num")
    name = run_name(stem, settings, replace(recipe, always_mask_eos=padding.is_void), in_stem)
    return f"{name}_warm" if training.resume_dir else name


def _collator(settings: SFTSettings, start: Start, padding: Padding, max_length: int) -> PaddingCollator:
    group_size = start.spec.family.group_size
    return PaddingCollator(padding, max_length, settings.canvas, group_size)


def _widths(
    settings: SFTSettings,
    start: Start,
    padding: Padding,
    lengths: list[int],
    prompts: list[int],
    most: int,
    step: int,
) -> list[int]:
    key = f"{settings.training.seed} {step} "
    return _collator(settings, start, padding, most).widths(lengths, prompts, key)


def _sample_lengths(
    model: Denoiser, corpus: Corpus, epochs: Epochs, padding: Padding, settings: SFTSettings
) -> dict[str, float]:
    """Overflow shows in the length of sampled answers long before it shows in any loss."""
    rows = corpus.rows((epochs.validation or epochs.training.tolist())[:SAMPLED_PROMPTS])
    prompts = [row["input_ids"][: row["prompt_length"]] for row in rows if row["prompt_length"]]
    if not (prompts and settings.sample_length):
        return {}
    L = min(settings.sample_length, model.spec.context - max(map(len, prompts)))
    decoding = SamplerSettings(
        gen_length=L, steps=min(L, SAMPLING_STEPS), batch_size=settings.training.batch_size, any_order=False
    )
    answers = Sampler(model, decoding, padding)(prompts)
    return {"sample_length": sum(answer.length - answer.pad_count for answer in answers) / len(answers)}
