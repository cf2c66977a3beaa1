"""The `bench` command runs the parts, and prints, plots and saves what they measured."""

import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from rainbow_padding.console import say, show_table
from rainbow_padding.data.corpus.load import check_sources
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.bench import cost_model, decoding, long_prompt, reinforcement, training
from rainbow_padding.eval.bench.settings import FULL_SIZE_PARTS, BenchSettings
from rainbow_padding.eval.bench.timing import Measures, Part
from rainbow_padding.eval.report import plots
from rainbow_padding.files import replacing, require_replaceable, write_json
from rainbow_padding.flags import flatten
from rainbow_padding.models.devices import choose_device

FORMAT_VERSION = 1
DTYPES = "float32; at 8B size, bfloat16"
PARTS: dict[str, tuple[str, Callable[[BenchSettings], Part]]] = {
    "decode": ("Decoding, trained miniature", decoding.trained),
    "cache": ("Caches, random model", decoding.cached),
    "memory": ("Memory of a training step", training.memory),
    "canvas": ("Training, by canvas rule", training.canvas),
    "any_order": ("Any-order rollouts, random model", reinforcement.any_order),
    "stepmerge": ("A round of d2-StepMerge, random model", reinforcement.stepmerge),
    "stepmerge_trained": ("A round of d2-StepMerge, trained miniature", reinforcement.stepmerge_trained),
    "long_prompt": ("Decoding at GSM8K's shape, random model", long_prompt.measure),
    "sft_8b": ("SFT, random 8B model", training.sft_8b),
    "decode_8b": ("Decoding at GSM8K's shape, random 8B model", long_prompt.measure_8b),
    "stepmerge_8b": ("A round of d2-StepMerge, random 8B model", reinforcement.stepmerge_8b),
    "cost_model": ("LLaDA-8B on one H100: an estimate, not a measurement", cost_model.h100),
}
FORMATS = {
    "seconds": ".3f",
    "estimated_ms": ",.0f",
    "kernels": ",d",
    "syncs": ",d",
    "gigabytes": ".1f",
    "passes": ",.1f",
    "tokens": ",.0f",
    "accuracy": ".1%",
    "same_text": ".1%",
    "megabytes": ",.0f",
    "answer_tokens_per_second": ",.0f",
}


def run(settings: BenchSettings) -> None:
    require_replaceable(settings.output, "bench")
    check_sources(DataSettings(data=settings.data))
    device = choose_device(settings.device)
    needs_gpu = any(part in FULL_SIZE_PARTS for part in settings.parts)
    require(device.type != "cpu" or not needs_gpu, "The parts at 8B size need a GPU.")
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cores
    threads = torch.get_num_threads()
    say(f"Benchmarking on {name}, with {threads} threads. Keep the machine otherwise idle.")
    machine = {"device": name, "threads": threads, "torch": torch.__version__, "dtype": DTYPES}
    result = {"format_version": FORMAT_VERSION, "settings": flatten(settings), "machine": machine}
    raw: dict[str, dict[str, Measures]] = {}
    for part in dict.fromkeys(settings.parts):
        title, measure = PARTS[part]
        ratios, raw[part] = measure(settings)
        result |= {"raw": raw, **ratios}
        with replacing(settings.output, "bench") as scratch:  # after each part, so that a kill loses little
            write_json(scratch, result)
        _show(title, raw[part], ratios)
    picture = settings.output.with_name(f"{settings.output.stem}.png")
    _plot(picture, raw)
    say(f"Wrote {settings.output} and {picture}.")


def _show(title: str, rows: Mapping[str, Measures], ratios: Measures) -> None:
    columns = [name for name in FORMATS if any(name in row for row in rows.values())]
    cells = [
        [label, *(format(row[name], FORMATS[name]) if name in row else "" for name in columns)]
        for label, row in rows.items()
    ]
    show_table(["", *(name.replace("_", " ") for name in columns)], cells, title)
    for name, value in ratios.items():
        say(f"{name}: {value:.2f}")


def _plot(path: Path, raw: Mapping[str, Mapping[str, Measures]]) -> None:
    heights = [len(rows) + 1 for rows in raw.values()]
    with plots.figure(path, 8, 0.24 * sum(heights) + 0.8 * len(heights)) as figure:
        panels = figure.subplots(len(raw), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (part, rows) in zip(panels, raw.items(), strict=True):
            unit = {"memory": "megabytes", "cost_model": "estimated_ms"}.get(part, "seconds")
            values = [row[unit] for row in rows.values()]
            bars = axes.barh(list(rows), values, color=plots.line_style(1)["color"])
            axes.bar_label(bars, fmt=f"{{:{FORMATS[unit]}}}", padding=3)
            axes.set(title=PARTS[part][0], xlabel=unit)
            axes.margins(x=0.12)
            axes.invert_yaxis()
            axes.grid(False)
