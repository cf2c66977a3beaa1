"""One model on one split of one task, kept as a generation file in d2's format."""

import gc
import hashlib
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.task import Item, Task
from rainbow_padding.errors import require
from rainbow_padding.eval.reasoning.score import SUFFIX, answer_text
from rainbow_padding.eval.reasoning.settings import EvalTasksSettings
from rainbow_padding.files import read_json, stamps, write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Sampler, check_prompts, decode
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.record import CHECKPOINTS
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    task: Task
    decoding: SamplerSettings
    settings: EvalTasksSettings
    processes: Processes

    def score(self, spec: ModelSpec, split: str, items: Sequence[Item]) -> dict[str, Any]:
        """Decode, unless the very same generations are on disk, and grade. Every process gets the result."""
        folder = self.settings.output_dir.expanduser() / ("" if split == "test" else split)
        path = folder / f"{self.stem(label_of(spec))}_0{SUFFIX}"
        encoder, prefill = ChatEncoder(spec), self.task.prefill(training=False)
        rendered = [encoder.render(self.task.messages(item, training=False), prefill) for item in items]
        prompts = [encoder.encode_rendered(text) for text in rendered]
        check_prompts(spec, prompts, self.decoding.gen_length)
        header = self._header(spec, split, prompts)
        if not self.processes.on_first(lambda: _is_done(path, header)):
            answers, seconds = self._decode(spec, prompts, f"{self.task.name} {split}, {label_of(spec)}")
            rows = [
                {"question": item.question, "prompt_input": prompt, "ground_truth": item.ground_truth}
                | answer
                for item, prompt, answer in zip(items, rendered, answers, strict=True)
            ]
            metrics = {"wall_time": seconds, "total_processed": len(rows)}
            self.processes.on_first(
                lambda: write_json(path, header | {"metrics": metrics, "generations": rows})
            )
        return self.processes.on_first(lambda: self._grade(path, items))

    def stem(self, label: str) -> str:
        """d2's pattern: task, model, canvas, steps, block."""
        sizes = self.decoding.gen_length, self.decoding.steps, self.decoding.block_length
        return re.sub(r"[^\w.-]+", "-", "_".join([self.task.name, label, *map(str, sizes)]))

    def _header(self, spec: ModelSpec, split: str, prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
        flags = flatten(self.decoding.for_model(spec, Padding(spec.tokens.eos))) | flatten(
            self.settings.padding
        )
        flags["ban_pads"] = self.decoding.ban_pads
        flags |= flatten(self.settings.model)
        for name in ("batch_size", "device", "model_type", "model_path", "lora_path"):
            del flags[name]
        # A run that trains on replaces its adapter in place. Hub weights are known by their folder's revision.
        local = [spec.adapter, Path(spec.source)]
        versions = stamps(path for folder in local if folder for path in folder.glob("*.safetensors"))
        identity = json.dumps([flags, spec.folder.name, versions, prompts])
        return {
            "format_version": FORMAT_VERSION,
            "model_path": spec.source,
            "checkpoint_path": str(spec.adapter or ""),
            "gen_length": self.decoding.gen_length,
            "diffusion_steps": self.decoding.steps,
            "block_length": self.decoding.block_length,
            "task": self.task.name,
            "split": split,
            "settings": flags,
            "fingerprint": hashlib.sha256(identity.encode()).hexdigest()[:16],
        }

    def _decode(
        self, spec: ModelSpec, prompts: Sequence[Sequence[int]], label: str
    ) -> tuple[list[dict[str, Any]], float]:
        """The answers in order, and the mean seconds that a batch took."""
        gc.collect()  # the last checkpoint's weights may be held by a cycle
        padding = Padding.for_decoding(spec, self.settings.padding)
        sampler = Sampler(load_model(spec, self.settings.model), self.decoding, padding)
        start = time.monotonic()
        answers = decode(sampler, prompts, self.processes, label)
        batches = max(1, len(self.processes.share(prompts)) / self.decoding.batch_size)
        rows = [{"generations": one.text, "length": one.length, "ended": one.ended} for one in answers]
        return rows, (time.monotonic() - start) / batches

    def _grade(self, path: Path, items: Sequence[Item]) -> dict[str, Any]:
        rows = read_json(path)["generations"]
        grades = [
            self.task.checked_grade(item, answer_text(row["generations"]))
            for item, row in zip(items, rows, strict=True)
        ]
        if (unfinished := sum(not row["ended"] for row in rows)) > len(rows) / 2:
            warn(f"{unfinished} of {len(rows)} answers in {path.name} ran out of canvas. See --gen_length.")
        return {
            "n": len(rows),
            "scores": self.task.summarize(grades),
            "mean_length": sum(row["length"] for row in rows) / len(rows),
            "file": str(path),
        }


def label_of(spec: ModelSpec) -> str:
    """The base's name or the run's, and for a checkpoint its own as well."""
    if spec.adapter is None:
        return spec.name
    folder = spec.adapter.resolve()
    if folder.parent.name == "snapshots":  # the hub's cache: models--owner--name/snapshots/revision
        return folder.parents[1].name.rpartition("--")[2]
    if not re.fullmatch(r"(step|checkpoint)-\d+", folder.name):
        return folder.name
    run = folder.parents[1] if folder.parent.name == CHECKPOINTS else folder.parent
    return f"{run.name}-{folder.name}"


def _is_done(path: Path, header: dict[str, Any]) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)  # so that a bad path costs no decoding
    if not path.exists():
        return False
    require(
        read_json(path).get("fingerprint") == header["fingerprint"],
        f"{path} holds generations of other weights, items or settings. Delete it, or give another --output_dir.",
    )
    say(f"Reusing {path}.")
    return True
