"""Supervised fine-tuning with Rainbow Padding (arXiv 2510.03680).

Departures from the authors' trainer: the canvas leaves room for a tail after the longest row; a cut row gets no
<eos>; and canvases, noise and loss weights are fixed for a whole step before it is split into micro-batches.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.console import say
from rainbow_padding.data.collator import IGNORED, PaddingCollator
from rainbow_padding.data.corpus.load import Corpus, check_max_length, check_sources, load_corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.flags import flatten
from rainbow_padding.method.losses import add_noise, always_mask, cross_entropy, dream_weights, llada_weights
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.job import Job, absolute
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.train.run_folder import name_suffix
from rainbow_padding.method.train.supervised import Supervised, tally_by_kind, workload
from rainbow_padding.models.denoiser import Denoiser

SAMPLED_PROMPTS = 4
SAMPLING_STEPS = 32


@dataclass(frozen=True)
class NoisyBatch:
    """All are [B, T]."""

    x0: Tensor
    visible: Tensor
    masked: Tensor
    weight: Tensor
    tail: Tensor
    """The slot's place in the tail: 0 at the first <eos>, negative before it."""

    def select(self, rows: Sequence[int], device: torch.device) -> "NoisyBatch":
        """Some rows, without the columns that none of them uses."""
        width = int(self.visible[list(rows)].sum(dim=1).max())
        return NoisyBatch(*(tensor[list(rows), :width].to(device) for tensor in vars(self).values()))


def make_batch(
    rows: Sequence[Mapping[str, Any]],
    keys: Sequence[int],
    collator: PaddingCollator,
    family: str,
    seed: int,
    step: int,
    fully_masked: float = 0,
    always_mask_eos: bool = False,
) -> NoisyBatch:
    """Pad, noise and weigh all the rows of a step."""
    batch, lengths = collator(rows), torch.tensor([len(row["input_ids"]) for row in rows])
    answer = batch["labels"] != IGNORED
    tail = torch.arange(answer.shape[1]) - lengths[:, None]
    masked, p = add_noise(answer, seed, step, torch.tensor(keys), fully_masked)
    if always_mask_eos:
        masked, p = always_mask(answer & (tail == 0), masked, p)
    if family == "dream":
        group = torch.zeros_like(lengths)
        for number, members in enumerate(collator.groups(lengths.tolist())):
            group[members] = number
        weight = dream_weights(masked, p, group)
    else:
        weight = llada_weights(masked, p, answer)
    return NoisyBatch(batch["input_ids"], batch["attention_mask"].bool(), masked, weight, tail)


def denoising_loss(model: Denoiser, batch: NoisyBatch) -> tuple[Tensor, Tally]:
    """These rows' share of the step's loss, and their plain cross-entropy by kind of token."""
    xt = batch.x0.masked_fill(batch.masked, model.spec.tokens.mask)
    hidden = model.hidden(xt, batch.masked, visible=None if batch.visible.all() else batch.visible)
    ce = cross_entropy(model.head, hidden, batch.x0[batch.masked], model.chunks(len(hidden)))
    return (batch.weight[batch.masked] * ce).sum(), tally_by_kind(ce, batch.tail[batch.masked])


class SFT(Supervised):
    def __init__(
        self,
        model: Denoiser,
        corpus: Corpus,
        epochs: Epochs,
        padding: Padding,
        settings: SFTSettings,
        processes: Processes,
    ) -> None:
        super().__init__(model, corpus, epochs, processes)
        self.settings = settings
        self.collator = PaddingCollator(padding, corpus.max_length, settings.canvas)

    def validate(self, step: int) -> Mapping[str, Any]:
        return {**super().validate(step), **self._sample_lengths()}

    def losses_of(self, indices: Sequence[int], seed: int, step: int) -> Iterator[tuple[Tensor, Tally]]:
        rows, family = self.corpus.rows(indices), self.model.spec.family
        noise = self.settings.fully_masked, bool(self.settings.always_mask_eos)
        batch = make_batch(rows, indices, self.collator, family, seed, step, *noise)
        order = [
            row for group in self.collator.groups([len(row["input_ids"]) for row in rows]) for row in group
        ]
        for some in self.micro_batches(order):
            yield denoising_loss(self.model, batch.select(some, self.model.device))

    def _sample_lengths(self) -> dict[str, float]:
        """Overflow shows in the length of sampled answers long before it shows in any loss."""
        rows = self.corpus.rows((self.epochs.validation or self.epochs.training.tolist())[:SAMPLED_PROMPTS])
        prompts = [row["input_ids"][: row["prompt_length"]] for row in rows if row["prompt_length"]]
        if not (prompts and self.settings.sample_length):
            return {}
        length = min(self.settings.sample_length, self.model.spec.context - max(map(len, prompts)))
        batch_size = self.settings.training.batch_size
        settings = SamplerSettings(
            gen_length=length, steps=min(length, SAMPLING_STEPS), batch_size=batch_size, any_order=False
        )
        answers = Sampler(self.model, settings, self.collator.padding)(prompts)
        return {"sample_length": sum(answer.length for answer in answers) / len(answers)}


def run(settings: SFTSettings) -> Path:
    """Train, and return the run's folder."""
    check_sources(settings.corpus)
    job = Job("sft", settings)
    padding = Padding.for_model(job.spec, settings.padding)
    check_max_length(settings.corpus, job.spec)
    job.resolve(data=[absolute(source) for source in settings.corpus.data])
    if settings.always_mask_eos is None:
        job.resolve(always_mask_eos=padding.hides_pads)
    name = run_name(job.settings, padding)
    job.resolve(**padding.flags())
    if settings.training.dry_run:
        return job.dry_run(
            padding, name, workload(job.settings, job.spec, partial(_widths, padding, settings))
        )
    with job.claim(padding, name) as claimed:
        corpus = load_corpus(job.settings.corpus, job.spec)
        job.resolve(max_length=corpus.max_length)
        epochs = Epochs(len(corpus), settings.validation_rows, job.settings.training)
        say(
            f"{len(epochs.training):,} rows to train on and {len(epochs.validation)} to validate. "
            f"Padding: {padding.describe()}."
        )
        job.train(
            claimed,
            padding,
            epochs.total_steps,
            {"data": {"fingerprint": corpus.fingerprint, "rows": len(corpus)}},
            lambda tuning: SFT(tuning.model, corpus, epochs, padding, job.settings, job.processes),
        )
    return claimed.folder


def _widths(
    padding: Padding, settings: SFTSettings, lengths: list[int], prompts: list[int], most: int
) -> list[int]:
    return PaddingCollator(padding, most, settings.canvas).widths(lengths, prompts)


def run_name(settings: SFTSettings, padding: Padding) -> str:
    """The authors' pattern, with a suffix for whatever else departs from the recipe."""
    flags = flatten(settings)
    recipe = flatten(SFTSettings.recipe(settings.model.model_type, has_data=bool(settings.corpus.data)))
    if flags["always_mask_eos"] == padding.hides_pads:  # the scheme's own choice
        del recipe["always_mask_eos"]
    in_pattern = (
        "learning_rate",
        "lora_rank",
        "full_finetune",
        "scheme",
        "pad_num",
        "model_type",
        "model_path",
    )
    suffix = name_suffix(flags, {name: value for name, value in recipe.items() if name not in in_pattern})
    kind, rank = ("full", "") if flags["full_finetune"] else ("lora", f"_rank{flags['lora_rank']}")
    pads = f"pad{len(padding.pad_ids)}" + (
        "" if padding.scheme in ("eos", "rainbow") else f"_{padding.scheme}"
    )
    warm = "_warm" if flags["resume_dir"] else ""
    return f"sft_{flags['learning_rate']}_{kind}_epoch{flags['epochs']}{rank}_{pads}{suffix}{warm}"
