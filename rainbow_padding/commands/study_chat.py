"""The `study-chat` command: split chats, run the grid `chat` on them, then repair and diagnose its first seed."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rainbow_padding.cli import COMMANDS
from rainbow_padding.commands.build_chat import DISPLACES, RECIPE, convert_once
from rainbow_padding.commands.settings import SMALL_CHAT_MODEL, StudyChatSettings
from rainbow_padding.console import warn
from rainbow_padding.data.corpus.load import check_sources, load_corpus
from rainbow_padding.data.corpus.store import Corpus, answer_of, prompt_of
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.study.command import require_same_budget
from rainbow_padding.eval.core.fluency import PerplexityModel
from rainbow_padding.files import digest, locked, read_json, write_jsonl
from rainbow_padding.flags import Flags, from_values, named_values, non_default_flags, override, precedence
from rainbow_padding.method import sft
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.spec import read_spec

TEST_ROWS = 100
VALIDATION_ROWS = 40
CHECKED_PROMPTS = 40
"""`diagnose` asks this many prompts, and so does `repair` on the arm that should not need it."""
CANVASES_IN_MEDIANS = (1, 3, 8)
THRESHOLD = 0.9
"""Most passes of the official sampler go to the padding. `repair` and `diagnose` make them all, as a check on this."""


def run(settings: StudyChatSettings) -> None:
    folder = settings.output_dir.expanduser()
    given, reading = read_sft_flags(settings.sft_flags, settings.data, "study-chat")
    values = named_values(settings.sft_flags, "--sft_flags")
    fixed = values.keys() & {"scheme", "pad_num", "pad_ids", "turns", "max_length"}
    require(not fixed, f"--sft_flags cannot set {', '.join(sorted(fixed))}, which the study's design fixes.")
    check_sources(reading)
    PerplexityModel(settings.perplexity_model, settings.model.device)  # a mistake shows before any training
    with locked(folder):
        model = settings.model
        if not model.model_type:
            source = absolute(model.model_path or SMALL_CHAT_MODEL)
            model = override(model, non_default_flags(convert_once(source, folder, model.chat_template)))
        reading = replace(reading, max_length=2 * settings.max_tokens, turns="each")
        median = split_chats(load_corpus(reading, read_spec(model)), folder, settings)
        if not model.model_type:
            model = teach_denoising(model, folder, given)
        # The flags that say how to read --data do not apply to the files made of it.
        pairs = tuple(f"{name}={values[name]}" for name in given)
        compare_arms(replace(settings, model=model, sft_flags=pairs), folder, median)


def teach_denoising(model: ModelSettings, folder: Path, given: Flags) -> ModelSettings:
    """Return a converted model that has been tuned on start.jsonl. Like a Base model, it has never seen padding."""
    run_folder = folder / "start_run"
    recipe = precedence(given=given, run={}, recipe=RECIPE | non_default_flags(model), displaces=DISPLACES)
    recipe |= {"pad_num": 0, "data": [str(folder / "start.jsonl")], "output_dir": run_folder}
    training = from_values(SFTSettings, recipe)
    require_same_budget(run_folder, training.training, "the start")
    train_or_resume(sft.run, training, "The study")
    if not (folder / "start").exists():  # merged, it decodes faster than beneath each arm's adapter
        _run("export", {}, lora_path=str(run_folder), dtype="float32", output_dir=folder / "start")
    return replace(model, model_path=str(folder / "start"), chat_template=None)


def compare_arms(settings: StudyChatSettings, folder: Path, median: int) -> None:
    """Run the grid. Then repair the runs of its first seed, and score and diagnose them before and after."""
    model = non_default_flags(settings.model)
    tuning = model | {"sft_flags": settings.sft_flags, "input": folder / "train.jsonl"}
    lengths = [median * n for n in CANVASES_IN_MEDIANS]
    test = {"input": folder / "test.jsonl", "gen_lengths": lengths}
    scoring = test | {"threshold": THRESHOLD, "perplexity_model": settings.perplexity_model}
    scoring |= {"output_dir": folder / "study"}
    _run("study", tuning | scoring, grid="chat", data=[str(folder / "train.jsonl")])
    study = read_json(folder / "study" / "chat" / "study.json")
    runs = {row["arm"]: row["folder"] for row in study["runs"] if row["seed"] == study["seeds"][0]}
    for arm, name, limit in (("<eos>", "repair_eos", None), ("Rainbow", "repair_rainbow", CHECKED_PROMPTS)):
        try:
            _run("repair", tuning, lora_path=runs[arm], limit=limit, output_dir=folder / name)
            if repaired := read_json(folder / name / "repair.json")["run"]:
                runs[f"{arm}, repaired"] = repaired
        except UserError as error:
            warn(f"The study goes on without a repair of {arm}. {error}")
    models = model | {
        "lora_path": None,
        "runs": list(runs.values()),
        "labels": list(runs),
        "alg": "confidence",
    }
    _run("sweep", models | scoring)  # it shares the study's answers
    test |= {"gen_lengths": [lengths[0], lengths[-1]], "limit": CHECKED_PROMPTS}
    _run("diagnose", models | test, output_dir=folder / "diagnose")


def _run(command: str, flags: Flags, **more: Any) -> None:
    COMMANDS[command].run(from_values(COMMANDS[command].settings_class(), {**flags, **more}))


def split_chats(corpus: Corpus, folder: Path, settings: StudyChatSettings) -> int:
    """Write test, validation, train and start.jsonl, and return the median length of the answers to train on.

    No prompt is in two of them. start.jsonl has the rows that were not taken. They are marked as cut, so that they get
    neither <eos> nor padding.
    """
    rows = sorted((row for row in corpus if row["prompt_length"] <= settings.max_tokens), key=digest)
    by_prompt = {digest(prompt_of(row)): row for row in rows}
    counts: Counter[int] = Counter()
    taken = []
    others = []
    for _, row in sorted(by_prompt.items()):
        length = len(answer_of(row))
        counts[length.bit_length()] += 1
        is_whole = length < settings.max_tokens and not row["truncated"]
        if is_whole and counts[length.bit_length()] <= settings.rows_per_doubling:
            taken.append(row)
        else:
            others.append(row | {"truncated": True})
    count = TEST_ROWS + VALIDATION_ROWS
    require(len(taken) >= 2 * count, f"--data has {len(taken)} short chats, and the study needs {2 * count}.")
    require(others or settings.model.model_type, "No chat is left for the start. Lower --rows_per_doubling.")
    taken.sort(key=digest, reverse=True)  # shuffled again, since the last that were taken are mostly short
    files = {"test": taken[:TEST_ROWS], "validation": taken[TEST_ROWS:count]}
    held_out = [prompt_of(row) for row in taken[:count]]
    for name, part in {"train": taken[count:], "start": others}.items():
        # A later turn of a chat holds its earlier ones.
        files[name] = [row for row in part if all(row["input_ids"][: len(ids)] != ids for ids in held_out)]
    _write_split({folder / f"{name}.jsonl": part for name, part in files.items()})
    return int(np.median([len(answer_of(row)) for row in files["train"]]))


def _write_split(files: dict[Path, list[dict[str, Any]]]) -> None:
    """Write the files, unless one of them exists with other rows. The results beside it would then lose their data."""
    for path, rows in files.items():
        lines = [json.dumps(row).encode() for row in rows]
        is_same = not path.exists() or path.read_bytes().splitlines() == lines
        require(is_same, f"{path} holds other rows than this study's. Choose another --output_dir.")
    for path, rows in files.items():
        write_jsonl(path, rows)
