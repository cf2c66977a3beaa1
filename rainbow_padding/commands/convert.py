"""The `convert` command writes a causal Llama or Qwen as a folder that `sft` tunes as a diffusion model.

No weight changes. config.json turns causal attention off, and keeps the output before a slot as its prediction, so
the model starts from what it knows of next tokens.
"""

import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.commands.settings import ConvertSettings
from rainbow_padding.console import say
from rainbow_padding.errors import require
from rainbow_padding.files import write_json
from rainbow_padding.models.architecture import Architecture, refuse_unsupported
from rainbow_padding.models.companions import copy_companions, new_folder
from rainbow_padding.models.families import CONVERTED, CONVERTED_CONFIG
from rainbow_padding.models.loading import Weights, skeleton, write_shards
from rainbow_padding.models.record import UNTUNED_FILE
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.sources import SMALL_FILES, fetch, read_config
from rainbow_padding.models.spec import ModelSpec, read_spec
from rainbow_padding.models.special_tokens import FEWEST_FREE, SpecialTokens, free_ids
from rainbow_padding.models.tokenizer import PLAIN_TEMPLATE, choose_tokenizer, write_template

ADDED_ROWS = 64
"""Added rows make room for long cycles of pads. A multiple of 64 is what GPUs multiply fastest."""
SINK = "<|endoftext|>"
"""It opens each prompt. Full attention takes away the attention sink that a causal model keeps on its first token.
SmolLM2 keeps it on this one. A run that must make a new sink can make one of every token, and then learns nothing."""


def run(settings: ConvertSettings) -> None:
    target = settings.output_dir.expanduser()
    spec = convert(settings.model_path, target)
    tokens = spec.tokens
    say(f"Wrote {target}. The mask is {tokens.mask}, and {len(tokens.free):,} ids are free for pads.")
    say(f"Tune it before any use: rainbow sft --model_path {shlex.quote(str(target))} --data CHATS")


def convert(source: str, target: Path) -> ModelSpec:
    source = absolute(source)
    folder = fetch(source, SMALL_FILES, "--model_path")
    config = _read_causal_config(folder, source) | CONVERTED_CONFIG
    sizes = Architecture.from_config(config, folder / "config.json")
    tokenizer = choose_tokenizer(folder, [], None, sizes.family)[0]
    vocabulary = tokenizer.get_vocab()
    require(
        max(vocabulary.values()) < sizes.rows,
        f"The tokenizer of {source} has ids up to {max(vocabulary.values())}, but its embedding has {sizes.rows} rows.",
    )
    added = 0 if len(free_ids(vocabulary, sizes.rows)) >= FEWEST_FREE else ADDED_ROWS
    masks = config.get("mask_token_id"), tokenizer.mask_token_id, *free_ids(vocabulary, sizes.rows + added)
    config |= {"vocab_size": sizes.rows + added, "mask_token_id": next(i for i in masks if i is not None)}
    no_tokens = SpecialTokens(mask=-1, eos=-1, end_of_turn=None, free=())  # the weights are only copied
    model = skeleton(ModelSpec(None, source, folder, sizes, tokenizer, no_tokens, sizes.rows, sizes.context))
    by_token = {f"{model.embedding_path}.weight", f"{model.head_path}.weight"}

    def grown(name: str, weight: Tensor) -> Weights:
        return {name: _with_mean_rows(weight, added) if added and name in by_token else weight}

    with new_folder(target) as scratch:
        copy_companions(model.spec, scratch)
        template = str(tokenizer.chat_template or PLAIN_TEMPLATE)
        if SINK in vocabulary and not template.startswith(SINK):
            write_template(scratch, SINK + template)
        (scratch / UNTUNED_FILE).write_text("These weights write nonsense until they are tuned.\n")
        write_json(scratch / "config.json", config)
        spec = read_spec(ModelSettings(model_path=str(scratch)))  # a fault shows before gigabytes are fetched
        write_shards(model, scratch, "Converting", grown)
    return spec


def _read_causal_config(folder: Path, source: str) -> dict[str, Any]:
    config = read_config(folder)
    refuse_unsupported(config, source)
    kind = config.get("model_type")
    kinds = [family.name for family in CONVERTED]
    require(
        kind in kinds,
        f"{source} holds a {kind} model, and `convert` takes {', '.join(kinds)}. "
        "A diffusion model or a masked LM needs no converting: give it to `sft` as it is.",
    )
    require(config.get("is_causal") is not False, f"{source} is not causal, so there is nothing to convert.")
    require(
        not (folder / "adapter_config.json").exists(),
        f"{folder} also holds an adapter, which would be lost. Merge it with PEFT, or move it away.",
    )
    return config


def _with_mean_rows(weight: Tensor, count: int) -> Tensor:
    """Append copies of the mean row. In a head it gets the mean logit, and so is never the prediction."""
    total = sum((rows.float().sum(dim=0) for rows in weight.split(4096)), torch.zeros(weight.shape[1]))
    return torch.cat([weight, (total / len(weight)).to(weight.dtype).expand(count, -1)])
