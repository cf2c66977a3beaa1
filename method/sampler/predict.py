"""Forward passes: over the whole sequence, or over a window against Fast-dLLM's caches."""

import torch
from torch import Tensor

from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.cache import KVCache
from rainbow_padding.models.denoiser import Denoiser


class Predictor:
    """Runs every row's whole sequence in every pass. Guidance adds a second view, with the prompt masked."""

    def __init__(self, model: Denoiser, settings: SamplerSettings) -> None:
        self.model, self.settings = model, settings
        self.views = (False, True) if settings.cfg_scale else (False,)

    def narrow(self, batch: Batch, block: Tensor, count: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The rows [B] that take part in the next pass, and those of `slots` [B, L] that it may reveal."""
        return torch.ones_like(block, dtype=torch.bool), slots

    def predict(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        """For each view, the states [N, D] of `slots`."""
        batch.tokens_processed += (batch.prompt_length + batch.end) * len(self.views)
        return [self.run(batch, slots, hide_prompt) for hide_prompt in self.views]

    def keep(self, rows: Tensor) -> None:
        """The batch is now made of its former `rows`, followed by any new ones."""

    def run(
        self,
        batch: Batch,
        slots: Tensor,
        hide_prompt: bool,
        cache: KVCache | None = None,
        window: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """One forward pass over whole sequences, or over the slots from `window[0]` up to `window[1]`."""
        length = batch.prompt_length + batch.end
        start, stop = window or (-batch.prompt_length, batch.end)
        shortest, longest, width = torch.stack([length.min(), length.max(), (stop - start).max()]).tolist()
        slot = start[:, None] + torch.arange(width, device=start.device)
        column = slot + batch.prompt_length[:, None]
        on_canvas = slot.clamp(0, batch.canvas.shape[1] - 1)
        tokens = batch.canvas.gather(1, on_canvas)
        if window is None:
            prompt = batch.prompt.gather(1, column.clamp(max=batch.prompt.shape[1] - 1))
            tokens = torch.where(slot >= 0, tokens, self.model.spec.tokens.mask if hide_prompt else prompt)
        elif cache is not None:
            cache.set_write_positions(column, longest)
        visible = None if shortest == longest else torch.arange(longest, device=slot.device) < length[:, None]
        return self.model.hidden(
            tokens,
            slots.gather(1, on_canvas) & (slot >= 0) & (slot < stop[:, None]),
            positions=column if window else None,
            visible=visible,
            cache=cache,
        )


class CachedPredictor(Predictor):
    """A block's first pass runs the whole sequence and stores its keys and values. Later passes run the block
    (dual cache), or the block and all after it (prefix cache). Rows that enter a block run on their own."""

    def __init__(self, model: Denoiser, settings: SamplerSettings) -> None:
        super().__init__(model, settings)
        self.caches = [KVCache() for _ in self.views]
        self.refreshing = True

    def narrow(self, batch: Batch, block: Tensor, count: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        stale = batch.cached_block != block
        self.refreshing = bool(stale.any())
        if not self.refreshing:
            return ~stale, slots
        if self.model.shifted:
            # The block's first slot is predicted from outside the window, so it is now or never.
            first = slots & (batch.slot == block[:, None])
            slots = torch.where(
                first.any(dim=1, keepdim=True) & (count < slots.sum(dim=1))[:, None], first, slots
            )
        return stale, slots & stale[:, None]

    def predict(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        if self.refreshing:
            return self._refresh(batch, block, active, slots)
        is_dual = self.settings.cache == "dual"
        stop = batch.end.minimum(block + self.settings.slots_per_block) if is_dual else batch.end
        batch.tokens_processed += (stop - block) * len(self.views)
        views = zip(self.views, self.caches, strict=True)
        return [self.run(batch, slots, hide_prompt, cache, (block, stop)) for hide_prompt, cache in views]

    def keep(self, rows: Tensor) -> None:
        for cache in self.caches:
            cache.keep(rows)

    def _refresh(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        rows, states = active.nonzero()[:, 0], []
        for hide_prompt, cache in zip(self.views, self.caches, strict=True):
            fresh = KVCache()
            states.append(self.run(batch[rows], slots[rows], hide_prompt, fresh))
            cache.store(rows, fresh, len(batch))
        # A step that reveals nothing does not open the block.
        batch.cached_block = torch.where(slots.any(dim=1), block, batch.cached_block)
        batch.tokens_processed += active * (batch.prompt_length + batch.end) * len(self.views)
        return states
