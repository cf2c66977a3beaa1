"""Fine-tune a model with Rainbow Padding (arXiv 2510.03680).

Departures from the authors' trainer: the canvas leaves room for a tail after the longest row; a cut row gets no
<eos>; and canvases, noise and loss weights are fixed for a whole step before it is split into micro-batches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.console import counted, say
from rainbow_padding.data.collator import IGNORED, PaddingCollator
from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus, needs_download
from rainbow_padding.data.corpus.store import Corpus, prompt_of
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.settings import DEFAULT_MAX_LENGTH
from rainbow_padding.errors import require
from rainbow_padding.extensions import look_up, short_name
from rainbow_padding.flags import override
from rainbow_padding.method import losses
from rainbow_padding.method.noise import NOISES, Noised, change_noise
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.metrics import Tally, tally_by_kind
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.tuning_run import TuningRun, resolve_model
from rainbow_padding.method.trajectories import pack
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import Family
from rainbow_padding.models.lora.tuning import Tuning

SAMPLED_PROMPTS = 4
SAMPLING_STEPS = 32

SFTRun = TuningRun[SFTSettings]


def run(flags: SFTSettings, when_trained: Callable[[Tuning], None] = lambda _: None) -> Path:
    """Train, and return the run's folder. `when_trained` gets the weights, if any had to be loaded."""
    run = resolve(flags)
    settings = run.settings
    if settings.training.dry_run and needs_download(settings.corpus, run.spec):
        max_length = settings.corpus.max_length or min(DEFAULT_MAX_LENGTH, run.spec.context)
        return run.show_plan(Workload.without_data(settings.training, max_length))

    with run.locked():
        corpus = load_corpus(settings.corpus, run.spec)
        epochs, eval_corpus = split(run, corpus)
        group_size = run.spec.family.group_size
        collator = PaddingCollator(run.padding, corpus.max_length, settings.canvas, group_size)
        say(
            f"{counted(len(epochs.training), 'row')} to train on and {len(epochs.validation)} to validate. "
            f"Padding: {run.padding.describe()}."
        )
        widths = []
        for step, indices in enumerate(epochs.first_epoch()):
            lengths = corpus.lengths[indices].tolist()
            prompt_lengths = corpus.prompt_lengths[indices].tolist()
            widths.append(collator.widths(lengths, prompt_lengths, _canvas_key(settings, step)))
        if tuning := run.load_for(corpus, widths, epochs.total_steps):
            train(run, tuning, corpus, eval_corpus, epochs, collator)
            when_trained(tuning)
    return run.folder


def split(run: SFTRun, corpus: Corpus) -> tuple[Epochs, Corpus]:
    """Return the epochs, and the corpus of their validation rows. `corpus` loses the rows of --eval_data."""
    settings = run.settings
    if not settings.eval_data:
        return Epochs(len(corpus), settings.validation_rows, settings.training), corpus
    if settings.training.dry_run and needs_download(settings.eval_corpus, run.spec):
        return Epochs(len(corpus), 0, settings.training), corpus
    eval_corpus = load_corpus(replace(settings.eval_corpus, max_length=corpus.max_length), run.spec)
    require(
        eval_corpus.enable_thinking == corpus.enable_thinking,
        "Only one of --data and --eval_data has reasoning traces, so their prompts differ. Add --reasoning drop.",
    )
    say(f"Left out of training: {counted(corpus.leave_out(eval_corpus), 'row')} that --eval_data has too.")
    require(len(corpus), "--eval_data has every training row. Give other rows, or another --eval_split.")
    epochs = Epochs(len(corpus), 0, settings.training)
    epochs.validation = list(range(len(eval_corpus)))
    return epochs, eval_corpus


def resolve(flags: SFTSettings) -> SFTRun:
    """Fill in all that depends on the model. Only --max_length has to wait for the data."""
    check_sources(flags.corpus)
    check_sources(flags.eval_corpus, "--eval_data")
    settings, spec, resume = resolve_model(flags)
    check_max_length(settings.corpus, spec)
    look_up(losses.LOSS_WEIGHTS, settings.loss_weights or spec.family.loss_weights, "--loss_weights")
    look_up(NOISES, settings.noise or "uniform", "--noise")
    padding = Padding.for_model(spec, settings.padding)  # one <eos>, then a cycle of --pad_num pads
    padding.require_writable()
    if settings.always_mask_eos is None:
        settings = replace(settings, always_mask_eos=padding.is_void)
    return TuningRun("sft", settings, spec, padding, resume, default_name(settings, padding))


def train(
    run: SFTRun,
    tuning: Tuning,
    corpus: Corpus,
    eval_corpus: Corpus,
    epochs: Epochs,
    collator: PaddingCollator,
) -> None:
    model = tuning.model
    settings = run.settings
    with run.trainer(tuning) as trainer:
        for step in trainer.steps():
            indices = epochs.rows(step)
            batch = make_batch(corpus.rows(indices), indices, step, collator, run.spec.family, settings)
            for micro_batch in batch.micro_batches(run.processes, run.training.batch_size, model.device):
                loss, tally = denoising_loss(model, micro_batch, run.padding.pad_ids)
                trainer.backward(loss, tally)
            trainer.finish_step({"tokens": int(batch.attention_mask.sum())})
            if trainer.should_validate:
                scores = validate(run, model.eval(), eval_corpus, epochs, collator)
                trainer.log_validation(scores | sample_length(run, model, eval_corpus, epochs))


@dataclass(frozen=True)
class NoisyBatch:
    """A batch holds padded rows with their masks and loss weights. Every tensor is [B, T]."""

    x0: Tensor
    """The clean tokens are the prompt, the answer and the padding's tail."""
    attention_mask: Tensor
    masked: Tensor
    weight: Tensor
    """A masked slot's cross-entropy counts this much in the step's loss."""
    tail: Tensor
    """A slot's place in the tail is 0 at the first <eos>, and negative before it."""
    positions: Tensor | None = None
    """The slots keep these positions when --noise has taken others out of a row."""
    any_pad: Tensor | None = None
    """Where --noise sets this, every pad is a right prediction."""

    def micro_batches(self, processes: Processes, size: int, device: torch.device) -> Iterator["NoisyBatch"]:
        """Yield the micro-batches that this process has to run."""
        widths = self.attention_mask.sum(dim=1).tolist()
        for rows in processes.even_micro_batches(list(range(len(widths))), widths, size):
            yield self.select(rows, device)

    def select(self, rows: Sequence[int], device: torch.device) -> "NoisyBatch":
        """Return these rows, without the columns that none of them uses."""
        width = int(self.attention_mask[list(rows)].sum(dim=1).max())
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return NoisyBatch(**{name: tensor[list(rows), :width].to(device) for name, tensor in tensors.items()})


def make_batch(
    rows: Sequence[Mapping[str, Any]],
    indices: Sequence[int],
    step: int,
    collator: PaddingCollator,
    family: Family,
    settings: SFTSettings,
) -> NoisyBatch:
    """Pad, mask and weigh all the rows of a step. Rows that share a canvas come out next to each other.

    `indices` are the rows' numbers in the corpus. With the seed and the step, they fix the noise.
    """
    padded = collator(rows, _canvas_key(settings, step))
    x0 = padded["input_ids"]
    answer = padded["labels"] != IGNORED  # the tail of <eos> and pads is part of it
    lengths = [len(row["input_ids"]) for row in rows]
    groups = collator.groups(lengths)
    group = torch.zeros(len(rows), dtype=torch.long)
    for number, members in enumerate(groups):
        group[members] = number
    order = list(chain(*groups))

    seed = settings.training.seed
    masked, p = losses.add_noise(answer, seed, step, torch.tensor(indices), settings.fully_masked)
    noised = Noised(
        x0=x0,
        answer=answer,
        tail=torch.arange(x0.shape[1]) - torch.tensor(lengths)[:, None],
        masked=masked,
        p=p,
        visible=padded["attention_mask"].bool(),
        factor=torch.ones(x0.shape),
        any_pad=torch.zeros_like(masked),
        row=torch.tensor(indices),
        group=group,
        keys=(seed, step),
    )
    if settings.noise:
        noised = change_noise(replace(noised, p=p.expand_as(x0)), settings.noise)
        order = noised.group.argsort(stable=True).tolist()

    masked = noised.masked
    p = noised.p
    if settings.always_mask_eos:
        masked, p = losses.always_mask(noised.answer & (noised.tail == 0), masked, p)
    rule = settings.loss_weights or family.loss_weights
    weight = look_up(losses.LOSS_WEIGHTS, rule, "--loss_weights")(masked, p, noised.answer, noised.group)
    fits = getattr(weight, "shape", None) == masked.shape
    require(fits, f"--loss_weights {rule} must return a tensor [B, T].")
    tensors = [noised.x0, noised.visible, masked & noised.visible, weight * noised.factor, noised.tail]
    if settings.noise:  # it may have hidden slots, so move each row's visible slots side by side
        positions = torch.arange(masked.shape[1]).expand_as(masked)
        tensors = pack(noised.visible, *tensors, positions, noised.any_pad)[1:]
    return NoisyBatch(*tensors).select(order, x0.device)


def denoising_loss(model: Denoiser, batch: NoisyBatch, pad_ids: Sequence[int] = ()) -> tuple[Tensor, Tally]:
    """Return these rows' share of the step's loss, and their plain cross-entropy by kind of token."""
    xt = batch.x0.masked_fill(batch.masked, model.spec.tokens.mask)
    attention_mask = None if batch.attention_mask.all() else batch.attention_mask
    hidden = model.hidden(xt, batch.masked, positions=batch.positions, visible=attention_mask)
    x0 = batch.x0[batch.masked]
    chunks = model.chunks(len(hidden))
    if batch.any_pad is not None and pad_ids and batch.any_pad.any():
        any_pad = batch.any_pad[batch.masked]
        ce = losses.any_pad_cross_entropy(model.head, hidden, x0, any_pad, pad_ids, chunks)
    else:
        ce = losses.cross_entropy(model.head, hidden, x0, chunks)
    return (batch.weight[batch.masked] * ce).sum(), tally_by_kind(ce, batch.tail[batch.masked])


@torch.no_grad()
def validate(
    run: SFTRun, model: Denoiser, corpus: Corpus, epochs: Epochs, collator: PaddingCollator
) -> dict[str, float]:
    """Return the losses on the held-out rows. Their noise is the same at every step and in every run."""
    settings = override(run.settings, {"seed": 0, "noise": None})
    tallies = []
    for indices in epochs.validation_batches():
        batch = make_batch(corpus.rows(indices), indices, 0, collator, run.spec.family, settings)
        for micro_batch in batch.micro_batches(run.processes, run.training.batch_size, model.device):
            loss, tally = denoising_loss(model, micro_batch, run.padding.pad_ids)
            tallies.append({"loss": (loss * len(indices), len(micro_batch.x0)), **tally})
    return run.means(tallies, prefix="val_")


def sample_length(run: SFTRun, model: Denoiser, corpus: Corpus, epochs: Epochs) -> dict[str, float]:
    """Return the mean length of a few decoded answers, which shows overflow long before any loss does."""
    settings = run.settings
    rows = corpus.rows((epochs.validation or epochs.training.tolist())[:SAMPLED_PROMPTS])
    prompts = [prompt_of(row) for row in rows if row["prompt_length"]]
    if not (prompts and settings.sample_length):
        return {}
    L = min(settings.sample_length, model.spec.context - max(map(len, prompts)))
    decoding = SamplerSettings(
        gen_length=L, steps=min(L, SAMPLING_STEPS), batch_size=settings.training.batch_size, any_order=False
    )
    answers = Sampler(model, decoding, run.padding)(prompts)
    return {"sample_length": sum(answer.length - answer.pad_count for answer in answers) / len(answers)}


def default_name(settings: SFTSettings, padding: Padding) -> str:
    """Name a run by the authors' pattern, with a suffix for whatever else departs from the recipe."""
    training = settings.training
    kind = "full" if settings.adapter.full_finetune else "lora"
    rank = f"_rank{settings.adapter.lora_rank}" if kind == "lora" else ""
    scheme = "" if padding.scheme in ("eos", "rainbow") else f"_{short_name(padding.scheme)}"
    stem = f"sft_{training.learning_rate}_{kind}_epoch{training.epochs}{rank}_pad{len(padding.pad_ids)}"
    recipe = SFTSettings.recipe(settings.model.model_type, has_data=bool(settings.corpus.data))
    in_stem = ("learning_rate", "lora_rank", "full_finetune", "scheme", "pad_num")
    name = run_name(stem + scheme, settings, replace(recipe, always_mask_eos=padding.is_void), in_stem)
    return f"{name}_warm" if training.resume_dir else name


def _canvas_key(settings: SFTSettings, step: int) -> str:
    """Return the key that fixes a step's random canvases and random pads."""
    return f"{settings.training.seed} {step} "
