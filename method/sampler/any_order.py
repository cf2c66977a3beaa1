"""Run an any-order model. No token sees a later token or another slot's mask, so the cache is exact."""

import torch
from torch import Tensor

from rainbow_padding.method.any_order.attention import NEVER, PROMPT, before, may_see, ranks
from rainbow_padding.method.sampler.batch import NOT_YET, Batch
from rainbow_padding.method.sampler.predict import Predictor
from rainbow_padding.method.trajectories import pack
from rainbow_padding.models.cache import KVCache


class AnyOrderPredictor(Predictor):
    """This predictor runs each distinct prompt once. A pass then feeds the last step's tokens and the block's masks.

    A slot has one column in the cache: its mask borrows it until its token takes it for good.
    """

    def predict(self, batch: Batch, block: Tensor, active: Tensor, slots: Tensor) -> list[Tensor]:
        if len(new := (batch.step == NOT_YET).nonzero()[:, 0]):
            self._read_prompts(batch, new)
        L = len(batch.slot)
        start = batch.prompt_length[:, None]
        rank = ranks(batch.reveal_step)
        is_fresh = (batch.reveal_step == batch.step[:, None]) & (rank != NEVER)
        horizon = torch.where(is_fresh, rank, before(batch.step[:, None] + 1, L))
        column = start + batch.slot
        fed, read, tokens, column, horizon = pack(is_fresh | slots, slots, batch.canvas, column, horizon)
        length = int((batch.prompt_length + batch.end.minimum(block + self.settings.slots_per_block)).max())
        slot = torch.arange(length, device=start.device) - start
        key_rank = rank.gather(1, slot.clamp(0, L - 1)).masked_fill(slot < 0, PROMPT)
        column = column.masked_fill(~fed, length)
        visible = may_see(horizon, key_rank.masked_fill(slot >= L, NEVER), column)
        batch.tokens_processed += fed.sum(dim=1) * len(self.views)
        for cache in self.caches:
            cache.set_write_positions(column, length)
        return [
            self.model.hidden(tokens, read, positions=column, visible=visible, cache=cache, any_order=True)
            for cache in self.caches
        ]

    def _read_prompts(self, batch: Batch, rows: Tensor) -> None:
        lengths = batch.prompt_length[rows]
        prompts = torch.cat([lengths[:, None], batch.prompt[rows, : int(lengths.max())]], dim=1)
        distinct, copy_of = prompts.unique(dim=0, return_inverse=True)
        tokens = distinct[:, 1:]
        real = torch.arange(tokens.shape[1], device=tokens.device) < distinct[:, :1]
        for hide_prompt, cache in zip(self.views, self.caches, strict=True):
            fed = torch.full_like(tokens, self.model.spec.tokens.mask) if hide_prompt else tokens
            fresh = KVCache()
            self.model.hidden(fed, torch.zeros_like(real), visible=None if real.all() else real, cache=fresh)
            fresh.keep(copy_of)
            cache.store(rows, fresh, len(batch))
        batch.tokens_processed[rows] += lengths * len(self.views)
