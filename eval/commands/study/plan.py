"""A plan turns a grid into checked runs and decodings. Making a plan loads no weights."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus, needs_download
from rainbow_padding.data.corpus.overlap import TEST_PROMPT
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.study.grid import Arm, Flags, Grid, check_names, read_grid, within
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.core.answers import is_random
from rainbow_padding.eval.core.evaluate import Decoding, block_length
from rainbow_padding.eval.core.fluency import PerplexityModel
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions, choose_canvases, read_questions
from rainbow_padding.eval.core.results import COSTS, metric_name
from rainbow_padding.eval.settings import EMBEDDED_TASK, DecodingSettings
from rainbow_padding.files import digest
from rainbow_padding.flags import as_arguments, flag_types, from_values, non_default_flags, override
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import FREE_FLAGS
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.spec import ModelSpec

_SET_BY_THE_STUDY = {
    "seed": "--seeds", "model_type": "--model_type", "model_path": "--model_path", "lora_path": "start",
    "output_dir": "--output_dir", "resume_dir": "the same command again", "dry_run": "--dry_run",
    "task": "--task", "gradient_accumulation_steps": "rows_per_step", "plan_for": "--plan_for",
}  # fmt: skip
_UNTRAINED_KEYS = {"train", *flag_types(ModelSettings), *flag_types(PaddingSettings)}
_SET_BY_THE_CANVAS = {"gen_length": "--gen_lengths", "steps": "tokens_per_step", "full_trace": "`diagnose`"}


@dataclass(frozen=True)
class Job:
    """A job of a study is one arm with one seed. That of an untrained arm only decodes."""

    arm: str
    seed: int
    model: Model
    """The arm is this model, or is trained from it."""
    questions: Questions
    decodings: list[Decoding]
    folder: Path
    parent: Path | None

    @property
    def label(self) -> str:
        return f"{self.arm}, seed {self.seed}"


@dataclass(frozen=True)
class ArmRun(Job):
    """A run is a job that trains first."""

    settings: SFTSettings | RLSettings
    command_line: str
    """This command trains the same run outside the study."""
    test_rows: int
    """This many rows of the data hold a test prompt, and are left out."""


class StudyPlan:
    """A plan turns the grid's entries into settings, as the commands themselves would read them."""

    def __init__(self, settings: StudySettings) -> None:
        self.settings = settings
        self.base = Model.read(settings.model)
        spec = self.base.spec
        spec.announce()
        whole_grid = read_grid(settings.grid, spec.model_type).only((), ())
        self.grid = whole_grid.only(settings.arms, settings.decodings)
        self.folder = (settings.output_dir or Path("results", "study", spec.name)).expanduser()
        self.seeds = list(settings.seeds or self.grid.seeds)

        asked = settings.questions
        self.task_flags = {
            "task": asked.task or spec.embedded_task or EMBEDDED_TASK,
            "data_dir": asked.data_dir,
        }
        self.has_reward = is_trainable(asked.task) if asked.task else spec.is_embedded and not asked.input
        untrained = [name for name, arm in self.grid.arms.items() if not arm.is_trained]
        self.models = {name: self._read_model(name) for name in untrained}
        models = {"": self.base} | self.models  # no arm has the empty name
        specs = [model.spec for model in models.values()]
        # Ask what RL is trained for, also where --arms leaves only the arms that it starts from.
        if task := self._task_of_rl(self.grid) or self._task_of_rl(whole_grid):
            questions = [Questions.of_split(task, asked.split, asked.limit, spec, specs) for spec in specs]
        else:
            questions = [read_questions(asked, spec, specs) for spec in specs]
        self.questions = questions[0]
        lengths = settings.gen_lengths or ([task.gen_length] if task else [])
        self.canvases = choose_canvases(lengths, specs, questions)
        self._check_metrics()

        self.corpora: dict[tuple[str, DataSettings], Corpus] = {}
        self.jobs: list[Job] = []  # a run comes after its parent
        origins = dict(zip(models, zip(models.values(), questions, strict=True), strict=True))
        for seed, (name, arm) in product(self.seeds, self.grid.arms.items()):
            job = self._plan_job(name, seed, *origins.setdefault(name, origins[arm.start or ""]))
            if arm.is_trained or job.decodings:
                self.jobs.append(self._plan_run(name, seed, job) if arm.is_trained else job)
        source = asked.perplexity_model
        self.perplexity_model = PerplexityModel(source, settings.model.device) if source else None

    @property
    def runs(self) -> list[ArmRun]:
        return [job for job in self.jobs if isinstance(job, ArmRun)]

    def label(self, decoding: str) -> str:
        """Return a decoding's name in reports. It says so if a canvas cannot be split into its `blocks`."""
        blocks = int(self.grid.decodings[decoding].get("blocks", 1))
        places = [place for table in self.grid.tables for place in table.places(self.canvases)]
        if all(ceil(size / ceil(size / blocks)) == blocks for name, size in places if name == decoding):
            return decoding
        at_most = f"up to {blocks} blocks"
        return at_most if decoding == f"{blocks} blocks" else f"{decoding} ({at_most})"

    def _read_model(self, name: str) -> Model:
        """Read the model of an arm that is not trained."""
        arm = self.grid.arms[name]
        padding = {flag: value for flag, value in arm.flags.items() if flag in flag_types(PaddingSettings)}
        flags = {flag: value for flag, value in arm.flags.items() if flag not in padding}
        with within(f"{self.settings.grid}: arm {name!r}"):
            _refuse(dict.fromkeys(flags.keys() - {"lora_path"}), _SET_BY_THE_STUDY)
            unused = ", ".join(sorted(arm.model_fields_set - _UNTRAINED_KEYS))
            require(not unused, f"it is not trained, so it takes no {unused}. Make it another arm's start.")
            settings = from_values(ModelSettings, non_default_flags(self.settings.model) | flags)
            model = Model.read(settings, from_values(PaddingSettings, padding), name)
            base = model.spec.source
            require(base == self.base.spec.source, f"its base is {base}. Give that as --model_path.")
            model.require_usable()
        return model

    def _check_metrics(self) -> None:
        """Refuse a metric that no answer will have. The grade of an empty answer shows what the grader returns."""
        if chosen := {name for table in self.grid.tables for name in table.metrics}:
            grade = self.questions.grade(self.questions.entries[0], "")
            known = [*COSTS, *(metric_name(name) for name in grade if name not in ("correct", "extracted"))]
            known += ["accuracy"] if self.questions.has_accuracy else []
            known += ["perplexity", "repetition"] if self.settings.questions.perplexity_model else []
            check_names(sorted(chosen), known, f"{self.settings.grid}: metrics")

    def _plan_job(self, name: str, seed: int, model: Model, questions: Questions) -> Job:
        tables = [table for table in self.grid.tables if name in table.arms]
        places = dict.fromkeys(place for table in tables for place in table.places(self.canvases))
        decodings = [self._decoding(model, decoding, length, seed) for decoding, length in places]
        if not self.grid.arms[name].is_trained and seed != self.seeds[0]:  # greedy answers would be the same
            decodings = [decoding for decoding in decodings if is_random(model.resolve(decoding.sampler))]
        folder = self.folder / "runs" / f"untrained_{digest(name, 10)}"  # only its lock is ever made
        return Job(name, seed, model, questions, decodings, folder, parent=None)

    def _plan_run(self, name: str, seed: int, job: Job) -> ArmRun:
        arm = self.grid.arms[name]
        spec = job.model.spec
        parent = next((run.folder for run in self.runs if (run.arm, run.seed) == (arm.start, seed)), None)
        start = parent.resolve() if parent else job.model.settings.lora_path
        flags = non_default_flags(job.model.settings) | {"model_type": spec.model_type}
        flags |= {"model_path": spec.model_path, "lora_path": start and absolute(str(start)), "seed": seed}
        for flag in sorted(self.settings.flags_for(arm.command).keys() & arm.flags.keys()):
            warn(f"The arm {name!r} keeps its own {flag} = {arm.flags[flag]} over --{arm.command}_flags.")
        with within(f"{self.settings.grid}: arm {name!r}"):
            _refuse(self._flags_of(arm), _SET_BY_THE_STUDY)
            flags, settings = (self._sft if arm.command == "sft" else self._rl)(flags, arm, spec)
            if settings.adapter.lora_targets:  # a misspelt target would otherwise show in its arm's turn
                tune(skeleton(spec).requires_grad_(False), settings.adapter, seed=seed)
        corpus = self._training_rows(settings.corpus, job) if isinstance(settings, SFTSettings) else None
        folder = self.folder / "runs" / f"{arm.command}_{_digest(settings, parent, corpus)}_seed{seed}"
        if corpus:  # its rows have been read already, so the flags that say how to read them go
            flags = (non_default_flags(settings) | flags) | dict.fromkeys(flag_types(DataSettings))
            flags |= {"data": [str(corpus.folder)], "max_length": corpus.max_length}
            settings = from_values(SFTSettings, flags)
        line = shlex.join(["rainbow", arm.command, *as_arguments(flags), f"--output_dir={folder}"])
        test_rows = corpus.manifest.dropped[TEST_PROMPT] if corpus else 0
        settings = override(settings, {"output_dir": folder})
        fields: dict[str, Any] = vars(job) | {"folder": folder, "parent": parent}
        return ArmRun(**fields, settings=settings, command_line=line, test_rows=test_rows)

    def _training_rows(self, data: DataSettings, job: Job) -> Corpus | None:
        """Return the data less the rows that hold a test prompt, or None if no row holds one."""
        spec = job.model.spec
        is_held_out = not data.data and self.questions.name == spec.embedded_task
        if is_held_out or (self.settings.dry_run and needs_download(data, spec)):
            return None
        if (key := (job.model.label, data)) not in self.corpora:
            self.corpora[key] = load_corpus(data, spec, job.questions.wordings(spec))
        return self.corpora[key] if self.corpora[key].manifest.dropped.get(TEST_PROMPT) else None

    def _decoding(self, model: Model, name: str, length: int, seed: int) -> Decoding:
        flags = self.grid.decodings[name]
        with within(f"{self.settings.grid}: decoding {name!r}"):
            _refuse(flags, _SET_BY_THE_STUDY | _SET_BY_THE_CANVAS)
            flags = non_default_flags(self.settings.decoding) | _split_into_blocks(flags, length)
            settings = from_values(DecodingSettings, flags)
            model.resolve(settings)
        return Decoding(override(settings.on_canvas(length), {"seed": seed}), self.label(name))

    def _task_of_rl(self, grid: Grid) -> Task | None:
        """Return the task of the arms of `rl`, if there are any and they can be trained on what the study asks."""
        if not self.has_reward or self.settings.questions.num_fewshot is not None:
            return None
        tasks = []
        for flags in (self._flags_of(arm) for arm in grid.arms.values() if arm.command == "rl"):
            overrides = {name: flags[name] for name in flag_types(TaskSettings) if name in flags}
            tasks.append(from_values(TaskSettings, self.task_flags | overrides))
        require(
            len({(task.bare_prompt, task.wording(training=False)) for task in tasks}) < 2,
            "The arms of `rl` differ in bare_prompt or instruction, but a study asks every arm the same prompts. "
            "Set it for all of them under [rl].",
        )
        return load_task(tasks[0]) if tasks else None

    def _flags_of(self, arm: Arm) -> Flags:
        return {**getattr(self.grid, arm.command), **self.settings.flags_for(arm.command), **arm.flags}

    def _sft(self, flags: Flags, arm: Arm, spec: ModelSpec) -> tuple[Flags, SFTSettings]:
        flags = {**flags, "data": list(self.settings.data) or None, **self._flags_of(arm)}
        settings = from_values(SFTSettings, flags)
        check_sources(settings.corpus)
        check_max_length(settings.corpus, spec)
        Padding.for_model(spec, settings.padding).require_writable()
        start = next((run.settings for run in self.runs if run.arm == arm.start), None)
        if isinstance(start, SFTSettings) and settings.padding == PaddingSettings():
            is_cycle = Padding.for_model(spec, start.padding).is_cycle
            require(
                is_cycle, "its start's padding is a function, which a run does not store. Give it a scheme."
            )
        return flags, override(settings, {"data": [absolute(source) for source in settings.corpus.data]})

    def _rl(self, flags: Flags, arm: Arm, spec: ModelSpec) -> tuple[Flags, RLSettings]:
        require(
            self.has_reward,
            f"`rl` needs a reward. Give --task {', '.join(BUILT_IN)} or your own FILE.py (docs/tasks.md). "
            "For an lm-eval task, leave out the arms of `rl` with --arms.",
        )
        require(self.settings.questions.num_fewshot is None, "`rl` takes no examples: drop --num_fewshot.")
        flags = {**flags, **self.task_flags, **self._flags_of(arm)}
        settings = from_values(RLSettings, {name: value for name, value in flags.items() if name != "blocks"})
        task = load_task(settings.problem)
        flags = _split_into_blocks(flags, settings.rollouts.gen_length or task.gen_length)
        settings = from_values(RLSettings, flags)
        rl.resolve(settings, spec, task)
        return flags, settings


def _digest(settings: SFTSettings | RLSettings, parent: Path | None, corpus: Corpus | None) -> str:
    """Digest what decides a run's weights, so that arms and studies that ask for one run share it."""
    free = FREE_FLAGS - {"epochs", "max_steps"} | {"data_dir"}
    flags = {name: value for name, value in non_default_flags(settings).items() if name not in free}
    if parent:
        flags["lora_path"] = parent.name
    if corpus:
        flags["rows"] = corpus.fingerprint
    return digest(dict(sorted(flags.items())), 10)


def _refuse(flags: Flags, reserved: Mapping[str, str]) -> None:
    for name in flags.keys() & reserved.keys():
        raise UserError(f"the study sets {name}. Use {reserved[name]}.")


def _split_into_blocks(flags: Flags, length: int) -> Flags:
    """Turn `blocks`, a count that fits any canvas, into `block_length`."""
    rest = dict(flags)
    if (blocks := rest.pop("blocks", None)) is not None:
        require("block_length" not in rest, "give blocks or block_length, not both.")
        require(str(blocks).isdecimal() and int(blocks), f"blocks must be 1 or more, not {blocks!r}.")
        rest["block_length"] = block_length(length, int(blocks))
    return rest
