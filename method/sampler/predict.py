"""Run forward passes over the whole sequence, or over a window of it against stored keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from rainbow_padding.method.sampler.batch import NOT_YET, Batch
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.cache import KVCache
from rainbow_padding.models.denoiser import Denoiser

SLOTS_BETWEEN_WHOLE_PASSES = 128


class Window(NamedTuple):
    """A cached pass feeds the last `live` [B] tokens of a prompt, and the slots from `start` up to `stop` [B]."""

    live: Tensor
    start: Tensor
    stop: Tensor

    @property
    def size(self) -> Tensor:
        return self.live + self.stop - self.start


class Predictor:
    """This predictor runs whole sequences in every pass. Guidance adds a second view, with the prompt masked."""

    def __init__(self, model: Denoiser, settings: SamplerSettings) -> None:
        self.model = model
        self.settings = settings
        self.views = (False, True) if settings.cfg_scale else (False,)
        self.caches = [KVCache() for _ in self.views]
        """Each view has a cache, which stays empty unless a subclass fills it."""

    def narrow(self, batch: Batch, block: Tensor, count: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows [B] that take part in the next pass, and those of `slots` [B, L] that it may reveal."""
        return torch.ones_like(block, dtype=torch.bool), slots

    def predict(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        """Return the states [N, D] of `slots` in each view."""
        batch.tokens_processed += (batch.prompt_length + batch.end) * len(self.views)
        return [self.run(batch, slots, hide_prompt) for hide_prompt in self.views]

    def keep(self, rows: Tensor) -> None:
        """The batch is now made of its former `rows`, followed by any new rows."""
        for cache in self.caches:
            cache.keep(rows)

    def run(
        self,
        batch: Batch,
        slots: Tensor,
        hide_prompt: bool,
        cache: KVCache | None = None,
        window: Window | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Run one forward pass over whole sequences, or over a `window`. `rows` are those of `batch` in the `cache`."""
        length = batch.prompt_length + batch.end
        fed = window or Window(batch.prompt_length, torch.zeros_like(length), batch.end)
        lengths, sizes = torch.stack([length, fed.size]).tolist()
        longest = max(lengths)
        offset = torch.arange(max(sizes), device=length.device) - fed.live[:, None]
        slot = torch.where(offset < 0, offset, offset + fed.start[:, None])
        is_fed = slot < fed.stop[:, None]
        column = slot + batch.prompt_length[:, None]
        if window and cache is not None:
            cache.set_write_positions(column.masked_fill(~is_fed, longest), longest, rows)
        is_even = min(lengths) == longest
        visible = None if is_even else torch.arange(longest, device=slot.device) < length[:, None]
        return self.model.hidden(
            batch.tokens_at(slot, self.model.spec.tokens.mask if hide_prompt else None),
            slots.gather(1, slot.clamp(0, slots.shape[1] - 1)) & (slot >= 0) & is_fed,
            positions=column if window else None,
            visible=visible,
            cache=cache,
        )


class CachedPredictor(Predictor):
    """These are Fast-dLLM's caches. A block's first pass runs the whole sequence and stores its keys and values.

    Later passes run the block (dual cache), or all from the block on (prefix). Rows that enter a block run apart.
    """

    opening = True
    """The next pass is a block's first."""
    whole = True
    """The next pass runs whole sequences."""

    def narrow(self, batch: Batch, block: Tensor, count: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        stale = batch.cached_block != block
        self.opening = bool(stale.any())
        self.whole = self.opening
        if not self.opening:
            return ~stale, slots
        if self.model.shifted:
            # The block's first slot is predicted from outside the window, so it is now or never.
            first = slots & (batch.slot == block[:, None])
            goes_alone = first.any(dim=1) & (count < slots.sum(dim=1))
            slots = torch.where(goes_alone[:, None], first, slots)
        return stale, slots & stale[:, None]

    def window(self, batch: Batch, block: Tensor) -> Window:
        is_dual = self.settings.cache == "dual"
        stop = batch.end.minimum(block + self.settings.slots_per_block) if is_dual else batch.end
        return Window(torch.zeros_like(block), block, stop)

    def predict(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        if self.opening:  # a step that reveals nothing does not open the block
            batch.cached_block = torch.where(slots.any(dim=1), block, batch.cached_block)
        if self.whole:
            return self._run_whole(batch, block, active, slots)
        window = self.window(batch, block)
        rows = None
        batch.tokens_processed += active * window.size * len(self.views)
        if self.opening:
            rows = active.nonzero()[:, 0]
            batch = batch[rows]
            slots = slots[rows]
            window = Window(*(part[rows] for part in window))
        views = zip(self.views, self.caches, strict=True)
        return [self.run(batch, slots, hide_prompt, cache, window, rows) for hide_prompt, cache in views]

    def _run_whole(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        rows = active.nonzero()[:, 0]
        states = []
        for hide_prompt, cache in zip(self.views, self.caches, strict=True):
            fresh = KVCache()
            states.append(self.run(batch[rows], slots[rows], hide_prompt, fresh))
            cache.store(rows, fresh, len(batch))
        batch.cached_prompt = torch.where(active, block, batch.cached_prompt)
        batch.tokens_processed += active * (batch.prompt_length + batch.end) * len(self.views)
        return states


class LivePredictor(CachedPredictor):
    """This dual cache never freezes the question: every pass also runs the prompt's last `live_length` tokens.

    A block's first pass runs those and the whole canvas. What lies further back, such as few-shot examples, runs
    in the very first pass and then once in `SLOTS_BETWEEN_WHOLE_PASSES`.
    """

    def narrow(self, batch: Batch, block: Tensor, count: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        stale = batch.cached_block != block
        age = block - batch.cached_prompt
        is_due = (batch.cached_prompt == NOT_YET) | (age >= SLOTS_BETWEEN_WHOLE_PASSES)
        self.opening, self.whole = torch.stack([stale.any(), is_due.any()]).tolist()
        active = is_due if self.whole else stale if self.opening else ~stale
        return active, slots & active[:, None]

    def window(self, batch: Batch, block: Tensor) -> Window:
        live = batch.live_length
        if self.opening:
            return Window(live, torch.zeros_like(block), batch.end)
        # Dream reads a slot from the column before it, so that column is fed too.
        start = (block - 1).clamp(min=0) if self.model.shifted else block
        return Window(live, start, batch.end.minimum(block + self.settings.slots_per_block))
