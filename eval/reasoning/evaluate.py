"""The `eval-tasks` command. Unlike d2, it chooses a checkpoint on validation data and tests only that one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, identity
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.errors import require
from rainbow_padding.eval.reasoning.figures import plot_candidates
from rainbow_padding.eval.reasoning.generations import FORMAT_VERSION, Evaluation, label_of
from rainbow_padding.eval.reasoning.score import show_summaries
from rainbow_padding.eval.reasoning.settings import EvalTasksSettings, TaskSamplerSettings
from rainbow_padding.files import in_natural_order, write_json
from rainbow_padding.flags import override
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.settings import SamplerSettings, d2_decoding
from rainbow_padding.models.record import CHECKPOINTS, trained_in_4bit
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec, read_spec

D2_TASKS = ("gsm8k", "math500", "countdown", "sudoku")


def run(settings: EvalTasksSettings) -> None:
    processes = Processes(settings.model.device)
    models = (
        find_checkpoints(settings.checkpoints, settings.model) if settings.checkpoints else [settings.model]
    )
    spec = read_spec(models[-1])
    spec.announce()
    if settings.model.load_in_4bit is None:
        in_4bit = spec.adapter and trained_in_4bit(spec.run) and find_spec("bitsandbytes")
        settings = override(settings, {"load_in_4bit": bool(in_4bit)})
        if in_4bit:
            say("The base is loaded in 4 bits, as in training. --load_in_4bit false turns that off.")
    splits: list[Split] = [settings.split]
    if len(models) > 1 and settings.split == "test":
        splits.insert(0, "validation")
    evaluations = [plan(name, spec, settings, processes) for name in settings.task or default_tasks(spec)]
    for evaluation in evaluations:  # a missing file shows before the first hour of decoding
        for split in splits:
            evaluation.task.items(split)
    results = [evaluate(evaluation, models, splits) for evaluation in evaluations]
    finals = [(f"{result['task']}, {result['model']}", result[settings.split]) for result in results]
    show_summaries(f"{settings.split} set", [(label, final["n"], final["scores"]) for label, final in finals])
    say(f"Generations and results are in {settings.output_dir}.")


def evaluate(
    evaluation: Evaluation, models: Sequence[ModelSettings], splits: Sequence[Split]
) -> dict[str, Any]:
    task, settings = evaluation.task, evaluation.settings

    def score(model: ModelSettings, split: Split) -> dict[str, Any]:
        spec = read_spec(model)
        names = {"model": label_of(spec), "path": str(spec.adapter or spec.source)}
        return names | evaluation.score(spec, split, task.items(split)[: settings.limit])

    result: dict[str, Any] = {"format_version": FORMAT_VERSION, "task": task.name}
    candidates, best = [], 0
    if "validation" in splits:
        candidates = [score(model, "validation") for model in models]
        best = choose([candidate["scores"] for candidate in candidates])
        result |= {"candidates": candidates, "validation": candidates[best]}
    if len(candidates) > 1:
        show_summaries(
            f"{task.name} validation", [(one["model"], one["n"], one["scores"]) for one in candidates]
        )
        say(f"Best on validation: {candidates[best]['path']}.")
    if "test" in splits:
        result["test"] = score(models[best], "test")
    result["model"] = result[splits[-1]]["model"]
    # Beside the generations, and named after the same model.
    stem = evaluation.stem(result["model"]) + ("_chosen" if len(models) > 1 else "")
    folder = Path(result[splits[-1]]["file"]).parent
    evaluation.processes.on_first(lambda: write_json(folder / f"{stem}_results.json", result))
    if len(candidates) > 1:
        evaluation.processes.on_first(
            lambda: plot_candidates(candidates, best, task.name, folder / f"{stem}.png")
        )
    return result


def choose(summaries: Sequence[Mapping[str, float]]) -> int:
    """The best accuracy. Sudoku's cells break a tie, and then the earlier checkpoint wins."""
    ranks = [(summary["accuracy"], summary.get("cell_accuracy", 0)) for summary in summaries]
    return ranks.index(max(ranks))


def find_checkpoints(folder: Path, model: ModelSettings) -> list[ModelSettings]:
    """The adapters or whole models in a folder, with step-20 before step-100."""
    folder = folder.expanduser()
    require(folder.is_dir(), f"--checkpoints {folder}: there is no such folder.")
    inside = (folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder).glob("[!.]*")
    found = []
    for path in in_natural_order(inside):
        if (path / "adapter_config.json").exists():
            found.append(replace(model, lora_path=str(path)))
        elif (path / "config.json").exists():
            found.append(replace(model, model_path=str(path)))
    require(found, f"--checkpoints {folder} holds no checkpoints. Give a single adapter as --lora_path.")
    return found


def default_tasks(spec: ModelSpec) -> Sequence[str]:
    trained_on = spec.run.get("settings", {}).get("task")
    # A run may have come from anywhere, so the Python file that it names is never run unasked.
    require(
        trained_on in (None, *BUILT_IN), f"This run was trained on its own task. Add --task {trained_on}."
    )
    return [trained_on] if trained_on else ["running_sum"] if spec.is_embedded else D2_TASKS


def plan(name: str, spec: ModelSpec, settings: EvalTasksSettings, processes: Processes) -> Evaluation:
    """Flags win over what an RL run on this task recorded, which wins over d2's settings."""
    recorded = spec.run.get("settings", {})
    if identity(name) != identity(recorded.get("task") or ""):
        recorded = {}
    given = {
        flag: getattr(settings, flag) for flag in ("data_dir", "train_data", "bare_prompt", "split_by_grid")
    }
    if name in BUILT_IN and name != "sudoku":
        del given["split_by_grid"]
    flags = {flag: recorded.get(flag) if value is None else value for flag, value in given.items()}
    task = load_task(
        override(TaskSettings(task=name), {flag: value for flag, value in flags.items() if value})
    )
    if name in ("countdown", "sudoku") and settings.data_dir and recorded.get("data_dir", "unknown") is None:
        warn(
            f"This run was trained without --data_dir, so nothing kept these {name} test puzzles out of its "
            "training data, and its score may be too high. For a clean score, train with --data_dir."
        )
    return Evaluation(task, decoding_for(task, settings.sampler, recorded, spec), settings, processes)


def decoding_for(
    task: Task, given: TaskSamplerSettings, recorded: Mapping[str, Any], spec: ModelSpec
) -> SamplerSettings:
    rules: dict[str, Any] = {
        name: recorded.get(name) for name in ("alg", "ban_pads") if getattr(given, name) is None
    }
    if given.gen_length not in (None, recorded.get("gen_length")):  # its steps and blocks fit its own canvas
        recorded = {}
    length = given.gen_length or recorded.get("gen_length") or task.gen_length
    decoding = override(SamplerSettings(), asdict(given) | rules | {"gen_length": length})
    d2 = d2_decoding(length, spec if decoding.is_any_order(spec) else None)
    return replace(
        decoding,
        steps=given.steps or recorded.get("steps") or d2["steps"],
        block_length=min(length, given.block_length or recorded.get("block_length") or d2["block_length"]),
        alg=decoding.alg or d2["alg"],
    )
