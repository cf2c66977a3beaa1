"""The `eval-tasks` command. Unlike d2, it chooses a checkpoint on validation data and tests only that one."""

import gc
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from rainbow_padding.console import say, warn
from rainbow_padding.cost import Work, planned, skip
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, INSTRUCTION_FLAGS, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Item, Split, Task
from rainbow_padding.errors import require
from rainbow_padding.eval.commands.score import SUFFIX, is_share, summary_table
from rainbow_padding.eval.commands.task_settings import EvalTasksSettings, TaskSamplerSettings
from rainbow_padding.eval.core.protocol import describe_protocol, has_accuracy, protocol_of
from rainbow_padding.eval.report import plots
from rainbow_padding.eval.report.tables import Table, save_tables
from rainbow_padding.eval.scoring import old_keys
from rainbow_padding.eval.scoring.answers import answer_row, length_statistics
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.decoder import Decoder
from rainbow_padding.eval.scoring.keys import settings_key
from rainbow_padding.eval.scoring.questions import render_prompt
from rainbow_padding.eval.scoring.store import Shelf
from rainbow_padding.eval.settings import D2_TASKS
from rainbow_padding.eval.task_names import open_task
from rainbow_padding.extensions import identity
from rainbow_padding.files import digest, in_natural_order, read_json, require_writable, write_json
from rainbow_padding.flags import flatten, override, precedence
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts, decoding_work
from rainbow_padding.method.sampler.loop import Prompts, check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings, d2_decoding
from rainbow_padding.models.record import CHECKPOINTS, trained_in_4bit
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec, read_spec

FORMAT_VERSION = 1


def run(settings: EvalTasksSettings) -> None:
    processes, model = Processes(settings.model.device), settings.model
    models = find_checkpoints(settings.checkpoints, model) if settings.checkpoints else [model]
    spec = read_spec(models[-1])
    spec.announce()
    if model.load_in_4bit is None:
        in_4bit = bool(spec.adapter and trained_in_4bit(spec.run) and find_spec("bitsandbytes"))
        models = [replace(one, load_in_4bit=in_4bit) for one in models]
        if in_4bit:
            say("The base is loaded in 4 bits, as in training. --load_in_4bit false turns that off.")
    splits: list[Split] = [settings.split]
    if len(models) > 1 and settings.split == "test":
        splits.insert(0, "validation")
    names = settings.task or default_tasks(spec)
    require(
        not settings.instruction or len(names) == 1, "--instruction belongs to one task. Give one --task."
    )
    evaluations = [plan(name, spec, settings, processes) for name in names]
    # This reads every split, so a missing file or too long a prompt shows before the first hour of decoding.
    work = sum((evaluation.work(models, splits) for evaluation in evaluations), Work())
    with planned(work, decoding_shortcuts(settings.sampler, "--limit", "fewer --steps")):
        results = [evaluation.run(models, splits) for evaluation in evaluations]
    scores = _score_table(results, settings.split)
    scores.show()
    processes.on_first(lambda: save_tables(settings.output_dir.expanduser() / "summary", [scores]))
    for result in results:
        say(f"{result['task']}. {describe_protocol(result['protocol'])}")
    say(f"Generations, results and tables are in {settings.output_dir}.")


@dataclass(frozen=True)
class TaskEvaluation:
    task: Task
    decoding: SamplerSettings
    settings: EvalTasksSettings
    processes: Processes

    def work(self, models: Sequence[ModelSettings], splits: Sequence[Split]) -> Work:
        """As if every model read and decoded like the last."""
        arm = Arm.of(models[-1], self.settings.padding)
        sampler, total = self.decoding.for_model(arm.spec, arm.padding), Work()
        for split in splits:
            work = decoding_work(sampler, [*map(len, self._prompts(arm.spec, split)[1])])
            total += work * (len(models) if split == "validation" else 1)
        return total

    def run(self, models: Sequence[ModelSettings], splits: Sequence[Split]) -> dict[str, Any]:
        """Score each model on validation and the best on the test set, as far as `splits` has them."""
        name, on_first = self.task.name, self.processes.on_first
        result: dict[str, Any] = {"format_version": FORMAT_VERSION, "task": name}
        candidates, best, tables = [], 0, []
        if "validation" in splits:
            candidates = [self.score(model, "validation") for model in models]
            best = choose([candidate["scores"] for candidate in candidates]) if len(models) > 1 else 0
            result |= {"candidates": candidates, "validation": candidates[best]}
        if len(models) > 1:
            summaries = [(one["model"], one["n"], one["scores"]) for one in candidates]
            tables.append(replace(summary_table(f"{name} validation", summaries), name="validation"))
            tables[0].show()
            say(f"Best on validation: {candidates[best]['path']}.")
        if "test" in splits:
            result["test"] = self.score(models[best], "test")
        result |= {"model": result[splits[-1]]["model"], "protocol": protocol_of(self.task)}
        stem = self._stem(result["model"], splits[-1]) + ("_chosen" if len(models) > 1 else "")
        on_first(lambda: write_json(Path(f"{stem}_results.json"), result))
        on_first(lambda: save_tables(Path(stem), [*tables, _score_table([result], splits[-1])]))
        if len(models) > 1:
            on_first(lambda: plot_candidates(candidates, best, name, Path(f"{stem}.png")))
        return result

    def score(self, model: ModelSettings, split: Split) -> dict[str, Any]:
        """Decode, unless the very same generations are on disk, and grade. Every process gets the result."""
        arm, items = Arm.of(model, self.settings.padding), self.task.items(split)[: self.settings.limit]
        spec, label, on_first = arm.spec, label_of(arm.spec), self.processes.on_first
        path = Path(f"{self._stem(label, split)}_0{SUFFIX}")
        rendered, prompts = self._prompts(spec, split)
        decoder = Decoder(arm, self.processes, Shelf.beside(path.parent))
        header = self._header(decoder, split, prompts)
        if on_first(lambda: self._is_done(path, header["fingerprint"], arm, prompts)):
            skip(decoding_work(self.decoding.for_model(spec, arm.padding), [*map(len, prompts)]))
        else:
            gc.collect()  # the last checkpoint's weights may be held by a cycle
            answers = map(
                answer_row, decoder.decode(self.decoding, prompts, f"{self.task.name} {split}, {label}")
            )
            metrics = {"wall_time": decoder.seconds_per_batch, "total_processed": len(items)}
            rows = [  # in d2's format
                {"question": item.question, "prompt_input": prompt, "ground_truth": item.ground_truth}
                | {"generations": answer.pop("text"), **answer}
                for item, prompt, answer in zip(items, rendered, answers, strict=True)
            ]
            on_first(lambda: write_json(path, header | {"metrics": metrics, "generations": rows}))
            decoder.shelf.clear()
        return {"model": label, "path": str(spec.adapter or spec.source)} | on_first(
            lambda: self._grade(path, items)
        )

    def _prompts(self, spec: ModelSpec, split: Split) -> tuple[list[str], Prompts]:
        """As text and as tokens."""
        encoder, items = ChatEncoder(spec), self.task.items(split)[: self.settings.limit]
        rendered = [render_prompt(self.task, item, encoder) for item in items]
        prompts = [encoder.encode_rendered(text) for text in rendered]
        check_prompts(spec, prompts, self.decoding.gen_length)
        return rendered, prompts

    def _stem(self, label: str, split: Split) -> str:
        """How the paths of a model's files begin. It is d2's pattern: task, model, canvas, steps, block."""
        sizes = self.decoding.gen_length, self.decoding.steps, self.decoding.block_length
        name = re.sub(r"[^\w.-]+", "-", "_".join([self.task.name, label, *map(str, sizes)]))
        return str(self.settings.output_dir.expanduser() / ("" if split == "test" else split) / name)

    def _header(self, decoder: Decoder, split: Split, prompts: Prompts) -> dict[str, Any]:
        arm = decoder.arm
        sampler = self.decoding.for_model(arm.spec, arm.padding)
        return {
            "format_version": FORMAT_VERSION,
            "model_path": arm.spec.source,
            "checkpoint_path": str(arm.spec.adapter or ""),
            "gen_length": self.decoding.gen_length,
            "diffusion_steps": self.decoding.steps,
            "block_length": self.decoding.block_length,
            "task": self.task.name,
            "protocol": protocol_of(self.task),
            "split": split,
            "settings": flatten(sampler) | flatten(self.settings.padding) | flatten(arm.settings),
            "fingerprint": digest([decoder.model_key, settings_key(sampler), prompts]),
        }

    def _is_done(self, path: Path, fingerprint: str, arm: Arm, prompts: Prompts) -> bool:
        require_writable(path.parent, "--output_dir")
        if not path.exists():
            return False
        old = old_keys.generations_fingerprints(path, arm, self.decoding, self.settings.padding, prompts)
        require(
            read_json(path).get("fingerprint", "") in (fingerprint, *old),
            f"{path} holds generations of other weights, items or settings. Delete it, or give another --output_dir.",
        )
        say(f"Reusing {path}.")
        return True

    def _grade(self, path: Path, items: Sequence[Item]) -> dict[str, Any]:
        rows = [row | {"text": row["generations"]} for row in read_json(path)["generations"]]
        grades = [self.task.checked_grade(item, row["text"]) for item, row in zip(items, rows, strict=True)]
        lengths = length_statistics(rows)
        if (share := lengths["out_of_canvas_share"]) > 0.5:
            warn(f"{share:.0%} of the answers in {path.name} ran out of canvas. See --gen_length.")
        return {"n": len(rows), "scores": self.task.summarize(grades), **lengths, "file": str(path)}


def _score_table(results: Sequence[Mapping[str, Any]], split: Split) -> Table:
    rows = [(f"{one['task']}, {one['model']}", one[split]["n"], one[split]["scores"]) for one in results]
    return summary_table(f"{split} set", rows)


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
    return [trained_on] if trained_on else [spec.own_task] if spec.own_task else D2_TASKS


def plan(name: str, spec: ModelSpec, settings: EvalTasksSettings, processes: Processes) -> TaskEvaluation:
    """Flags win over what an RL run on this task recorded, which wins over d2's settings."""
    if not is_trainable(name):
        task = open_task(name, settings.data_dir, settings, limit=settings.limit)
        require(
            has_accuracy(task) or not settings.checkpoints,
            f"--checkpoints chooses by accuracy, which {name} does not have. Give one as --lora_path.",
        )
        return TaskEvaluation(task, decoding_for(task, settings.sampler, {}, spec), settings, processes)
    recorded = spec.run.get("settings", {})
    if identity(name) != identity(recorded.get("task") or ""):
        recorded = {}
    names = ["data_dir", "train_data", "bare_prompt", "instruction"]
    if name == "sudoku" or name not in BUILT_IN:
        names.append("split_by_grid")
    given, run = _set(vars(settings), names), _set(recorded, [*names, "eval_instruction"])
    displaces = {"instruction": ("eval_instruction", "bare_prompt")}
    if settings.bare_prompt:
        displaces["bare_prompt"] = INSTRUCTION_FLAGS
    flags = precedence(given=given, run=run, recipe={}, displaces=displaces)
    task = load_task(override(TaskSettings(task=name), flags))
    if name in ("countdown", "sudoku") and settings.data_dir and recorded.get("data_dir", "unknown") is None:
        warn(
            f"This run was trained without --data_dir, so nothing kept these {name} test puzzles out of its "
            "training data, and its score may be too high. For a clean score, train with --data_dir."
        )
    return TaskEvaluation(task, decoding_for(task, settings.sampler, recorded, spec), settings, processes)


def decoding_for(
    task: Task, given: TaskSamplerSettings, recorded: Mapping[str, Any], spec: ModelSpec
) -> SamplerSettings:
    names = ["alg", "ban_pads"]
    if given.gen_length in (None, recorded.get("gen_length")):  # a run's steps and blocks fit its own canvas
        names += "gen_length", "steps", "block_length"
    flags, run = _set(vars(given), vars(given)), _set(recorded, names)
    length = given.gen_length or run.get("gen_length", task.gen_length)
    d2 = d2_decoding(length, spec if given.is_any_order(spec) else None)
    decoding = override(SamplerSettings(), precedence(given=flags, run=run, recipe=d2))
    return replace(decoding, block_length=decoding.slots_per_block)


def _set(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if values.get(name) is not None}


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


def plot_candidates(candidates: Sequence[Mapping[str, Any]], best: int, task: str, path: Path) -> None:
    """Each validation score against the step, or against the checkpoint's place if names give no step."""
    numbers = [re.search(r"(?:step|checkpoint)-(\d+)$", candidate["model"]) for candidate in candidates]
    steps = [int(number[1]) for number in numbers if number]
    has_steps = len(steps) == len(candidates)
    x = steps if has_steps else list(range(1, len(candidates) + 1))
    with plots.figure(path, 6.4, 3.8) as figure:
        axes = figure.subplots()
        for index, name in enumerate(one for one in candidates[0]["scores"] if is_share(one)):
            scores = [candidate["scores"][name] for candidate in candidates]
            axes.plot(x, scores, label=name, **plots.line_style(index))
        axes.axvline(x[best], color=plots.GREY, linestyle=":", label="chosen")
        axes.set_title(f"{task}: {candidates[0]['n']} validation items")
        axes.set(xlabel="step" if has_steps else "checkpoint", ylim=(-0.02, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        plots.legend(figure, *axes.get_legend_handles_labels())
