"""Gradient checkpointing costs half as much time again, so it is on only where the memory needs it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from rainbow_padding.console import warn
from rainbow_padding.cost import in_units
from rainbow_padding.errors import is_out_of_memory
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.train.dry_run import FLOAT32, Workload, estimate_memory
from rainbow_padding.models import sharding
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import seeded
from rainbow_padding.models.loading import is_large
from rainbow_padding.models.lora.tuning import Tuning
from rainbow_padding.models.settings import ModelSettings

USABLE_SHARE = 0.8
"""A run may plan on this share of the free memory. The allocator's slack and the kernels' workspaces take the rest."""
SPARE_SHARE = 0.1
"""The trial pass must leave this share of the free memory, since later passes find it more fragmented."""


class Choice(NamedTuple):
    is_on: bool
    reason: str
    spare_bytes: int | None = None
    """If the choice rests on the estimate, the largest pass must leave this much free."""


def choose(
    requested: bool | None,
    tuning: Tuning,
    settings: ModelSettings,
    work: Workload,
    device: torch.device,
    free: int | None,
) -> Choice:
    """Decide from the device's `free` bytes before the model is loaded. `tuning` may be on the meta device."""
    if sharding.recomputes_activations():
        return Choice(True, "the launcher's fsdp_activation_checkpointing says so")
    if requested is not None:
        return Choice(requested, "the settings say so")
    # Under FSDP a wrong guess cannot be undone: the other processes would wait in the pass that failed.
    if free is None or not tuning.model.blocks() or sharding.shard_count() > 1:
        is_on = is_large(tuning.model)
        return Choice(is_on, f"the model is {'large' if is_on else 'small'}, and its fit cannot be checked")
    needed = sum(estimate_memory(tuning, settings, work, device, recompute=False).values())
    reason = f"without it the run needs about {in_units(needed)}, and {in_units(free)} are free"
    if needed > USABLE_SHARE * free:
        return Choice(True, f"{reason}, of which a fifth is kept in reserve")
    adam_moments = 2 * FLOAT32 * tuning.count
    return Choice(False, reason, adam_moments + int(SPARE_SHARE * free))


def misfits(tuning: Tuning, settings: ModelSettings, work: Workload, is_on: bool, free: int) -> Iterator[str]:
    """If the run does not fit a GPU with `free` bytes, say so, and what would make it fit."""

    def needed(rows: int, recompute: bool, is_4bit: bool | None) -> int:
        smaller = replace(work, rows=rows, decoded_rows=0)  # the sampler lowers its own batch
        flags = replace(settings, load_in_4bit=is_4bit)
        return sum(estimate_memory(tuning, flags, smaller, torch.device("cuda"), recompute).values())

    if (size := needed(work.rows, is_on, settings.load_in_4bit)) > (usable := USABLE_SHARE * free):
        fixes = (
            f"--batch_size {rows} --gradient_checkpointing true{' --load_in_4bit' * is_4bit}"
            for is_4bit, rows in product((False, True), range(work.rows, 0, -1))
            if needed(rows, True, is_4bit) <= usable
        )
        fix = next(fixes, "a larger card, or LoRA of a low rank")
        yield (
            f"Training needs {in_units(size)}, and a card has {in_units(usable)} to plan on. "
            f"For the training (in repair and study, through --sft_flags or --rl_flags), try {fix}."
        )


def apply(choice: Choice, model: Denoiser, work: Workload) -> None:
    """Turn checkpointing on if it was chosen, or if the largest pass proves the estimate wrong.

    That pass is not tried on a CPU, where one that does not fit would get the process killed.
    """
    is_on = choice.is_on
    if choice.spare_bytes is not None and model.device.type != "cpu":
        is_on = not _fits(model, work, choice.spare_bytes)
        torch.cuda.empty_cache()  # NCCL cannot use what the allocator holds on to
        if is_on:
            warn(
                f"A trial pass of {work.rows} x {work.width:,} tokens left too little memory, so gradient "
                "checkpointing is on after all. Results do not change."
            )
    if is_on:
        model.enable_gradient_checkpointing()


def _fits(model: Denoiser, work: Workload, spare_bytes: int) -> bool:
    """Run the largest pass with every slot scored. It leaves no gradient, and uses up no random number."""
    try:
        with seeded(0, model.device):
            _spare = torch.empty(spare_bytes, dtype=torch.uint8, device=model.device)
            tokens = torch.zeros(work.rows, work.width, dtype=torch.long, device=model.device)
            hidden = model.train().hidden(tokens, tokens == 0)
            cross_entropy(model.head, hidden, tokens.flatten(), model.chunks(len(hidden))).sum().backward()
    except RuntimeError as error:
        if is_out_of_memory(error):
            return False
        raise
    finally:
        model.eval().zero_grad()
    return True
