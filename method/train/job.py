"""What every tuning command does around the loop: find its start, claim a folder, load and record."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from rainbow_padding.console import counted, say, warn
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import code_digests, with_absolute_paths
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train import checkpointing
from rainbow_padding.method.train.card import run_card
from rainbow_padding.method.train.dry_run import Workload, announce_training, estimate_memory, show_plan
from rainbow_padding.method.train.loop import Objective, train
from rainbow_padding.method.train.optimizer import Optimizer
from rainbow_padding.method.train.run_folder import ResumePoint, Run
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models import sharding
from rainbow_padding.models.card import write_unless_edited
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import free_memory
from rainbow_padding.models.identity import describe_base, is_same_base
from rainbow_padding.models.loading import (
    check_loadable,
    choose_device,
    distribute,
    load_base,
    skeleton,
    warn_of_other_base,
)
from rainbow_padding.models.lora.adapters import load_adapter
from rainbow_padding.models.lora.files import read_config
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.record import STARTING_ADAPTER, list_checkpoints, read_run
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import ModelSpec, read_spec


class JobSettings(Protocol):
    @property
    def model(self) -> ModelSettings: ...
    @property
    def adapter(self) -> AdapterSettings: ...
    @property
    def training(self) -> TrainingSettings: ...


Settings = TypeVar("Settings", bound=JobSettings)


def train_or_resume(command: Callable[[Settings], Path], settings: Settings, caller: str) -> Path:
    """For commands that own their runs' folders. A finished run is checked, and left as it is."""
    folder = settings.training.output_dir
    record = read_run(folder, resuming=True) if folder else {}
    if record:  # it has its own copy of what it started from, so the original may have moved
        settings = override(settings, {"resume_dir": folder, "lora_path": record["settings"]["lora_path"]})
    try:
        return command(settings)
    except SystemExit:
        say(f"{caller} also goes on from there if you give the same command again.")
        raise
    except UserError as error:
        if not record:
            raise
        cause = str(error).partition(". ")[0].removesuffix(".")  # the advice after it is about other flags
        raise UserError(
            f"{cause}. {caller} cannot go on from {folder}: choose another --output_dir."
        ) from None


@dataclass(frozen=True)
class Start:
    """What a run starts from. Finding it reads small files only, so that mistakes show before any long work."""

    spec: ModelSpec
    resume: ResumePoint
    role: str | None
    """What `spec.adapter` is to the run: a frozen `parent`, or a `warm_start` whose weights train on."""
    processes: Processes
    tokenizer_flags: Mapping[str, Any]

    @classmethod
    def find(cls, settings: JobSettings) -> "Start":
        processes, resume = Processes(settings.model.device), ResumePoint.find(settings.training.resume_dir)
        lora_path = settings.model.lora_path
        require(
            not (lora_path and resume.adapter), "Give an adapter as --lora_path or --resume_dir, not both."
        )
        role = "parent" if lora_path else "warm_start" if resume.adapter else None
        adapter = lora_path or resume.adapter
        if resume.run:
            role = resume.record["start"]
            adapter = role and resume.run / STARTING_ADAPTER
            require(
                not adapter or Path(adapter).is_dir(),
                f"{resume.run} was built on another adapter. Copy its run's {STARTING_ADAPTER}/ folder into it.",
            )
        model = replace(settings.model, lora_path=str(adapter) if adapter else None)
        spec = read_spec(model, resumed=resume.checkpoint or resume.run)
        spec.announce()
        for correction in resume.record.get("corrections", []):
            say(correction)
        if resume.adapter:
            say(
                f"{resume.adapter} is an adapter with no optimiser state, so this is a warm start: "
                "a new run, from step 0, that begins with its weights and keeps its rank and targets."
            )
        return cls(spec, resume, role, processes, model.tokenizer_flags())

    def flags(self, training: TrainingSettings) -> dict[str, Any]:
        """Those that the model, the number of processes and a warm start's adapter decide."""
        flags: dict[str, Any] = {"model_type": self.spec.model_type, "model_path": self.spec.model_path}
        flags |= self.tokenizer_flags
        if passes := training.gradient_accumulation_steps:
            flags["rows_per_step"] = training.batch_size * passes * self.processes.count
        if self.resume.adapter:
            config = read_config(self.resume.adapter)
            flags |= {
                "lora_rank": config.r,
                "lora_alpha": config.lora_alpha,
                "lora_dropout": config.lora_dropout,
            }
        return flags


@dataclass(frozen=True)
class TrainingData:
    """What a job has to know of a method's data."""

    fingerprint: str
    rows: int
    total_steps: int
    work: Workload
    named_by: str = "--data"
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Those that had to wait for the data."""


@dataclass(frozen=True)
class Job:
    command: str
    start: Start
    settings: JobSettings
    """Resolved: nothing here changes them."""
    padding: Padding
    name: str
    """Of the run's folder, unless the settings give one."""
    any_order_block_length: int | None = None

    def claim(self) -> AbstractContextManager[Run]:
        """Lock the run's folder, once its settings and its adapter have been checked."""
        self._check_on_meta_device()
        return Run.claim(self._folder, self.start.resume, self.start.processes)

    def dry_run(self, work: Workload) -> Path:
        """Make the checks of `claim` and print the plan. Returns the folder, which is left untouched."""
        tuning, folder, work = self._check_on_meta_device(), self._folder, self._largest_pass(work)
        recompute = self._choose_checkpointing(tuning, work)
        memory = estimate_memory(tuning, self.settings.model, work, self._device, recompute.is_on)
        show_plan(tuning, work, memory, self.start.processes.count, self.settings.training)
        say(f"Without --dry_run, the run goes to {folder}.")
        return folder

    def load(self, run: Run, data: TrainingData) -> Tuning | None:
        """The model with its trainable weights, once `run` has its record. None if the run has finished."""
        spec, resume, flags = self.start.spec, self.start.resume, self._flags | dict(data.flags)
        before = resume.record
        resume.check_unchanged(flags, flatten(type(self.settings)()))
        resume.require_same(not before or before["data"]["fingerprint"] == data.fingerprint, data.named_by)
        template = digest(spec.tokenizer.chat_template)  # RL's data fingerprint does not cover it
        resume.require_same(before.get("template", template) == template, "the base's chat template")
        if self.padding.own_pattern and before:
            resume.require_same(
                before["padding"]["own_pattern"]["period"] == [*self.padding.own_pattern.period], "--scheme"
            )
        if resume.step >= data.total_steps:
            # A kill may have come between the last checkpoint and its copy at the top.
            if run.continues_in_place and list_checkpoints(run.folder.resolve())[-1:] == [resume.checkpoint]:
                run.begin(before)
                self._write_card(run, data)
            say(f"{resume.run} has finished, at step {resume.step}. Extend it with --epochs or --max_steps.")
            return None

        announce_training(data.work, resume.step)
        work = self._largest_pass(data.work)
        recompute = self._choose_checkpointing(self._check_on_meta_device(), work)
        model, adapter = load_base(spec, self.settings.model), self.settings.adapter
        base = describe_base(spec, model.embedding)
        resume.require_same(is_same_base(before.get("base", {}), base), "--model_path")
        if not resume.run:
            warn_of_other_base(spec, model.embedding)
        else:  # what `auto` chose then
            adapter = replace(adapter, train_pad_rows="on" if before["trains_pad_rows"] else "off")
        tuning = self._tune(model, adapter)
        distribute(model, self.settings.model)
        if tuning.parent:
            tuning.parent.move(model.device)
        checkpointing.apply(recompute, model, work)
        rows = ", with the rows of <eos> and the pads" if tuning.trains_rows else ""
        say(
            f"Training {tuning.count:,} weights{rows}, for {counted(data.total_steps, 'step')}, in {run.folder}."
        )
        record = {"command": self.command, "settings": flags, "base": base, "template": template}
        run.begin(record | self._record(tuning, data), spec)
        self._write_card(run, data)
        return tuning

    def train(self, run: Run, tuning: Tuning, objective: Objective) -> None:
        training = self.settings.training
        train(tuning.model, objective, Optimizer(tuning.model, training), training, run, tuning.save)
        say(f"Saved {run.folder}. Use it with --lora_path {run.folder}")
        if tuning.trains_rows or (tuning.parent and tuning.parent.rows):
            say(
                "Old PEFT cannot load trained token rows: 0.14 drops them with a mere warning, and 0.17 crashes "
                "on Dream's. For old code, `export` the run."
            )

    @property
    def _flags(self) -> dict[str, Any]:
        """As run.json records them, and a resumed run is given them: the pads by their ids."""
        flags = flatten(self.settings)
        return flags | with_absolute_paths(flags) | self.padding.flags()

    @property
    def _folder(self) -> Path:
        resume = self.start.resume
        folder = (
            self.settings.training.output_dir or resume.run or Path("model", self.start.spec.name, self.name)
        )
        require(folder != resume.checkpoint, f"{folder} is a checkpoint outside its run. Add --output_dir.")
        return folder

    @property
    def _device(self) -> torch.device:
        return choose_device(self.settings.model.device)

    def _largest_pass(self, work: Workload) -> Workload:
        rows = math.ceil(work.rows / self.start.processes.count)
        return replace(work, rows=min(self.settings.training.batch_size, rows))

    def _choose_checkpointing(self, tuning: Tuning, work: Workload) -> checkpointing.Choice:
        """Before the weights are loaded, so that a dry run sees the same free memory."""
        asked, device = self.settings.training.gradient_checkpointing, self._device
        free = free_memory(device)
        if free and device.type == "cpu":
            free //= self.start.processes.count
        choice = checkpointing.choose(asked, tuning, self.settings.model, work, device, free)
        say(str(choice))
        return choice

    def _check_on_meta_device(self) -> Tuning:
        """Check the settings, and tune a model that has no weights."""
        spec, settings = self.start.spec, self.settings
        # A flag that the data will fill in is compared later, by `load`.
        self.start.resume.check_unchanged(
            {name: value for name, value in self._flags.items() if value is not None},
            flatten(type(settings)()),
        )
        check_loadable(spec, settings.model)
        require(
            not (settings.model.load_in_4bit and settings.adapter.full_finetune),
            "4-bit weights cannot be tuned at full rank. Leave out --full_finetune, or pass --load_in_4bit false.",
        )
        if self.start.role == "warm_start" and spec.adapter:
            load_adapter(skeleton(spec), spec.adapter)
        return self._tune(skeleton(spec).requires_grad_(False), settings.adapter)

    def _tune(self, model: Denoiser, settings: AdapterSettings) -> Tuning:
        start = {self.start.role: self.start.spec.adapter} if self.start.role else {}
        return tune(model, settings, seed=self.settings.training.seed, pad_ids=self.padding.pad_ids, **start)

    def _write_card(self, run: Run, data: TrainingData) -> None:
        def write() -> None:
            rows = {"fingerprint": data.fingerprint, "rows": data.rows}
            record = {"total_steps": data.total_steps, **run.record, "data": rows}
            card = run_card(run.folder, record, type(self.settings), self.start.spec, self.padding)
            write_unless_edited(run.folder, card)

        self.start.processes.on_first(write)

    def _record(self, tuning: Tuning, data: TrainingData) -> dict[str, Any]:
        record: dict[str, Any] = {
            "start": self.start.role,
            "padding": asdict(self.padding),
            "more_stops": self.start.spec.tokens.more_stops,
            "trains_pad_rows": tuning.trains_rows,
            "total_steps": data.total_steps,
            "hardware": {
                "device": str(tuning.model.device),
                "dtype": str(tuning.model.dtype),
                "processes": self.start.processes.count,
                "shards": sharding.shard_count(),
            },
            "data": {"fingerprint": data.fingerprint, "rows": data.rows},
        }
        resume = self.start.resume
        rescheduled_at = resume.record.get("rescheduled_at", [])
        if resume.step and resume.record.get("total_steps") != data.total_steps:
            rescheduled_at = [*rescheduled_at, resume.step]
        if rescheduled_at:
            record["rescheduled_at"] = rescheduled_at
        if code := code_digests(self._flags):
            record["code"] = code
            for name in (
                name
                for name, then in self.start.resume.record.get("code", {}).items()
                if code.get(name) != then
            ):
                warn(f"The file of {name} has changed since {self.start.resume.run} was last trained.")
        if "decoding" in resume.record:
            record["decoding"] = resume.record["decoding"]
        if self.any_order_block_length:
            record["any_order"] = {"block_length": self.any_order_block_length}
        return record
