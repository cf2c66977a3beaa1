"""The `export` command writes a run for others to load: merged into its base, or as the adapter alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from jinja2 import Template

from rainbow_padding.commands.settings import ExportSettings
from rainbow_padding.console import say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.extensions import identity
from rainbow_padding.files import read_json, require_vacant, write_json
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.train.run_folder import trained_step
from rainbow_padding.models.card import CARD_FILE, code
from rainbow_padding.models.companions import COMPANIONS, copy_companions, new_folder
from rainbow_padding.models.identity import base_record
from rainbow_padding.models.loading import is_large, skeleton
from rainbow_padding.models.lora.merging import Merger
from rainbow_padding.models.lora.portable import write_portable
from rainbow_padding.models.record import ADAPTER_CONFIG, RUN_FILE, RUN_FORMAT_VERSION
from rainbow_padding.models.settings import ModelSettings, model_type_at
from rainbow_padding.models.sources import HUB_ERRORS, read_config
from rainbow_padding.models.spec import ModelSpec, read_spec
from rainbow_padding.models.tokenizer import PLAIN_TEMPLATE, editing_json, make_special, write_template

MODEL_FLAGS = ModelSettings.__annotations__.keys() & ExportSettings.__annotations__.keys()
TASK_FLAGS = (
    "bare_prompt", *INSTRUCTION_FLAGS, "split_by_grid", "gen_length", "steps", "block_length", "alg", "ban_pads",
)  # fmt: skip
"""`eval-tasks` takes these flags from an RL run, besides its task and its paths."""
LAYOUT_FILES = {"published": COMPANIONS, "transformers": ("config.json",), "adapter": ()}
"""Each layout starts from these files of the base."""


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
        copy_companions(spec, folder, LAYOUT_FILES[settings.layout])
        _write_tokenizer(spec, folder, padding, settings.layout)
        record = _record(spec, padding, settings.layout)
        if settings.layout == "adapter":
            write_portable(spec, folder)
        else:
            record["export"] |= _write_merged(merger, folder, settings)
        _drop_local_details(folder, settings.layout)
        write_json(folder / RUN_FILE, record)
        _write_card(spec, folder, padding, settings.layout, repository)
    say(f"Wrote {target}. Use it with --{'lora' if settings.layout == 'adapter' else 'model'}_path {target}")
    if repository:
        with _hub(f"The export is whole. Try again with: hf upload {repository} {target} .") as hub:
            hub.upload_folder(repo_id=repository, folder_path=target)
        say(f"Pushed it to {repository}.")


def _warn_if_unfinished(spec: ModelSpec) -> None:
    if (step := trained_step(spec)) and step < spec.run.get("total_steps", 0):
        warn(f"{spec.adapter} is unfinished: it holds step {step:,} of {spec.run['total_steps']:,}.")


def _write_tokenizer(spec: ModelSpec, folder: Path, padding: Padding, layout: str) -> None:
    """Write what the base's files do not say, so that other programs prompt and stop as training did."""
    spec.tokenizer_source.save(folder)
    tokenizer: Any = spec.tokenizer
    takes_plain_template = "base" in spec.run or spec.family.is_masked_lm
    if spec.tokenizer_source.overrides if tokenizer.chat_template else takes_plain_template:
        write_template(folder, tokenizer.chat_template or PLAIN_TEMPLATE)
    make_special(folder, tokenizer, {*padding.pad_ids} - {*_word_pads(spec, padding)})
    with editing_json(folder / "tokenizer_config.json") as config:
        if spec.family.is_masked_lm:
            config["eos_token"] = tokenizer.convert_ids_to_tokens(spec.tokens.eos)
        if layout != "published":  # transformers 4 knows the generic class by its old name only
            name = type(tokenizer).__name__
            config["tokenizer_class"] = name.replace("TokenizersBackend", "PreTrainedTokenizerFast")


def _word_pads(spec: ModelSpec, padding: Padding) -> list[int]:
    """Return the pads that ordinary text uses too. As special tokens they would change how it is split."""
    special = ChatEncoder(spec).special_ids
    return [i for i in padding.pad_ids if i not in special and i < len(spec.tokenizer)]


def _write_merged(merger: Merger, folder: Path, settings: ExportSettings) -> dict[str, Any]:
    """Write the weights and config.json, and return what run.json says of their precision."""
    merger.write(folder, as_stock=settings.layout == "transformers")
    spec = merger.spec
    dtype = str(merger.dtype).removeprefix("torch.")
    drift = merger.drift.value
    require(
        drift <= settings.max_drift,
        f"In {dtype}, the rounding error would be {drift:.1%} of the adapter's update. "
        "Export with --dtype float32, go on using the adapter, or accept that with a higher --max_drift.",
    )
    say(f"Drift: in {dtype}, the rounding error is {drift:.1%} of the adapter's update.")
    with editing_json(folder / "config.json") as config:
        config["dtype" if "dtype" in config else "torch_dtype"] = dtype
        if spec.family.is_masked_lm or settings.layout == "transformers":
            config.update(eos_token_id=spec.tokens.eos, mask_token_id=spec.tokens.mask)
    return {"dtype": dtype, "drift": drift}


def _drop_local_details(folder: Path, layout: str) -> None:
    """transformers notes where it read a model and its tokenizer. Only the published layout has code to refer to."""
    for path in {*folder.glob("*config.json")} - {folder / ADAPTER_CONFIG}:
        stored = read_json(path)
        dropped = [key for key in stored if key.endswith(("_path", "_file")) and "/" in str(stored[key])]
        dropped += [] if layout == "published" else ["auto_map", "trust_remote_code"]
        if dropped:
            write_json(path, {key: value for key, value in stored.items() if key not in dropped})


def _record(spec: ModelSpec, padding: Padding, layout: str) -> dict[str, Any]:
    """Return the export's run.json. It may be published, so it names no local path."""
    record: dict[str, Any] = {
        "format_version": RUN_FORMAT_VERSION,
        "command": "export",
        "padding": asdict(padding),
        "more_stops": spec.tokens.more_stops,
        "export": {"base": spec.name, "other_base": spec.has_other_base, "load_in_4bit": spec.is_4bit},
    }
    if task_flags := _task_flags(spec):
        record["settings"] = task_flags
    record |= {name: spec.run[name] for name in ("decoding", "enable_thinking") if name in spec.run}
    if spec.any_order_block_length:
        record["any_order"] = {"block_length": spec.any_order_block_length}
    if layout == "adapter" and "base" in spec.run:
        path = None if model_type_at(spec.shared_source) else spec.shared_source
        base = base_record(spec) if spec.has_other_base else spec.run["base"]
        record["base"] = base | {"model_type": spec.model_type, "model_path": path}
        record["settings"] = task_flags | {"load_in_4bit": spec.is_4bit}
        record["start"] = spec.run.get("start")
    return record


def _task_flags(spec: ModelSpec) -> dict[str, Any]:
    recorded = spec.run.get("settings", {})
    if "task" not in recorded:
        return {}
    kept = {name: recorded[name] for name in TASK_FLAGS if name in recorded}
    # None is no path, and makes `eval-tasks` warn of test puzzles that training may have met.
    if not recorded.get("data_dir"):
        kept["data_dir"] = None
    if source := recorded.get("train_data"):  # evaluation leaves its items out
        kept["train_data"] = f"./{Path(source).name}" if Path(source).is_absolute() else source
    if "alg" in kept:
        kept["alg"] = identity(kept["alg"])
    return {"task": identity(recorded["task"]).removesuffix(":")} | kept


def _write_card(spec: ModelSpec, folder: Path, padding: Padding, layout: str, repository: str | None) -> None:
    """Fill in export_card.jinja, whose lines of Python decode as `generate` does by default."""
    decoding = SamplerSettings()
    template = Path(__file__).with_name("export_card.jinja").read_text(encoding="utf-8")
    card = Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        spec=spec,
        padding=padding,
        layout=layout,
        repository=repository,
        code=code,
        export=read_json(folder / RUN_FILE)["export"],
        base_has_code="auto_map" in read_config(spec.folder),
        adapter=read_json(folder / ADAPTER_CONFIG) if layout == "adapter" else {},
        is_large=is_large(skeleton(spec)),
        word_pads=_word_pads(spec, padding),
        decoding=replace(decoding, **decoding.recorded(spec)).for_model(spec, padding),
        versions={name: version(name) for name in ("transformers", "peft")},
    )
    (folder / CARD_FILE).write_text(card, encoding="utf-8")


@contextmanager
def _hub(fix: str) -> Iterator[HfApi]:
    try:
        yield HfApi()
    except HUB_ERRORS as error:
        raise UserError(f"The Hugging Face hub refused: {in_brief(error)}\n{fix}") from None
