"""The `export` command writes one model that needs no adapter, in its base's published layout."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from tokenizers import AddedToken

from rainbow_padding.commands.settings import ExportSettings
from rainbow_padding.console import say, warn
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.extensions import identity
from rainbow_padding.files import read_json, require_vacant, write_json
from rainbow_padding.method.train.run_folder import MANIFEST_FILE, step_of
from rainbow_padding.models.card import CARD_FILE, code, code_block, model_card
from rainbow_padding.models.companions import copy_companions, new_folder
from rainbow_padding.models.lora.merging import Merger
from rainbow_padding.models.record import RUN_FILE, RUN_FORMAT_VERSION, list_checkpoints
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.sources import HUB_ERRORS
from rainbow_padding.models.spec import ModelSpec, read_spec
from rainbow_padding.models.tokenizer import PLAIN_TEMPLATE, write_template

MODEL_FLAGS = ModelSettings.__annotations__.keys() & ExportSettings.__annotations__.keys()
TASK_FLAGS = (
    "bare_prompt", *INSTRUCTION_FLAGS, "split_by_grid", "gen_length", "steps", "block_length", "alg", "ban_pads",
)  # fmt: skip
"""`eval-tasks` takes these flags from an RL run, besides its task and its paths."""


def run(settings: ExportSettings) -> None:
    target = settings.output_dir.expanduser()
    repository = settings.push_to_hub
    require_vacant(target)
    spec = read_spec(ModelSettings(**{name: getattr(settings, name) for name in MODEL_FLAGS}))
    spec.announce()
    _warn_if_unfinished(spec)
    padding = Padding.for_decoding(spec, settings.padding)
    merger = Merger(spec, None if settings.dtype == "auto" else getattr(torch, settings.dtype))
    if repository:  # first, so that a missing login costs no merging
        with _hub(f"Check the name and `hf auth login`, or leave out --push_to_hub {repository}.") as hub:
            repository = hub.create_repo(repository, private=True, exist_ok=True).repo_id
    with new_folder(target) as folder:
        copy_companions(spec, folder)
        _write_tokenizer(spec, folder, padding)
        merger.write(folder)
        require(
            merger.drift.value <= settings.max_drift,
            f"In {_dtype(merger)}, the rounding error would be {merger.drift.value:.1%} of the adapter's update. "
            "Export with --dtype float32, go on using the adapter, or accept that with a higher --max_drift.",
        )
        _describe(folder, merger, padding)
    say(f"Wrote {target} in {_dtype(merger)}. Use it with --model_path {target}")
    say(f"Drift: the rounding error is {merger.drift.value:.1%} of the adapter's update.")
    if repository:
        with _hub(f"The export is whole. Try again with: hf upload {repository} {target} .") as hub:
            hub.upload_folder(repo_id=repository, folder_path=target)
        say(f"Pushed it to {repository}.")


def _warn_if_unfinished(spec: ModelSpec) -> None:
    assert spec.adapter
    newest = [spec.adapter, *list_checkpoints(spec.adapter)][-1]
    if (newest / MANIFEST_FILE).exists() and (step := step_of(newest)) < spec.run.get("total_steps", 0):
        warn(f"{spec.adapter} is unfinished: it holds step {step:,} of {spec.run['total_steps']:,}.")


def _write_tokenizer(spec: ModelSpec, folder: Path, padding: Padding) -> None:
    """Write what the base's files do not say, so that other programs prompt and stop as training did."""
    spec.tokenizer_source.save(folder)
    template: Any = spec.tokenizer.chat_template
    if spec.family.is_masked_lm:
        tokenizer: Any = copy.deepcopy(spec.tokenizer)
        pads = tokenizer.convert_ids_to_tokens([i for i in padding.pad_ids if i in spec.tokens.free])
        tokenizer.add_tokens([AddedToken(pad, special=True) for pad in pads if pad], special_tokens=True)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(spec.tokens.eos)
        tokenizer.chat_template = template or PLAIN_TEMPLATE
        tokenizer.save_pretrained(folder)
    elif spec.tokenizer_source.overrides if template else "base" in spec.run:  # a run learned the plain one
        write_template(folder, template or PLAIN_TEMPLATE)


def _describe(folder: Path, merger: Merger, padding: Padding) -> None:
    """Write config.json, run.json and the card. The export may be published, so they name no local path."""
    spec = merger.spec
    for path in folder.glob("*config.json"):  # transformers notes where it read a model and its tokenizer
        stored = read_json(path)
        if local := [key for key in stored if key.endswith(("_path", "_file")) and "/" in str(stored[key])]:
            write_json(path, {key: value for key, value in stored.items() if key not in local})
    config = read_json(folder / "config.json")
    key = "dtype" if "dtype" in config else "torch_dtype"
    config[key] = _dtype(merger)
    if spec.family.is_masked_lm:
        config["eos_token_id"] = spec.tokens.eos
    write_json(folder / "config.json", config)
    record = {
        "format_version": RUN_FORMAT_VERSION,
        "command": "export",
        "padding": asdict(padding),
        "more_stops": spec.tokens.more_stops,
        "export": {
            "base": spec.name,
            "other_base": spec.has_other_base,
            "load_in_4bit": spec.is_4bit,
            "dtype": _dtype(merger),
            "drift": merger.drift.value,
        },
    }
    if task_flags := _task_flags(spec):
        record["settings"] = task_flags
    record |= {name: spec.run[name] for name in ("decoding", "enable_thinking") if name in spec.run}
    if spec.any_order_block_length:
        record["any_order"] = {"block_length": spec.any_order_block_length}
    write_json(folder / RUN_FILE, record)
    (folder / CARD_FILE).write_text(_model_card(merger, padding), encoding="utf-8")


def _task_flags(spec: ModelSpec) -> dict[str, Any]:
    recorded = spec.run.get("settings", {})
    if "task" not in recorded:
        return {}
    kept = {name: recorded[name] for name in TASK_FLAGS if name in recorded}
    # None is no path, and makes `eval-tasks` warn of test puzzles that training may have met.
    if not recorded.get("data_dir"):
        kept["data_dir"] = None
    if "alg" in kept:
        kept["alg"] = identity(kept["alg"])
    return {"task": identity(recorded["task"]).removesuffix(":")} | kept


def _model_card(merger: Merger, padding: Padding) -> str:
    spec = merger.spec
    facts = {
        "Tuned with": code(f"rainbow {spec.run['command']}") if "base" in spec.run else "a PEFT adapter",
        "Padding": code(padding.describe()),
        "Attention": "any-order causal" if spec.any_order_block_length else "bidirectional",
        "Precision": f"{_dtype(merger)}; the rounding error is {merger.drift.value:.1%} of the adapter's update",
    }
    usage = [
        code_block('rainbow generate --model_path THIS_MODEL --prompt "Hello"'),
        "Other samplers should cut each answer at its first `<eos>`, and drop any pad before it.",
    ]
    return model_card(spec, "A masked diffusion language model with its adapter merged in.", facts, usage)


def _dtype(merger: Merger) -> str:
    return str(merger.dtype).removeprefix("torch.")


@contextmanager
def _hub(fix: str) -> Iterator[HfApi]:
    try:
        yield HfApi()
    except HUB_ERRORS as error:
        raise UserError(f"The Hugging Face hub refused: {in_brief(error)}\n{fix}") from None
