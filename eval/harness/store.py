"""Answers on disk, written as each finishes, so that a killed evaluation resumes."""

import json
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rainbow_padding.data.padding import Padding
from rainbow_padding.eval.harness.jobs import digest
from rainbow_padding.files import cache_folder, checksum
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import fetch_weights

FORMAT_VERSION = 1
Answer = dict[str, Any]


def resume_folder(*identity: object) -> Path:
    """Where an evaluation without --use_cache keeps its answers until it ends."""
    return cache_folder() / "eval" / digest(*identity)


def fingerprint(model: Denoiser, padding: Padding, settings: ModelSettings) -> str:
    """Of the contents of the weights and the adapter, and of how they are run. Paths play no part."""
    spec = model.spec
    files = [spec.folder / "config.json", *fetch_weights(spec)]
    files += sorted(spec.adapter.glob("adapter_*")) if spec.adapter else []
    contents = [_content(path) for path in files if path.is_file()]
    precision = replace(settings, model_type=None, model_path=None, lora_path=None, device=model.device.type)
    return digest(contents, spec.tokens, padding, model.dtype, precision)


class Store:
    """A folder of JSON Lines files. Each process appends to its own and reads everyone's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / f"{uuid.uuid4().hex}.jsonl"

    def find(self, names: Collection[str]) -> dict[str, Answer]:
        found = {}
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, KeyError, TypeError):  # a kill can cut a line short
                        row = json.loads(line)
                        if row["format_version"] == FORMAT_VERSION and row["name"] in names:
                            found[row["name"]] = row["answer"]
        return found

    def add(self, name: str, answer: Answer) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "name": name, "answer": answer}) + "\n")


def _content(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs":  # the hub's cache names each file by its hash
        return target.name
    return checksum(path)
