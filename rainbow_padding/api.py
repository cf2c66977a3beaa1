"""The functions of the public Python API. Their keywords are the command line's flags, and are read by its code."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, cast, overload

import torch
from torch import Tensor

from rainbow_padding.cli import COMMANDS
from rainbow_padding.console import each_warning_once
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import IGNORED
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.readers.markup import without_ending
from rainbow_padding.data.readers.prompts import read_prompts
from rainbow_padding.errors import UserError, explain, require
from rainbow_padding.eval.core.answers import is_random
from rainbow_padding.eval.core.results import Results
from rainbow_padding.extensions import CODE_FLAGS, trusting_only
from rainbow_padding.files import cache_folder, checksum, write_jsonl
from rainbow_padding.flags import as_arguments, from_flags, from_values, override
from rainbow_padding.method.losses import LOSS_WEIGHTS, add_noise
from rainbow_padding.method.randomness import keyed_bits
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec
from rainbow_padding.objects import reference_to

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int] | Mapping[str, Any]
"""A prompt is a string, a list of messages, a list of token ids, or a row as `generate --input` reads it."""


@dataclass(frozen=True, kw_only=True)
class _LoadSettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)


def train(**flags: Any) -> Path:
    """Run `sft` with these flags, and return the run's folder.

    `data` may also be a list of chats or a `datasets.Dataset`. `scheme`, `noise` and `loss_weights` may be objects.
    """
    return cast(Path, _run("sft", flags))


def evaluate(**flags: Any) -> Results:
    """Run `sweep` with these flags. The results' `to_pandas()` has a row for each answer.

    `input` may also be a list of prompts or a `datasets.Dataset`. `task`, `alg` and `algs` may be objects.
    """
    return cast(Results, _run("sweep", flags))


def load(model_type: str | None = None, **flags: Any) -> Denoiser:
    """Load a frozen model by the command line's flags, such as `model_path`, `lora_path`, `dtype` and `device`.

    `pad_num`, `pad_ids` and `scheme` give the padding of an adapter that records none.
    `model(tokens, slots)` gives logits [N, V] for the N true entries of `slots` [B, T].
    """
    with _as_command({"model_type": model_type, **flags}) as flags:
        settings = from_flags(_LoadSettings, flags)
        spec = read_spec(settings.model)
        if settings.padding != PaddingSettings():
            spec = spec.with_padding(asdict(Padding.for_decoding(spec, settings.padding)))
        return load_model(spec, settings.model)


@overload
def generate(model: Denoiser, prompts: str, **flags: Any) -> Generation: ...
@overload
def generate(model: Denoiser, prompts: Iterable[Prompt], **flags: Any) -> list[Generation]: ...
def generate(model: Denoiser, prompts: str | Iterable[Prompt], **flags: Any) -> Generation | list[Generation]:
    """Answer one string, or each prompt of a list or a `datasets.Dataset`.

    `flags` are the sampler's, such as `gen_length=256` or `fast=True`. Without `seed`, torch's generator draws one.
    """
    if isinstance(prompts, str):
        return generate(model, [prompts], **flags)[0]
    with _as_command(flags) as flags:
        model.spec.require_tuned()
        settings = from_values(SamplerSettings, flags)
        settings = override(settings, settings.recorded(model.spec))
        padding = Padding.for_decoding(model.spec)
        if flags.get("seed") is None and is_random(settings.for_model(model.spec, padding)):
            settings = override(settings, {"seed": int(torch.randint(2**62, ()))})
        sampler = Sampler(model, settings, padding)
        source = _as_file(prompts) if hasattr(prompts, "to_parquet") else _as_rows(prompts)
        encoded = read_prompts(source, model.spec) if source else []
        if any(prompt.is_chat for prompt in encoded):
            model.spec.require_template()
    was_training = model.training
    try:
        model.eval()
        return sampler([prompt.ids for prompt in encoded])
    finally:
        model.train(was_training)


def encode(model: Denoiser, prompt: Prompt, answer: str) -> dict[str, Any]:
    """Return a training row for `PaddingCollator`: `input_ids` and `prompt_length`."""
    encoder = ChatEncoder(model.spec)
    ids = read_prompts(_as_rows([prompt]), model.spec)[0].ids
    answer = without_ending(answer)
    answer = answer.strip() if encoder.trims else answer  # as `sft` and the model's template do
    return {"input_ids": ids + encoder.text(encoder.after_prompt(answer)), "prompt_length": len(ids)}


def padding_for(model: Denoiser, pad_num: int | None = None, scheme: Any = None) -> Padding:
    """Return a padding with `pad_num` of the model's unused ids. Default: its own, or else a cycle of 7 pads."""
    with _as_command({"pad_num": pad_num, "scheme": scheme}) as flags:
        return Padding.for_model(model.spec, from_flags(PaddingSettings, flags))


def noise(
    model: Denoiser, batch: Mapping[str, Tensor], seed: int, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask a batch of `PaddingCollator` as `sft` does. Return xt [B, T], the masked slots, and their weights [N].

    The loss is the weighted sum of those slots' cross-entropies. The draws depend on `seed`, `step` and each row's
    number, `batch["index"]` [B]; without that, on its tokens.
    """
    x0 = batch["input_ids"]
    family = model.spec.family
    answer = batch["labels"].cpu() != IGNORED
    rows = batch["index"] if "index" in batch else keyed_bits(x0, torch.arange(x0.shape[1]).to(x0)).sum(dim=1)
    masked, p = add_noise(answer, seed, step, rows.cpu())
    weight = LOSS_WEIGHTS[family.loss_weights](masked, p, answer, torch.arange(len(x0)) // family.group_size)
    masked = masked.to(x0.device)
    return x0.masked_fill(masked, model.spec.tokens.mask), masked, weight.to(x0.device)[masked]


def _run(name: str, flags: Mapping[str, Any]) -> Any:
    command = COMMANDS[name]
    with _as_command(flags) as flags:
        return command.run(from_flags(command.settings_class(), flags))


@contextmanager
def _as_command(keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the keywords as flags. Warnings, errors and the trust in Python files are as on the command line."""
    try:
        flags = {name: _as_flag(name, value) for name, value in keywords.items()}
        with each_warning_once(), trusting_only(as_arguments(flags)):
            yield flags
    except OSError as error:
        raise UserError(explain(error) or error) from error


def _as_flag(name: str, value: Any) -> Any:
    """Return what a command line would hold for a value: rows become a file, and an object a reference."""
    if value is None or isinstance(value, str | PathLike):
        return value
    is_list = isinstance(value, list | tuple)
    if name in ("data", "eval_data") and is_list and value and all(map(_is_source, value)):
        return [_as_flag(name, source) for source in value]
    if name in ("data", "eval_data", "input"):
        return _as_file(value)
    if name in CODE_FLAGS:
        return [_as_flag(name, item) for item in value] if is_list else reference_to(value)
    return _as_plain(value)


def _is_source(value: Any) -> bool:
    return isinstance(value, str | PathLike) or hasattr(value, "to_parquet")


def _as_plain(value: Any) -> Any:
    """Return arrays, tensors and ranges as lists, and NumPy's numbers as Python's."""
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _as_rows(items: Any) -> list[Mapping[str, Any]]:
    """Return prompts or chats as the rows of a JSON Lines file."""
    hint = 'Give a list of prompts, chats or rows, or one split of a data set, such as dataset["train"].'
    require(isinstance(items, Iterable) and not isinstance(items, Mapping), hint)
    rows: list[Mapping[str, Any]] = []
    for item in map(_as_plain, items):
        if isinstance(item, Mapping):
            require(item.keys() != {"role", "content"}, "Put a single chat in a list of its own.")
            rows.append({column: _as_plain(cell) for column, cell in item.items()})
        elif isinstance(item, str):
            rows.append({"prompt": item})
        else:
            require(isinstance(item, Sequence), f"{item!r:.80} is no prompt, chat or row. {hint}")
            rows.append({"input_ids" if all(isinstance(part, int) for part in item) else "messages": [*item]})
    return rows


def _as_file(rows: Any) -> Path:
    """Write rows into the cache under a name that follows their content, so that a run on them can be resumed."""
    folder = cache_folder() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # Parquet would hold a Dataset's rows as they are before its transform.
        if hasattr(rows, "to_parquet") and getattr(rows, "_format_type", None) != "custom":
            file = Path(scratch, "rows.parquet")
            rows.to_parquet(file)
        else:
            file = Path(scratch, "rows.jsonl")
            write_jsonl(file, _as_rows(rows))
            require(file.stat().st_size, "The list of rows is empty.")
        target = folder / f"rows-{checksum(file)[:16]}{file.suffix}"
        return target if target.exists() else file.replace(target)
