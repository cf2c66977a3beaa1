"""What work costs on a GPU. It is an estimate, and no measurement.

`bench` prices each traced kernel at these rates, which are an H100's. A budget applies them to a whole pass.
"""

from dataclasses import dataclass

import torch

from rainbow_padding.budget import BUDGET, FACTS, assume
from rainbow_padding.console import inform
from rainbow_padding.cost import Work, in_words
from rainbow_padding.errors import UserError
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch
from rainbow_padding.method.train.dry_run import weight_bytes
from rainbow_padding.method.train.gradient_checkpointing import USABLE_SHARE
from rainbow_padding.models.loading import choose_dtype, skeleton
from rainbow_padding.models.spec import ModelSpec

MATMUL_FLOPS = 750e12
ATTENTION_FLOPS = 550e12
MASKED_ATTENTION_FLOPS = 400e12
BYTES_PER_SECOND = 3.0e12
SHORTEST_KERNEL_SECONDS = 2e-6
LAUNCH_SECONDS = 9e-6
SYNC_SECONDS = 10e-6
FLOAT32_SLOWDOWN = 15
KERNELS = {"merged": 32, "unmerged": 60, "training": 96}
"""A sweep through a block launches this many, by the traces. On average each moves width + mlp_width bytes a token."""
FAST_SLOTS = 4
"""At the low end of a range, --fast reveals this many slots in a pass."""


@dataclass(frozen=True)
class Pricer:
    """A pricer prints the stages of a dry run on one model, and adds them to the budget if there is one."""

    spec: ModelSpec
    dtype: str
    kind: str
    """This is a key of `KERNELS`."""
    sweeps: int = 1
    """A pass that trains also sweeps backward through the weights, and perhaps again to recompute."""

    def seconds(self, work: Work, rows: int, card: dict[str, float]) -> float:
        """Price passes that run `rows` at once: by the device's time, or the host's if that is longer."""
        if not (sizes := self.spec.architecture):
            raise UserError("--plan_for cannot price a masked LM. Use --dry_run alone.")
        Q = sizes.heads * sizes.head_size
        block = 2 * Q + 2 * sizes.kv_heads * sizes.head_size + 3 * sizes.mlp_width
        # A third of the slots need logits.
        products = 2 * sizes.width * (sizes.layers * block + sizes.rows / 3)
        attention = 4 * sizes.layers * Q * work.tokens / max(1, work.passes)
        arithmetic = products / MATMUL_FLOPS + attention / MASKED_ATTENTION_FLOPS
        if choose_dtype(skeleton(self.spec), self.dtype) == torch.float32:
            arithmetic *= FLOAT32_SLOWDOWN
        kernels = sizes.layers * KERNELS[self.kind]
        traffic = kernels * (sizes.width + sizes.mlp_width) / BYTES_PER_SECOND
        slower = {name: figure / card[name] for name, figure in FACTS["cards"]["H100"].items()}
        per_token = arithmetic * slower["flops"] + traffic * slower["bytes_per_second"]
        return self.sweeps * max(work.tokens * per_token, work.passes / rows * kernels * LAUNCH_SECONDS)

    def add(self, label: str, most: Work, share: float, rows: int, least: Work | None = None) -> None:
        """Add a stage, which does a `share` of the `most` work if answers have the usual length."""
        usual = most * share
        bound = f"; at most {in_words(most.passes)} over {in_words(most.tokens)}" * (usual != most)
        inform(f"{label}: about {in_words(usual.passes)} passes over {in_words(usual.tokens)} tokens{bound}.")
        if budget := BUDGET.get():
            budget.stages.append([self.seconds(work, rows, budget.card) for work in (least or usual, most)])
            base = skeleton(self.spec)
            budget.files[self.spec.source] = weight_bytes(base, "auto", is_4bit=False)
            # The sampler lowers its batch until it fits, so in decoding only the weights count.
            if weight_bytes(base, self.dtype, self.spec.is_4bit) > USABLE_SHARE * budget.card["free_bytes"]:
                budget.misfits.add("The weights are too large: try --load_in_4bit, or a larger card.")

    def add_decoding(self, label: str, most: Work, sampler: SamplerSettings) -> None:
        width = most.tokens // most.passes
        share = used_share(self.spec, sampler, most.passes // most.answers)
        passes = round(most.passes * share / (FAST_SLOTS if sampler.is_adaptive else 1))
        fed = sampler.slots_per_block if sampler.is_cached or sampler.any_order else width
        self.add(label, most, share, rows_per_batch(sampler, width, "cuda"), Work(0, passes, passes * fed))


def usual_length(spec: ModelSpec, is_sampled: bool = False) -> int:
    lengths = FACTS["answer_tokens"].get("" if spec.adapter else spec.name, FACTS["answer_tokens"]["default"])
    length: int = lengths["sampled" if is_sampled else "greedy"]
    assume(f"answers of {length} tokens at the low end, and answers that fill the canvas at the high end")
    return length


def used_share(spec: ModelSpec, sampler: SamplerSettings, parts: int) -> float:
    """Return the share of a canvas's equal `parts` that a usual answer reaches into. Its last part is half used."""
    filled = usual_length(spec, bool(sampler.temperature)) / sampler.gen_length
    return min(1, max(1 / parts, filled + 0.5 / parts))
