"""The functions of the public Python API."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, overload

import torch
from torch import Tensor

from rainbow_padding.console import each_warning_once
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import IGNORED
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.errors import require
from rainbow_padding.flags import override
from rainbow_padding.method.losses import LOSS_WEIGHTS, add_noise
from rainbow_padding.method.randomness import keyed_bits
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

Chat = Sequence[Mapping[str, str]]
Prompt = str | Chat | Sequence[int]


def load(
    model_type: str | None = None,
    *,
    model_path: str | PathLike[str] | None = None,
    lora_path: str | PathLike[str] | None = None,
    dtype: str = "auto",
    device: str = "auto",
    load_in_4bit: bool = False,
    tokenizer_path: str | PathLike[str] | None = None,
    chat_template: str | PathLike[str] | None = None,
    stop_tokens: Sequence[str | int] = (),
) -> Denoiser:
    """Load a model, frozen and ready to decode. The arguments are those of the command line.

    `model(tokens, slots)` gives logits [N, V] for the N true entries of `slots` [B, T].
    """
    paths = {"model_path": model_path, "lora_path": lora_path}
    paths |= {"tokenizer_path": tokenizer_path, "chat_template": chat_template}
    flags = {"model_type": model_type, "dtype": dtype, "device": device, "load_in_4bit": load_in_4bit}
    texts = {name: path and str(path) for name, path in paths.items()}
    settings = override(ModelSettings(), {**flags, **texts, "stop_tokens": stop_tokens})
    with each_warning_once():
        return load_model(read_spec(settings), settings)


@overload
def generate(model: Denoiser, prompts: str, **flags: Any) -> Generation: ...
@overload
def generate(model: Denoiser, prompts: Sequence[Prompt], **flags: Any) -> list[Generation]: ...
def generate(model: Denoiser, prompts: str | Sequence[Prompt], **flags: Any) -> Generation | list[Generation]:
    """Answer one string, or a list of prompts. A prompt is a string, a list of messages or a list of ids.

    `flags` are the sampler's, such as `gen_length=256` or `fast=True`.
    """
    if isinstance(prompts, str):
        return generate(model, [prompts], **flags)[0]
    given = override(SamplerSettings(), flags)
    sampler = Sampler(model, override(given, given.recorded(model.spec)))
    was_training = model.training
    try:
        model.eval()
        return sampler([_encode(sampler.encoder, prompt) for prompt in prompts])
    finally:
        model.train(was_training)


def encode(model: Denoiser, prompt: Prompt, answer: str) -> dict[str, Any]:
    """A training row for `PaddingCollator`: `input_ids` and `prompt_length`."""
    encoder = ChatEncoder(model.spec)
    ids = _encode(encoder, prompt)
    answer = answer.strip() if encoder.trims else answer  # as `sft` and the model's template do
    return {"input_ids": ids + encoder.text(answer), "prompt_length": len(ids)}


def padding_for(model: Denoiser, pad_num: int | None = None, scheme: str | None = None) -> Padding:
    """`pad_num` of the model's unused ids. Default: the padding of its run, or else a cycle of 7 pads."""
    return Padding.for_model(model.spec, PaddingSettings(scheme=scheme, pad_num=pad_num))


def noise(
    model: Denoiser, batch: Mapping[str, Tensor], seed: int, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask a batch of `PaddingCollator` as `sft` does. Returns xt [B, T], the masked slots, and their weights [N].

    The loss is the weighted sum of those slots' cross-entropies. The draws depend on `seed`, `step` and each row's
    number, `batch["index"]` [B]; without that, on its tokens.
    """
    x0, family = batch["input_ids"], model.spec.family
    answer = batch["labels"].cpu() != IGNORED
    rows = batch["index"] if "index" in batch else keyed_bits(x0, torch.arange(x0.shape[1]).to(x0)).sum(dim=1)
    masked, p = add_noise(answer, seed, step, rows.cpu())
    weight = LOSS_WEIGHTS[family.loss_weights](masked, p, answer, torch.arange(len(x0)) // family.group_size)
    return (
        x0.masked_fill(masked.to(x0.device), model.spec.tokens.mask),
        masked.to(x0.device),
        weight[masked].to(x0.device),
    )


def _encode(encoder: ChatEncoder, prompt: Any) -> list[int]:
    require(
        isinstance(prompt, Sequence),
        "A prompt is a string, a list of messages or a list of ids. Put a single chat in a list of its own.",
    )
    if isinstance(prompt, str):
        return encoder.prompt([{"role": "user", "content": prompt}])
    return list(prompt) if all(isinstance(token, int) for token in prompt) else encoder.prompt(prompt)
