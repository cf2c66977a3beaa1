"""Say what a run will do, and for --dry_run how much memory it would need. No weights are read."""

import math
from dataclasses import dataclass, field

import torch
from peft.tuners.lora import LoraLayer

from rainbow_padding.budget import assume
from rainbow_padding.console import counted, say, show_table
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work, announce, in_units, in_words
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models import four_bit, sharding
from rainbow_padding.models.denoiser import LOGITS_PER_CHUNK, Denoiser
from rainbow_padding.models.loading import choose_dtype, skeleton
from rainbow_padding.models.lora.tuning import Tuning
from rainbow_padding.models.settings import ModelSettings

FLOAT32 = 4
PAPER_ROWS = 500_000
PAPER_CANVAS_SHARE = 0.86
"""On the paper's corpus, the mean canvas is about this share of --max_length."""


@dataclass(frozen=True)
class Workload:
    """A method asks this much of the model."""

    steps: int
    tokens: int
    """The passes that train are fed this many tokens over the whole run."""
    rows: int
    """A step, or the pass that is meant, feeds this many rows."""
    width: int
    """The longest row has this many tokens."""
    decoded_rows: int = 0
    """One process decodes this many rows at once."""
    caches: bool = False
    """This is true if decoding keeps keys and values."""
    rollouts: Work = field(default_factory=Work)
    """This much is decoded over the whole run."""
    passes: int = 0
    share: float = 1
    """This share of the `passes` that train, and of their tokens, is run if answers have the usual length."""

    @classmethod
    def of(cls, steps: int, rows: int, mean_width: float, width: int) -> "Workload":
        return cls(steps, round(steps * rows * mean_width), rows, width, passes=steps * rows)

    @classmethod
    def without_data(cls, training: TrainingSettings, width: int) -> "Workload":
        rows = training.rows_per_step
        mean = round(PAPER_CANVAS_SHARE * width)
        data = f"data like the paper's, with {PAPER_ROWS:,} rows on canvases of about {mean} tokens"
        if not assume(data):
            say(f"The data is not fetched, so the plan is for {data}.")
        steps = training.max_steps or training.epochs * math.ceil(PAPER_ROWS / rows)
        return cls.of(steps, rows, mean, width)


def announce_training(work: Workload, steps_done: int) -> None:
    """Print the work that is left, at the start of a real run."""
    steps = work.steps - steps_done
    tokens = work.tokens * steps // work.steps
    rollouts = work.rollouts * (steps / work.steps)
    what = f"{counted(steps, 'step')} of training on about {in_words(tokens)} tokens"
    inexact = ["--max_steps", "a lower --max_length"]
    if rollouts.answers:
        what += f", and {rollouts}"
        inexact = [
            "--max_steps",
            "a lower --gen_length or --steps",
            *([] if work.caches else ["--cache live"]),
        ]
    exact = MORE_PROCESSES, "a larger --batch_size at the same --rows_per_step (both redraw any LoRA dropout)"
    announce(what, tokens + rollouts.tokens, Shortcuts(exact, inexact))


def weight_bytes(base: Denoiser, dtype: str, is_4bit: bool | None) -> int:
    size = choose_dtype(base, dtype).itemsize
    blocks = [_count(block) for block in base.blocks()]
    weights = (_count(base) - sum(blocks)) * size
    if sharding.shard_count() > 1:  # beside its shards, a process holds a block and two being gathered
        return weights + (sum(blocks) // sharding.shard_count() + 3 * blocks[0]) * size
    return weights + int(sum(blocks) * (four_bit.BITS_PER_WEIGHT / 8 if is_4bit else size))


def estimate_memory(
    tuning: Tuning, settings: ModelSettings, work: Workload, device: torch.device, recompute: bool
) -> dict[str, int]:
    """Estimate the bytes of tensors on one device at the peak, by kind. `tuning` may be on the meta device."""
    base = skeleton(tuning.model.spec)
    size = choose_dtype(base, settings.dtype).itemsize
    weights = weight_bytes(base, settings.dtype, settings.load_in_4bit) + _parent_size(tuning)
    memory = {"Base weights": weights, "Trained weights, gradients, AdamW": 4 * FLOAT32 * tuning.count}
    if tuning.trains_rows:  # PEFT copies a whole matrix to put the rows in, and that copy gets a gradient
        memory["Copies for the pad rows"] = 2 * _count(base.network.get_submodule(base.embedding_path)) * size
    if base.blocks():
        memory["Activations and logits"] = _activations(tuning, work, size, recompute, device.type == "cpu")
    return memory


def show_plan(
    tuning: Tuning, work: Workload, memory: dict[str, int], processes: int, training: TrainingSettings
) -> None:
    each = checkpoint_bytes(tuning)
    kept = kept_checkpoints(work.steps, training)
    rows = {
        "Steps": f"{work.steps:,}",
        "Tokens, about": f"{work.tokens:,}",
        "Trainable parameters": f"{tuning.count:,}",
        "Processes": f"{processes}{', sharded' if sharding.shard_count() > 1 else ''}",
        "Largest pass": f"{work.rows} x {work.width:,} tokens",
        **{kind: in_units(size) for kind, size in memory.items()},
        "Memory per device, about": in_units(sum(memory.values())),
        "Checkpoints on disk, about": f"{in_units(kept * each)} ({kept:,} x {in_units(each)})",
    }
    show_table(["Plan", ""], [*rows.items()])
    if tuning.model.spec.family.is_masked_lm:
        say("The activations of a masked LM are not estimated.")
    say("This counts tensors alone: leave a fifth of the device free. Nothing was trained.")


def checkpoint_bytes(tuning: Tuning) -> int:
    """A checkpoint holds the adapter, and for AdamW the weights and their two moments."""
    return 4 * FLOAT32 * tuning.count + _parent_size(tuning)


def kept_checkpoints(steps: int, training: TrainingSettings) -> int:
    return min(math.ceil(steps / training.save_steps), training.keep_checkpoints or steps)


def _parent_size(tuning: Tuning) -> int:
    updates = tuning.parent.low_rank.values() if tuning.parent else ()
    return FLOAT32 * sum(update.A.numel() + update.B.numel() for update in updates)


def _activations(tuning: Tuning, work: Workload, size: int, recompute: bool, on_cpu: bool) -> int:
    sizes = tuning.model.spec.architecture
    assert sizes
    D = sizes.width
    F = sizes.mlp_width
    Q = sizes.heads * sizes.head_size
    K = sizes.kv_heads * sizes.head_size
    block = tuning.model.blocks()[0]
    adapted = sum(layer.in_features or 0 for layer in block.modules() if isinstance(layer, LoraLayer))

    # Bytes for one token. A block keeps its norms' inputs, q, k, v, their mix, and three values of the MLP.
    kept = 2 * D * (FLOAT32 if on_cpu else size) + (2 * Q + 2 * K + 3 * F) * size
    if sizes.family.qk_norm:
        kept += (Q + K) * (FLOAT32 if on_cpu else size)
    if adapted and tuning.config.lora_dropout:  # each adapted layer keeps its input and its dropout's mask
        kept += adapted * (size + (size if on_cpu else 1))
    else:  # the layers share their inputs
        kept += (2 * D + F) * size
    passing = 2 * F * FLOAT32

    tokens = work.rows * work.width
    logits = 3 * FLOAT32 * min(LOGITS_PER_CHUNK, tokens * sizes.rows)  # with their log-softmax and a gradient
    if recompute:
        training = tokens * sizes.layers * D * size + max(tokens * (kept + passing), logits)
    else:
        training = tokens * sizes.layers * kept + max(tokens * passing, logits)
    cache = work.caches * 2 * sizes.layers * K * size
    decoding = work.decoded_rows * work.width * (cache + passing + (3 * D + 2 * F) * size)
    return int(max(training, decoding))


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
