"""A plan turns a grid into checked runs and decodings. Making a plan loads no weights."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from rainbow_padding.console import warn
from rainbow_padding.data.corpus.load import check_max_length, check_sources, load_corpus, needs_download
from rainbow_padding.data.corpus.overlap import TEST_PROMPT
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import BUILT_IN, TaskSettings, is_trainable
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.commands.study.grid import Arm, Flags, Grid, read_grid, within
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.core.evaluate import Decoding, block_length
from rainbow_padding.eval.core.fluency import PerplexityModel
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions, choose_canvases, read_questions
from rainbow_padding.eval.settings import EMBEDDED_TASK, DecodingSettings
from rainbow_padding.files import digest
from rainbow_padding.flags import as_arguments, flag_types, from_values, non_default_flags, override
from rainbow_padding.method.rl import train as rl
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train.settings import FREE_FLAGS
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import absolute

_SET_BY_THE_STUDY = {
    "seed": "--seeds", "model_type": "--model_type", "model_path": "--model_path", "lora_path": "start",
    "output_dir": "--output_dir", "resume_dir": "the same command again", "dry_run": "--dry_run",
    "task": "--task", "gradient_accumulation_steps": "rows_per_step",
}  # fmt: skip
_SET_BY_THE_CANVAS = {"gen_length": "--gen_lengths", "steps": "tokens_per_step", "full_trace": "`diagnose`"}


@dataclass(frozen=True)
class ArmRun:
    """A run of a study is one arm with one seed."""

    arm: str
    seed: int
    settings: SFTSettings | RLSettings
    folder: Path
    command_line: str
    """This command trains the same run outside the study."""
    parent: Path | None
    decodings: list[Decoding]
    test_rows: int
    """This many rows of the data hold a test prompt, and are left out."""

    @property
    def label(self) -> str:
        return f"{self.arm}, seed {self.seed}"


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
        self.task_flags = {"task": asked.task or spec.own_task or EMBEDDED_TASK, "data_dir": asked.data_dir}
        self.has_reward = is_trainable(asked.task) if asked.task else spec.is_embedded and not asked.input
        # Ask what RL is trained for, also where --arms leaves only the arms that it starts from.
        if task := self._task_of_rl(self.grid) or self._task_of_rl(whole_grid):
            self.questions = Questions.of_split(task, asked.split, asked.limit, spec)
        else:
            self.questions = read_questions(asked, spec)
        lengths = settings.gen_lengths or ([task.gen_length] if task else [])
        self.canvases = choose_canvases(lengths, [spec], [self.questions])

        self.corpora: dict[DataSettings, Corpus] = {}
        self.runs: list[ArmRun] = []  # a run comes after its parent
        for seed, name in product(self.seeds, self.grid.arms):
            self.runs.append(self._plan_run(name, seed))
        source = asked.perplexity_model
        self.perplexity_model = PerplexityModel(source, settings.model.device) if source else None

    def _plan_run(self, name: str, seed: int) -> ArmRun:
        arm = self.grid.arms[name]
        spec = self.base.spec
        parent = next((run.folder for run in self.runs if (run.arm, run.seed) == (arm.start, seed)), None)
        start = parent.resolve() if parent else self.settings.model.lora_path
        flags = non_default_flags(self.settings.model) | {"model_type": spec.model_type}
        flags |= {"model_path": spec.model_path, "lora_path": start and absolute(str(start)), "seed": seed}
        for flag in sorted(self.settings.flags_for(arm.command).keys() & arm.flags.keys()):
            warn(f"The arm {name!r} keeps its own {flag} = {arm.flags[flag]} over --{arm.command}_flags.")
        with within(f"{self.settings.grid}: arm {name!r}"):
            _refuse(self._flags_of(arm), _SET_BY_THE_STUDY)
            flags, settings = self._sft(flags, arm) if arm.command == "sft" else self._rl(flags, arm)
            if settings.adapter.lora_targets:  # a misspelt target would otherwise show in its arm's turn
                tune(skeleton(spec).requires_grad_(False), settings.adapter, seed=seed)
        corpus = self._without_test_prompts(settings.corpus) if isinstance(settings, SFTSettings) else None
        folder = self.folder / "runs" / f"{arm.command}_{_digest(settings, parent, corpus)}_seed{seed}"
        if corpus:  # its rows have been read already, so the flags that say how to read them go
            flags = (non_default_flags(settings) | flags) | dict.fromkeys(flag_types(DataSettings))
            flags |= {"data": [str(corpus.folder)], "max_length": corpus.max_length}
            settings = from_values(SFTSettings, flags)
        line = shlex.join(["rainbow", arm.command, *as_arguments(flags), f"--output_dir={folder}"])
        tables = [table for table in self.grid.tables if name in table.arms]
        places = dict.fromkeys(place for table in tables for place in table.places(self.canvases))
        decodings = [self._decoding(decoding, length, seed) for decoding, length in places]
        test_rows = corpus.manifest.dropped[TEST_PROMPT] if corpus else 0
        settings = override(settings, {"output_dir": folder})
        return ArmRun(name, seed, settings, folder, line, parent, decodings, test_rows)

    def _without_test_prompts(self, data: DataSettings) -> Corpus | None:
        """Return the data less the rows that hold a test prompt, or None if no row holds one."""
        spec = self.base.spec
        is_held_out = not data.data and self.questions.name == spec.own_task
        if is_held_out or (self.settings.dry_run and needs_download(data, spec)):
            return None
        if data not in self.corpora:
            self.corpora[data] = load_corpus(data, spec, self.questions.wordings(spec))
        return self.corpora[data] if self.corpora[data].manifest.dropped.get(TEST_PROMPT) else None

    def _decoding(self, name: str, length: int, seed: int) -> Decoding:
        flags = self.grid.decodings[name]
        with within(f"{self.settings.grid}: decoding {name!r}"):
            _refuse(flags, _SET_BY_THE_STUDY | _SET_BY_THE_CANVAS)
            flags = non_default_flags(self.settings.decoding) | _split_into_blocks(flags, length)
            settings = from_values(DecodingSettings, flags)
            self.base.resolve(settings)
        return Decoding(override(settings.on_canvas(length), {"seed": seed}), name)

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

    def _sft(self, flags: Flags, arm: Arm) -> tuple[Flags, SFTSettings]:
        flags = {**flags, "data": list(self.settings.data) or None, **self._flags_of(arm)}
        settings = from_values(SFTSettings, flags)
        check_sources(settings.corpus)
        check_max_length(settings.corpus, self.base.spec)
        Padding.for_model(self.base.spec, settings.padding)
        return flags, override(settings, {"data": [absolute(source) for source in settings.corpus.data]})

    def _rl(self, flags: Flags, arm: Arm) -> tuple[Flags, RLSettings]:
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
        rl.resolve(settings, self.base.spec, task)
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
