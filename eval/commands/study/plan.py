"""From a grid to checked runs and cells. Making a plan loads no weights."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.data.corpus.load import check_max_length, check_sources
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.study.grid import Comparison, Flags, Grid, Treatment, read_grid, within
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.scoring.arms import choose_canvases
from rainbow_padding.eval.scoring.cells import Point, block_length
from rainbow_padding.eval.scoring.fluency import Judge
from rainbow_padding.eval.scoring.questions import PromptList, Questions, read_questions
from rainbow_padding.eval.settings import EMBEDDED_TASK, DecodingSettings
from rainbow_padding.files import digest
from rainbow_padding.flags import (
    as_arguments,
    flag_types,
    from_values,
    named_values,
    non_default_flags,
    override,
)
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import FREE_FLAGS
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import absolute
from rainbow_padding.models.spec import ModelSpec, read_spec

_SET_BY_THE_STUDY = {
    "seed": "--seeds", "model_type": "--model_type", "model_path": "--model_path", "lora_path": "start",
    "output_dir": "--output_dir", "resume_dir": "the same command again", "dry_run": "--dry_run",
    "task": "--task", "gradient_accumulation_steps": "rows_per_step",
}  # fmt: skip
_SET_BY_THE_CANVAS = {"gen_length": "--gen_lengths", "steps": "tokens_per_step", "full_trace": "`diagnose`"}


@dataclass(frozen=True)
class ArmRun:
    """One arm with one seed."""

    arm: str
    seed: int
    settings: SFTSettings | RLSettings
    folder: Path
    command_line: str
    """Trains the same run outside the study."""
    parent: Path | None


@dataclass(frozen=True)
class StudyPlan:
    grid: Grid
    spec: ModelSpec
    folder: Path
    seeds: list[int]
    canvases: list[int]
    questions: Questions
    runs: list[ArmRun]
    """A run comes after its parent."""
    points: Mapping[tuple[str, int], Point]
    """By decoding and canvas."""
    judge: Judge | None = None

    @classmethod
    def of(cls, settings: StudySettings) -> "StudyPlan":
        spec = read_spec(settings.model)
        spec.announce()
        whole = read_grid(settings.grid, spec.model_type).only((), ())
        grid = whole.only(settings.arms, settings.decodings)
        folder = (settings.output_dir or Path("results", "study", spec.name)).expanduser()
        require(not folder.is_file(), f"--output_dir {folder} is a file. Name a folder.")
        seeds, planner = list(settings.seeds or grid.seeds), _Planner(settings, whole, spec, folder)
        for label in grid.arms:
            planner.warn_of_overruled_flags(label)
        runs = [planner.run(arm, seed) for seed in seeds for arm in grid.arms]
        asked, lengths = settings.questions, settings.gen_lengths
        # Ask what RL is trained for, also where --arms leaves only the arms that it starts from.
        if task := planner.task_of(grid) or planner.task_of(whole):
            questions: Questions = PromptList.of_task(task, asked.split, spec, asked.limit)
            lengths = lengths or (task.gen_length,)
        else:
            questions = read_questions(asked, spec)
        canvases = choose_canvases(lengths, [spec], [questions])
        points = {
            (decoding, length): planner.point(decoding, length)
            for table in grid.tables
            for decoding, length in places(table, canvases)
        }
        judge = Judge.of(asked.perplexity_model, settings.model.device)
        return cls(grid, spec, folder, seeds, canvases, questions, runs, points, judge)

    def points_of(self, run: ArmRun) -> dict[tuple[str, int], Point]:
        """Those that any table needs of this run."""
        tables = [table for table in self.grid.tables if run.arm in table.arms]
        wanted = {place: self.points[place] for table in tables for place in places(table, self.canvases)}
        return {
            place: replace(one, sampler=replace(one.sampler, seed=run.seed)) for place, one in wanted.items()
        }


def places(table: Comparison, canvases: list[int]) -> list[tuple[str, int]]:
    lengths = canvases if table.all_canvases else canvases[-1:]
    return [(decoding, length) for decoding in table.decodings for length in lengths]


class _Planner:
    """Turns the grid's entries into settings, as the commands themselves would read them."""

    def __init__(self, settings: StudySettings, grid: Grid, spec: ModelSpec, folder: Path) -> None:
        self.settings, self.grid, self.spec, self.folder = settings, grid, spec, folder
        self.folders: dict[tuple[str | None, int], Path] = {}
        asked = settings.questions
        self.task_flags = {"task": asked.task or spec.own_task or EMBEDDED_TASK, "data_dir": asked.data_dir}
        self.has_reward = is_trainable(asked.task) if asked.task else spec.is_embedded and not asked.input

    def run(self, label: str, seed: int) -> ArmRun:
        arm, study = self.grid.arms[label], self.settings
        own, parent = self._own_flags(arm), self.folders.get((arm.start, seed))
        start = parent.resolve() if parent else study.model.lora_path
        flags = non_default_flags(study.model) | {"model_type": self.spec.model_type}
        flags |= {
            "model_path": self.spec.model_path,
            "lora_path": start and absolute(str(start)),
            "seed": seed,
        }
        with within(f"{study.grid}: arm {label!r}"):
            _refuse(own, _SET_BY_THE_STUDY)
            flags, settings = self._sft(flags, own) if arm.command == "sft" else self._rl(flags, own)
            if settings.adapter.lora_targets:  # a misspelt one would otherwise show when its arm's turn comes
                tune(skeleton(self.spec).requires_grad_(False), settings.adapter, seed=seed)
        folder = self.folders[label, seed] = self.folder / "runs" / _name(arm.command, settings, parent)
        line = shlex.join(["rainbow", arm.command, *as_arguments(flags), f"--output_dir={folder}"])
        return ArmRun(label, seed, override(settings, {"output_dir": folder}), folder, line, parent)

    def point(self, label: str, length: int) -> Point:
        flags = self.grid.decodings[label]
        with within(f"{self.settings.grid}: decoding {label!r}"):
            _refuse(flags, _SET_BY_THE_STUDY | _SET_BY_THE_CANVAS)
            shared = non_default_flags(self.settings.decoding)
            decoding = from_values(DecodingSettings, shared | _split_into_blocks(flags, length))
            decoding.for_model(self.spec, Padding.for_decoding(self.spec))
        return Point(label, decoding.on_canvas(length))

    def task_of(self, grid: Grid) -> Task | None:
        """That of the arms of `rl`, if there are any and they can be trained on what the study asks."""
        if not self.has_reward or self.settings.questions.num_fewshot is not None:
            return None
        names, problems = flag_types(TaskSettings), []
        for own in (self._own_flags(arm) for arm in grid.arms.values() if arm.command == "rl"):
            flags = {name: own[name] for name in own if name in names}
            problems.append(from_values(TaskSettings, self.task_flags | flags))
        require(
            len({(problem.bare_prompt, problem.wording(training=False)) for problem in problems}) < 2,
            "The arms of `rl` differ in bare_prompt or instruction, but a study asks every arm the same prompts. "
            "Set it for all of them under [rl].",
        )
        return load_task(problems[0]) if problems else None

    def warn_of_overruled_flags(self, label: str) -> None:
        arm = self.grid.arms[label]
        for name in sorted(self._typed_flags(arm).keys() & arm.flags.keys()):
            warn(
                f"The arm {label!r} keeps its own {name} = {arm.flags[name]}, whatever --{arm.command}_flags says."
            )

    def _typed_flags(self, arm: Treatment) -> Flags:
        pairs = self.settings.sft_flags if arm.command == "sft" else self.settings.rl_flags
        return named_values(pairs, f"--{arm.command}_flags")

    def _own_flags(self, arm: Treatment) -> Flags:
        return {**getattr(self.grid, arm.command), **self._typed_flags(arm), **arm.flags}

    def _sft(self, study: Flags, own: Flags) -> tuple[dict[str, Any], SFTSettings]:
        flags = {**study, "data": list(self.settings.data) or None, **own}
        settings = from_values(SFTSettings, flags)
        check_sources(settings.corpus)
        check_max_length(settings.corpus, self.spec)
        Padding.for_model(self.spec, settings.padding)
        return flags, override(settings, {"data": [absolute(source) for source in settings.corpus.data]})

    def _rl(self, study: Flags, own: Flags) -> tuple[dict[str, Any], RLSettings]:
        asked = self.settings.questions
        require(
            self.has_reward,
            f"`rl` needs a reward. Give --task {', '.join(BUILT_IN)} or your own FILE.py (docs/tasks.md). "
            "For an lm-eval task, leave out the arms of `rl` with --arms.",
        )
        require(asked.num_fewshot is None, "`rl` trains on d2's prompts, which take no --num_fewshot.")
        flags = {**study, **self.task_flags, **own}
        settings = from_values(RLSettings, {name: value for name, value in flags.items() if name != "blocks"})
        task = load_task(settings.problem)
        flags = _split_into_blocks(flags, settings.rollouts.gen_length or task.gen_length)
        settings = from_values(RLSettings, flags)
        rl.resolve(settings, self.spec, task)
        return flags, settings


def _name(command: str, settings: SFTSettings | RLSettings, parent: Path | None) -> str:
    """A digest of what decides the weights, so that arms and studies that ask for one run share it."""
    free = FREE_FLAGS - {"epochs", "max_steps"} | {"data_dir"}
    flags = {name: value for name, value in non_default_flags(settings).items() if name not in free}
    if parent:
        flags["lora_path"] = parent.name
    return f"{command}_{digest(dict(sorted(flags.items())), 10)}_seed{settings.training.seed}"


def _refuse(flags: Flags, reserved: Mapping[str, str]) -> None:
    for name in flags.keys() & reserved.keys():
        raise UserError(f"the study sets {name}. Use {reserved[name]}.")


def _split_into_blocks(flags: Flags, length: int) -> dict[str, Any]:
    """`blocks` is a count, so that one grid fits any canvas."""
    rest = dict(flags)
    if (blocks := rest.pop("blocks", None)) is not None:
        require("block_length" not in rest, "give blocks or block_length, not both.")
        require(str(blocks).isdecimal() and int(blocks), f"blocks must be 1 or more, not {blocks!r}.")
        rest["block_length"] = block_length(length, int(blocks))
    return rest
