"""The `eval-tasks` command. Unlike d2, it chooses a checkpoint on validation data and tests only that one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from rainbow_padding.console import say, warn
from rainbow_padding.cost import Work, planned
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, INSTRUCTION_FLAGS, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Split, Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.score import SUFFIX, label_and_rank, summary_table
from rainbow_padding.eval.commands.task_settings import EvalTasksSettings, TaskSamplerSettings
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, evaluate, work_of
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.protocol import describe_protocol, has_accuracy, protocol_of
from rainbow_padding.eval.core.questions import Questions, leave_out_trained
from rainbow_padding.eval.core.results import length_statistics
from rainbow_padding.eval.report import plots
from rainbow_padding.eval.report.tables import Table, save_tables
from rainbow_padding.eval.settings import D2_TASKS
from rainbow_padding.eval.task_names import open_task
from rainbow_padding.extensions import identity
from rainbow_padding.files import checksum, in_natural_order, read_json, write_json
from rainbow_padding.flags import flatten, override, precedence
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.loop import check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings, d2_decoding
from rainbow_padding.models.record import CHECKPOINTS
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
_D2_NAMES = {"prompt": "question", "text": "generations", "gold": "ground_truth"}


def run(settings: EvalTasksSettings) -> None:
    processes = Processes(settings.model.device)
    candidates = find_candidates(settings.checkpoints, settings.model)
    model = Model.read(candidates[-1], settings.padding)
    model.spec.announce()
    names = settings.task or default_tasks(model.spec)
    is_for_one_task = settings.instruction or settings.train_data
    require(len(names) == 1 or not is_for_one_task, "With --instruction or --train_data, give one --task.")
    evaluations = [TaskEvaluation(name, model, candidates, settings) for name in names]
    work = sum((evaluation.work for evaluation in evaluations), Work())
    shortcuts = decoding_shortcuts(settings.sampler, "--limit", "fewer --steps")
    with processes.owning(settings.output_dir), planned(work, shortcuts):
        results = [evaluation.run(processes) for evaluation in evaluations]
        scores = _score_table(results, settings.split)
        scores.show()
        processes.on_first(lambda: save_tables(settings.output_dir / "summary", [scores]))
    for result in results:
        say(f"{result['task']}. {describe_protocol(result['protocol'])}")
    say(f"Generations, results and tables are in {settings.output_dir}.")


class TaskEvaluation:
    """One task, and the way in which each candidate decodes it. They are taken to be like `model`, the last."""

    def __init__(self, name: str, model: Model, candidates: list[ModelSettings], settings: EvalTasksSettings):
        self.candidates = candidates
        self.settings = settings
        self.task, self.sampler = set_up_task(name, model.spec, settings)
        self.left_out = leave_out_trained(self.task, [model.spec])
        self.validates = len(candidates) > 1 or settings.split == "validation"
        self.work = Work()
        # This reads every split, so a missing file or too long a prompt shows before any decoding.
        decodings = [Decoding(self.sampler)]
        if self.validates:
            self.work += work_of(model, self._questions(model, "validation"), decodings) * len(candidates)
        if settings.split == "test":
            self.work += work_of(model, self._questions(model, "test"), decodings)

    def run(self, processes: Processes) -> dict[str, Any]:
        """Score the best candidate on the test set, or stop after validation. Write and return the result."""
        result: dict[str, Any] = {"format_version": FORMAT_VERSION, "task": self.task.name}
        best = 0
        if self.validates:
            scored = [self.score(candidate, "validation", processes) for candidate in self.candidates]
            # Sudoku's cells break a tie, and then the earlier checkpoint wins.
            summaries = [entry["scores"] for entry in scored]
            ranks = [(scores.get("accuracy", 0), scores.get("cell_accuracy", 0)) for scores in summaries]
            best = ranks.index(max(ranks))
            result.update(candidates=scored, validation=scored[best])
        if self.settings.split == "test":
            result["test"] = self.score(self.candidates[best], "test", processes) | {
                "left_out": self.left_out
            }
        result.update(model=result[self.settings.split]["model"], protocol=protocol_of(self.task))
        processes.on_first(lambda: self._publish(result, best))
        return result

    def score(self, flags: ModelSettings, split: Split, processes: Processes) -> dict[str, Any]:
        """Evaluate one model on one split, and write its answers as d2's generation file."""
        model = Model.read(flags, self.settings.padding)
        model.label = label_of(model.spec)
        questions = self._questions(model, split)
        store = AnswerStore(self.settings.output_dir / ANSWERS, processes)
        (cell,) = evaluate(model, questions, [Decoding(self.sampler, f"{self.task.name} {split}")], store)
        rows = [
            {"prompt_input": question.rendered} | {_D2_NAMES.get(name, name): row[name] for name in row}
            for question, row in zip(questions.entries, cell.rows, strict=True)
        ]
        model_flags = flatten(flags) | {"load_in_4bit": model.spec.is_4bit}
        content = {
            "format_version": FORMAT_VERSION,
            "model_path": model.spec.source,
            "checkpoint_path": str(model.spec.adapter or ""),
            "gen_length": self.sampler.gen_length,
            "diffusion_steps": self.sampler.steps,
            "block_length": self.sampler.block_length,
            "task": self.task.name,
            "protocol": questions.protocol,
            "split": split,
            "settings": cell.description["settings"] | flatten(self.settings.padding) | model_flags,
            "metrics": {"wall_time": store.seconds_per_batch, "total_processed": len(rows)},
            "generations": rows,
        }
        path = Path(f"{self._stem(model.label, split)}_0{SUFFIX}")
        processes.on_first(lambda: write_generations(path, content))
        lengths = length_statistics(cell.rows)
        if (share := lengths["out_of_canvas_share"]) > 0.5:
            warn(f"{share:.0%} of the answers in {path.name} ran out of canvas. See --gen_length.")
        source = {
            "model": model.label,
            "path": str(model.spec.adapter or model.spec.source),
            "file": str(path),
        }
        return source | {"n": len(rows), "scores": self.task.summarize(cell.grades)} | lengths

    def _questions(self, model: Model, split: Split) -> Questions:
        questions = Questions.of_task(self.task, self.task.items(split)[: self.settings.limit], model.spec)
        check_prompts(model.spec, questions.prompts, self.sampler.gen_length)
        return questions

    def _stem(self, label: str, split: Split) -> str:
        """Return how the paths of a model's files begin. It is d2's pattern: task, model, canvas, steps, block."""
        name = f"{self.task.name}_{label}_{self.sampler.gen_length}_{self.sampler.steps}_{self.sampler.block_length}"
        folder = self.settings.output_dir / ("" if split == "test" else split)
        return str(folder / re.sub(r"[^\w.-]+", "-", name))

    def _publish(self, result: Mapping[str, Any], best: int) -> None:
        stem = self._stem(result["model"], self.settings.split)
        tables = [_score_table([result], self.settings.split)]
        candidates = result.get("candidates", [])
        if len(candidates) > 1:
            stem += "_chosen"
            summaries = [(entry["model"], entry["n"], entry["scores"]) for entry in candidates]
            tables.append(summary_table(f"{self.task.name} validation", summaries, name="validation"))
            tables[-1].show()
            say(f"Best on validation: {candidates[best]['path']}.")
            plot_candidates(candidates, best, self.task.name, Path(f"{stem}.png"))
        write_json(Path(f"{stem}_results.json"), result)
        save_tables(Path(stem), tables)


def write_generations(path: Path, content: Mapping[str, Any]) -> None:
    """Write a generation file. Files of its name, of any rank, that hold other answers move to earlier/."""
    answers = {(row["prompt_input"], row["generations"]) for row in content["generations"]}
    for other in sorted(path.parent.glob(f"*{SUFFIX}")):
        if label_and_rank(other)[0] != label_and_rank(path)[0]:
            continue
        with suppress(UserError, LookupError, TypeError):  # a file that cannot be read is kept too
            rows = read_json(other)["generations"]
            if other == path and answers >= {(row["prompt_input"], row["generations"]) for row in rows}:
                continue
        kept = other.parent / "earlier" / checksum(other)[:8] / other.name
        kept.parent.mkdir(parents=True, exist_ok=True)
        other.replace(kept)
        say(f"{other} held other answers, and is kept as {kept}.")
    write_json(path, content)


def _score_table(results: Sequence[Mapping[str, Any]], split: Split) -> Table:
    rows = [(f"{row['task']}, {row['model']}", row[split]["n"], row[split]["scores"]) for row in results]
    return summary_table(f"{split} set", rows)


def find_candidates(folder: Path | None, model: ModelSettings) -> list[ModelSettings]:
    """Return the adapters or whole models in a folder, with step-20 before step-100, or else `model`."""
    if folder is None:
        return [model]
    require(folder.is_dir(), f"--checkpoints {folder}: there is no such folder.")
    inside = (folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder).glob("[!.]*")
    candidates = []
    for path in in_natural_order(inside):
        if (path / "adapter_config.json").exists():
            candidates.append(replace(model, lora_path=str(path)))
        elif (path / "config.json").exists():
            candidates.append(replace(model, model_path=str(path)))
    require(candidates, f"--checkpoints {folder} holds no checkpoints. Give a single adapter as --lora_path.")
    return candidates


def default_tasks(spec: ModelSpec) -> Sequence[str]:
    trained_on = spec.run.get("settings", {}).get("task")
    # A run may have come from anywhere, so the Python file that it names is never run unasked.
    require(
        trained_on in (None, *BUILT_IN), f"This run was trained on its own task. Add --task {trained_on}."
    )
    return [trained_on] if trained_on else [spec.embedded_task] if spec.embedded_task else D2_TASKS


def set_up_task(name: str, spec: ModelSpec, settings: EvalTasksSettings) -> tuple[Task, SamplerSettings]:
    """Return the task and its decoding. Flags win over an RL run, which wins over d2's settings."""
    if not is_trainable(name):
        task = open_task(name, settings.data_dir, settings, limit=settings.limit)
        require(
            has_accuracy(task) or not settings.checkpoints,
            f"--checkpoints chooses by accuracy, which {name} does not have. Give one as --lora_path.",
        )
        return task, decoding_for(task, settings.sampler, {}, spec)
    recorded = spec.run.get("settings", {})
    if identity(name) != identity(recorded.get("task") or ""):
        recorded = {}
    names = ["data_dir", "train_data", "bare_prompt", "instruction"]
    if name == "sudoku" or name not in BUILT_IN:
        names.append("split_by_grid")
    given = _values_of(vars(settings), names)
    run = _values_of(recorded, [*names, "eval_instruction"])
    displaces = {"instruction": ("eval_instruction", "bare_prompt")}
    if settings.bare_prompt:
        displaces["bare_prompt"] = INSTRUCTION_FLAGS
    flags = precedence(given=given, run=run, recipe={}, displaces=displaces)
    task = load_task(override(TaskSettings(task=name), flags))
    return task, decoding_for(task, settings.sampler, recorded, spec)


def decoding_for(
    task: Task, given: TaskSamplerSettings, recorded: Mapping[str, Any], spec: ModelSpec
) -> SamplerSettings:
    names = ["alg", "ban_pads"]
    if given.gen_length in (None, recorded.get("gen_length")):  # a run's steps and blocks fit its own canvas
        names += "gen_length", "steps", "block_length"
    run = _values_of(recorded, names)
    length = given.gen_length or run.get("gen_length", task.gen_length)
    d2 = d2_decoding(length, spec if given.is_any_order(spec) else None)
    decoding = override(SamplerSettings(), d2 | run | _values_of(vars(given), vars(given)))
    return replace(decoding, block_length=decoding.slots_per_block)


def _values_of(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if values.get(name) is not None}


def label_of(spec: ModelSpec) -> str:
    """Return the base's name or the run's, and for a checkpoint its own as well."""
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
    """Plot each validation score against the step, or against the checkpoint's place if names give no step."""
    matches = [re.search(r"(?:step|checkpoint)-(\d+)$", candidate["model"]) for candidate in candidates]
    steps = [int(match[1]) for match in matches if match]
    has_steps = len(steps) == len(candidates)
    x = steps if has_steps else list(range(1, len(candidates) + 1))
    with plots.figure(path, 6.4, 3.8) as figure:
        axes = figure.subplots()
        for index, name in enumerate(candidates[0]["scores"]):
            scores = [candidate["scores"][name] for candidate in candidates]
            axes.plot(x, scores, label=name, **plots.line_style(index))
        axes.axvline(x[best], color=plots.GREY, linestyle=":", label="chosen")
        axes.set_title(f"{task}: {candidates[0]['n']} validation items")
        axes.set(xlabel="step" if has_steps else "checkpoint", ylim=(-0.02, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        plots.legend(figure, *axes.get_legend_handles_labels())
