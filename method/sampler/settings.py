"""These are the sampler's flags. Importing this file does not import torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require, require_at_least
from rainbow_padding.extensions import check_name, look_up
from rainbow_padding.flags import typed
from rainbow_padding.method.sampler.orders import OFFICIAL_NAMES, ORDERS
from rainbow_padding.models.settings import D2_BLOCK_LENGTH

if TYPE_CHECKING:
    from rainbow_padding.models.spec import ModelSpec

Cache = Literal["none", "prefix", "dual", "live"]
LARGEST = 10**6
VOID_BLOCK_LENGTH = 32
FAST: dict[str, Any] = {
    "threshold": 0.9, "cache": "live", "fill_tail": True, "start_length": 32, "block_length": 32,
}  # fmt: skip
RECORDABLE = {"alg", "ban_pads", "block_length", "fill_tail", "start_length"}
"""A run may choose the defaults of these flags. Each is None until it is given."""
CPU_ROWS = 8
MAX_ROWS = 64
TOKENS_PER_BATCH = 2**14
CACHED_TOKENS_PER_BATCH = 3 * 2**14
"""On a GPU, this many tokens take 26 GB of LLaDA-8B's keys and values, and a pass feeds a small part of them."""


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """Choose how to decode. Without --fast, its parts or --defer_pads, the text is that of the official sampler."""

    gen_length: int = 128
    """The canvas has this many slots."""
    steps: int | None = None
    """Fill the whole canvas in this many steps. Default: one a slot."""
    block_length: int | None = None
    """Fill the canvas from left to right in blocks of this size. Default: one block."""
    temperature: float = 0.0
    """Draw tokens at this temperature. 0 takes the likeliest token."""
    top_p: float | None = None
    """Draw from the likeliest tokens that add up to this probability."""
    top_k: int | None = None
    """Draw from this many likeliest tokens."""
    cfg_scale: float = 0.0
    """Apply classifier-free guidance of this strength. 0 is off."""
    alg: str | None = None
    """Reveal slots in this order: confidence, margin, entropy, random, left_to_right, origin, or your FILE.py:NAME.
    Default: confidence; on Dream without --threshold, entropy."""
    alg_temp: float = 0.0
    """Above 0, slots are drawn from softmax(score / alg_temp) instead of taken from the top."""
    rank_temperature: float | None = None
    """Score slots at this temperature. Default: 1; on Dream, --temperature when that is above 0."""
    logits_eos_inf: bool = False
    """Never write <eos>."""
    confidence_eos_eot_inf: bool = False
    """Reveal <eos> and end-of-turn tokens last."""
    ban_pads: bool | None = None
    """Never write a pad, and reveal nothing after an <eos> until the text is final. Default: on for Void."""
    decoder: Literal["standard", "void"] = "standard"
    """void is VoidPadding's released decoder, for any scheme. It bans the scheme's pads and stops at <eos> alone.
    With --start_length it chooses the canvas before it reveals anything."""
    void_limits: tuple[float, float] | None = None
    """--decoder void accepts a canvas by these c_max and g_min. Default: its authors' for the model's family."""
    threshold: float | None = None
    """Instead of --steps: reveal the best slot, and every other whose token is at least this likely."""
    entropy_bound: float | None = None
    """Instead of --steps: reveal the best slots whose entropies, less the largest, add up to at most this (nats).
    With --threshold, those that pass it too."""
    defer_pads: bool = False
    """Rank the slots that would get a pad last, so that no pass is spent on one while text remains."""
    cache: Cache | None = None
    """Reuse keys and values within a block: of the text before it (prefix), on both sides (dual), or on both sides
    but not of the prompt's end (live). Default: none."""
    live_length: int | None = None
    """--cache live runs this many tokens at the prompt's end in every pass. Default: the question, and at least 128."""
    fill_tail: bool | None = None
    """Once <eos> is placed, write the padding after it at once and crop it from later passes."""
    start_length: int | None = None
    """Start on a canvas of this size, and double it up to --gen_length while the answer has no room."""
    fast: bool = False
    """Use --threshold 0.9, --cache live, --fill_tail, --start_length 32 and --block_length 32. A flag that
    is given still wins, and a part that does not hold for the model's padding is left out."""
    any_order: bool | None = None
    """Decode with any-order causal attention, as d2's published checkpoints need. Default: as the run says."""
    full_trace: bool = False
    """Run every step to the end of the canvas, even when the text is already final."""
    batch_size: int | None = None
    """Decode this many prompts at once. Default: 8 on a CPU; on a GPU, by their tokens. Out of memory, it is halved."""
    seed: int = 0
    """The seed and a prompt's place in the input fix every random choice."""

    def __post_init__(self) -> None:
        require_at_least(1, gen_length=self.gen_length, steps=self.steps, block_length=self.block_length)
        require_at_least(1, top_k=self.top_k, start_length=self.start_length, batch_size=self.batch_size)
        require_at_least(0, temperature=self.temperature, cfg_scale=self.cfg_scale, alg_temp=self.alg_temp)
        require_at_least(0, entropy_bound=self.entropy_bound, rank_temperature=self.rank_temperature)
        require_at_least(1, live_length=self.live_length)
        require(self.rank_temperature != 0, "--rank_temperature must be above 0.")
        for name in ("gen_length", "steps", "cfg_scale"):
            require((getattr(self, name) or 0) <= LARGEST, f"--{name} must be at most {LARGEST:,}.")
        require(self.decoder in ("standard", "void"), f"--decoder is standard or void, not {self.decoder}.")
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        for name, value in (("top_p", self.top_p), ("threshold", self.threshold)):
            require(value is None or 0 < value <= 1, f"--{name} must be above 0 and at most 1, not {value}.")
        check_name([*ORDERS, *OFFICIAL_NAMES], self.alg or "confidence", "--alg")
        caches = get_args(Cache)
        require(self.cache in (None, *caches), f"--cache {self.cache} is not one of {caches}.")

    def unused(self) -> dict[str, str]:
        idle = {}
        if self.any_order:
            idle = dict.fromkeys(("cache", "fill_tail", "start_length"), "with --any_order")
        if self.decoder != "void" or not (self.start_length or self.fast):
            idle["void_limits"] = "without --decoder void and --start_length"
        if self.cache != "live" and (self.cache or not self.fast):
            idle["live_length"] = "without --cache live"
        if self.is_adaptive or self.fast:
            idle |= dict.fromkeys(("steps", "tokens_per_step"), "with --threshold, --entropy_bound or --fast")
        return idle

    @property
    def is_adaptive(self) -> bool:
        """The predictions, not a schedule, decide how many slots a step reveals."""
        return self.threshold is not None or self.entropy_bound is not None

    @property
    def is_cached(self) -> bool:
        return self.cache not in (None, "none")

    @property
    def slots_per_block(self) -> int:
        return min(self.block_length or self.gen_length, self.gen_length)

    @property
    def slots_at_start(self) -> int:
        return min(self.start_length or self.gen_length, self.gen_length)

    def is_any_order(self, spec: "ModelSpec") -> bool:
        """Say whether the model decodes with any-order attention. Refuse what a masked LM cannot do."""
        any_order = bool(spec.any_order_block_length) if self.any_order is None else self.any_order
        if spec.family.is_masked_lm:
            require(not any_order, "Any-order attention does not work on a masked LM.")
            require(not self.is_cached, "--cache does not work on a masked LM.")
        return any_order

    def recorded(self, spec: "ModelSpec") -> dict[str, Any]:
        """Return the sampler flags that the model's run saved, less those that are given. They win over --fast.

        Commands that measure a model do not ask for them: small blocks would hide overflow.
        """
        flags = typed(SamplerSettings, spec.run.get("decoding", {}))
        require(
            flags.get("alg", "confidence") in ORDERS and flags.keys() <= RECORDABLE,
            f"The run.json of {spec.name} records the decoding {flags}. "
            f"It can hold only {', '.join(sorted(RECORDABLE))}, and an order that is built in.",
        )
        if (padding := Padding.recorded(spec)) and not padding.is_cycle:
            flags = {name: flags[name] for name in flags if name not in ("fill_tail", "start_length")}
        return {name: value for name, value in flags.items() if getattr(self, name) is None}

    def for_model(self, spec: "ModelSpec", padding: Padding) -> "SamplerSettings":
        """Return these settings with every default filled in, as results record them."""
        flags: dict[str, Any] = {name: value for name, value in vars(self).items() if value is not None}
        if self.is_any_order(spec):
            # It decodes in the blocks that it was trained on. Its cache is exact and always on, and its masks do
            # not see the rest of the canvas, so three of the shortcuts have nothing to save.
            flags.setdefault("block_length", spec.any_order_block_length or D2_BLOCK_LENGTH)
            flags |= {"any_order": True, "cache": "none", "fill_tail": False, "start_length": self.gen_length}
        if spec.family.is_masked_lm:
            flags["cache"] = "none"
        if not (padding.is_cycle or flags.get("any_order")):
            cause = "is none. Leave them out" if padding.is_known else "is not recorded. Give --pad_num"
            require(
                not self.fill_tail and self.slots_at_start == self.gen_length,
                f"--fill_tail and --start_length need a fixed cycle of pads, and the model's padding {cause}.",
            )
            flags |= {"fill_tail": False, "start_length": self.gen_length}
        chosen = replace(self, **(FAST if self.fast else {}) | flags)
        if chosen.decoder == "void" and chosen.slots_at_start < chosen.gen_length:
            chosen = replace(chosen, block_length=chosen.block_length or VOID_BLOCK_LENGTH)
            chosen = replace(chosen, void_limits=chosen.void_limits or spec.family.void_limits)
        order = chosen.alg or (spec.family.default_order if chosen.threshold is None else "confidence")
        order = OFFICIAL_NAMES.get(order, order)
        look_up(ORDERS, order, "--alg")  # a fault in a user's file shows before any weights are loaded
        rank_temperature = chosen.temperature if spec.family.ranks_as_it_draws else 1.0
        is_void = padding.is_void or chosen.decoder == "void"
        return replace(
            chosen,
            steps=chosen.steps or chosen.gen_length,
            block_length=chosen.slots_per_block,
            start_length=chosen.slots_at_start,
            alg=order,
            rank_temperature=chosen.rank_temperature or rank_temperature or 1.0,
            ban_pads=is_void if chosen.ban_pads is None else chosen.ban_pads,
            fill_tail=bool(chosen.fill_tail),
            cache=chosen.cache or "none",
        )


def rows_per_batch(settings: SamplerSettings, width: int, device_type: str) -> int:
    """Return how many sequences of up to `width` tokens to run at once."""
    if settings.batch_size or device_type == "cpu":
        return settings.batch_size or CPU_ROWS
    tokens = CACHED_TOKENS_PER_BATCH if settings.is_cached or settings.any_order else TOKENS_PER_BATCH
    return max(1, min(MAX_ROWS, tokens // (width * (2 if settings.cfg_scale else 1))))


def d2_decoding(gen_length: int, any_order_model: "ModelSpec | None") -> dict[str, Any]:
    """d2 reveals two slots a step, in RL and in evaluation, in blocks of 32 or those of an any-order model."""
    trained_block_length = any_order_model.any_order_block_length if any_order_model else None
    return {
        "gen_length": gen_length,
        "steps": max(1, gen_length // 2),
        "block_length": min(gen_length, trained_block_length or D2_BLOCK_LENGTH),
        "alg": "confidence",
    }
