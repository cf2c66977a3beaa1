"""The `study-chat` command: split chats, run the grid `chat` on them, then repair and diagnose its first seed."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rainbow_padding.cli import COMMANDS
from rainbow_padding.commands.build_chat import DISPLACES, RECIPE, convert_once
from rainbow_padding.commands.settings import SMALL_CHAT_MODEL, StudyChatSettings
from rainbow_padding.data.corpus.load import check_sources, load_corpus
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.errors import require
from rainbow_padding.files import digest, locked, read_json, write_jsonl
from rainbow_padding.flags import Flags, from_values, non_default_flags, override, precedence
from rainbow_padding.method import sft
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.spec import read_spec

TEST_ROWS = 100
HELD_OUT_ROWS = 140
DIAGNOSED_PROMPTS = 40
CANVASES_IN_MEDIANS = (1, 3, 8)


def run(settings: StudyChatSettings) -> None:
    folder = settings.output_dir.expanduser()
    sft_flags, reading = read_sft_flags(settings.sft_flags, settings.data, "study-chat")
    check_sources(reading)
    with locked(folder):
        model = settings.model
        if not model.model_type:
            source = absolute(model.model_path or SMALL_CHAT_MODEL)
            model = override(model, non_default_flags(convert_once(source, folder, model.chat_template)))
        reading = replace(reading, max_length=2 * settings.max_tokens, turns="each")
        median = split_chats(load_corpus(reading, read_spec(model)), folder, settings)
        if not model.model_type:
            model = teach_denoising(model, folder, sft_flags)
        # The flags that say how to read --data do not apply to the files made of it.
        pairs = [pair for pair in settings.sft_flags if pair.partition("=")[0].replace("-", "_") in sft_flags]
        compare(non_default_flags(model), folder, median, pairs, settings.perplexity_model)


def teach_denoising(model: ModelSettings, folder: Path, sft_flags: Flags) -> ModelSettings:
    """Return a converted model that has been tuned on start.jsonl. Like a Base model, it has never seen padding."""
    recipe = precedence(given=sft_flags, run={}, recipe=RECIPE | {"pad_num": 0}, displaces=DISPLACES)
    recipe |= non_default_flags(model) | {
        "data": [str(folder / "start.jsonl")],
        "output_dir": folder / "start_run",
    }
    trained = train_or_resume(sft.run, from_values(SFTSettings, recipe), "The study")
    if not (folder / "start").exists():  # merged, it decodes faster than beneath each arm's adapter
        _run("export", lora_path=str(trained), dtype="float32", output_dir=folder / "start")
    return replace(model, model_path=str(folder / "start"), chat_template=None)


def compare(model: Flags, folder: Path, median: int, sft_flags: list[str], perplexity_model: str) -> None:
    """Run the grid. Then repair the runs of its first seed, and score and diagnose them before and after."""
    train = folder / "train.jsonl"
    test = {
        "input": folder / "test.jsonl",
        "gen_lengths": [median * factor for factor in CANVASES_IN_MEDIANS],
    }
    scoring = test | {"perplexity_model": perplexity_model, "output_dir": folder / "study"}
    _run("study", **model, **scoring, grid="chat", data=[str(train)], sft_flags=sft_flags)
    study = read_json(folder / "study" / "chat" / "study.json")
    runs = {row["arm"]: row["folder"] for row in study["runs"] if row["seed"] == study["seeds"][0]}
    for arm, adapter in list(runs.items()):
        output = folder / f"repair_{arm.strip('<>').lower()}"
        flags = {**model, "lora_path": adapter, "limit": None if arm == "<eos>" else DIAGNOSED_PROMPTS}
        _run("repair", **flags, input=train, sft_flags=sft_flags, output_dir=output)
        if repaired := read_json(output / "repair.json")["run"]:
            runs[f"{arm}, repaired"] = repaired
    models = {
        **model,
        "lora_path": None,
        "runs": list(runs.values()),
        "labels": list(runs),
        "alg": "confidence",
    }
    _run("sweep", **models, **scoring)  # it shares the study's answers
    _run("diagnose", **models, **test, limit=DIAGNOSED_PROMPTS, output_dir=folder / "diagnose")


def _run(name: str, **flags: Any) -> None:
    COMMANDS[name].run(from_values(COMMANDS[name].settings_class(), flags))


def split_chats(corpus: Corpus, folder: Path, settings: StudyChatSettings) -> int:
    """Write test, validation, train and start.jsonl, and return the median length of the answers to train on.

    No prompt is in two of them. start.jsonl has the rows that were not taken. They are marked as cut, so that they get
    neither <eos> nor padding.
    """
    rows = sorted((row for row in corpus if row["prompt_length"] <= settings.max_tokens), key=digest)
    by_prompt = {digest(row["input_ids"][: row["prompt_length"]]): row for row in rows}
    counts: Counter[int] = Counter()
    taken = []
    others = []
    for _, row in sorted(by_prompt.items()):
        length = len(row["input_ids"]) - row["prompt_length"]
        counts[length.bit_length()] += 1
        if length < settings.max_tokens and counts[length.bit_length()] <= settings.rows_per_doubling:
            taken.append(row)
        else:
            others.append(row | {"truncated": True})
    require(
        len(taken) >= 2 * HELD_OUT_ROWS,
        f"--data has {len(taken)} short chats, of {2 * HELD_OUT_ROWS} needed.",
    )
    taken.sort(key=digest)  # the first that were taken are mostly long, since short answers are rare
    files = {"test": taken[:TEST_ROWS], "validation": taken[TEST_ROWS:HELD_OUT_ROWS]}
    held_out = [row["input_ids"][: row["prompt_length"]] for row in taken[:HELD_OUT_ROWS]]
    for name, part in {"train": taken[HELD_OUT_ROWS:], "start": others}.items():
        # A later turn of a chat holds its earlier ones.
        files[name] = [row for row in part if all(row["input_ids"][: len(ids)] != ids for ids in held_out)]
    for name, part in files.items():
        write_jsonl(folder / f"{name}.jsonl", part)
    return int(np.median([len(row["input_ids"]) - row["prompt_length"] for row in files["train"]]))
