"""A model that follows a script, and a short way to decode."""

import torch

from helpers import LLADA, load
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser

PROMPTS = [
    list(range(start, start + length)) for start, length in [(5, 3), (40, 11), (90, 1), (200, 7), (300, 7)]
]


def decode(model, prompts=PROMPTS, padding=None, **flags):
    return Sampler(model, SamplerSettings(**flags), padding)(prompts)


class Scripted(Denoiser):
    """Gives the logits `script(prompt's first token, slot, canvas length)`. Prompts have one token."""

    def __init__(self, script, folder=LLADA):
        super().__init__(load(folder).spec, torch.nn.Linear(1, 1))
        self.script = script

    def encode(self, tokens, positions, visible, cache, at):
        lengths = [tokens.shape[1]] * len(tokens) if visible is None else visible.sum(dim=1).tolist()
        rows = zip(tokens[:, 0].tolist(), lengths, strict=True)
        return torch.stack(
            [
                torch.stack([self.script(first, slot - 1, n - 1) for slot in range(tokens.shape[1])])
                for first, n in rows
            ]
        )[at]

    def head(self, hidden):
        return hidden.clone()

    def enable_gradient_checkpointing(self): ...


def logits(probabilities):
    p = torch.zeros(512)
    p[list(probabilities)] = torch.tensor(list(probabilities.values()))
    return p.log()
