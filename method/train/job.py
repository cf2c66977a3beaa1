"""What every tuning command does around the loop: resolve its flags, claim a folder, load and record."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from rainbow_padding.console import say
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError, require
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.checkpoints import list_checkpoints
from rainbow_padding.method.origin import Origin
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.settings import TrainingSettings
from rainbow_padding.method.train.dry_run import Workload, estimate_memory, show_plan
from rainbow_padding.method.train.loop import Objective, train
from rainbow_padding.method.train.optimizer import Optimizer
from rainbow_padding.method.train.run_folder import STARTING_ADAPTER, Run
from rainbow_padding.models import sharding
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import check_loadable, distribute, is_large, load_base, skeleton
from rainbow_padding.models.lora.adapters import load_adapter, read_config
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.record import read_run
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec


class JobSettings(Protocol):
    @property
    def model(self) -> ModelSettings: ...
    @property
    def adapter(self) -> AdapterSettings: ...
    @property
    def training(self) -> TrainingSettings: ...


Settings = TypeVar("Settings", bound=JobSettings)


def absolute(source: str) -> str:
    """A local path as a run records it, so that it resumes from any folder. A hub id stays as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def train_or_resume(command: Callable[[Settings], Path], settings: Settings, caller: str) -> Path:
    """For commands that own their runs' folders. A finished run is checked, and left as it is."""
    folder = settings.training.output_dir
    record = read_run(folder) if folder else {}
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


class Job(Generic[Settings]):
    """Creating a job reads small files only, so that mistakes show before any long work."""

    def __init__(self, command: str, settings: Settings) -> None:
        self.command, self.processes = command, Processes(settings.model.device)
        self.origin = Origin.find(settings.training.resume_dir)
        lora_path = settings.model.lora_path
        require(
            not (lora_path and self.origin.adapter),
            "Give an adapter as --lora_path or --resume_dir, not both.",
        )
        self.start_role = "parent" if lora_path else "warm_start" if self.origin.adapter else None
        start = lora_path or self.origin.adapter
        if self.origin.run:
            self.start_role = self.origin.record["start"]
            start = self.start_role and self.origin.run / STARTING_ADAPTER
            require(
                not start or Path(start).is_dir(),
                f"{self.origin.run} was built on another adapter. Copy its run's {STARTING_ADAPTER}/ folder into it.",
            )
        self.spec = read_spec(replace(settings.model, lora_path=str(start) if start else None))
        self.spec.announce()
        if self.origin.adapter:
            say(
                f"{self.origin.adapter} is an adapter with no optimiser state, so this is a warm start: "
                "a new run, from step 0, that begins with its weights and keeps its rank and targets."
            )
        training, self.settings = settings.training, settings
        if training.gradient_accumulation_steps:
            passes = training.gradient_accumulation_steps * self.processes.count
            self.resolve(rows_per_step=training.batch_size * passes)
        self.resolve(model_type=self.spec.model_type, model_path=self.spec.model_path)
        if self.origin.adapter:
            config = read_config(self.origin.adapter)
            self.resolve(lora_rank=config.r, lora_alpha=config.lora_alpha, lora_dropout=config.lora_dropout)

    def resolve(self, **flags: Any) -> None:
        """Fill in flags that depend on the model or the data."""
        self.settings = override(self.settings, flags)

    def claim(self, padding: Padding, name: str) -> AbstractContextManager[Run]:
        """Lock the run's folder, once its settings and its adapter have been checked. `name` is the default."""
        self._rehearse(padding)
        return Run.claim(self._folder(name), self.origin, self.processes)

    def dry_run(self, padding: Padding, name: str, work: Workload) -> Path:
        """Make the checks of `claim` and print the plan. Returns the folder, which is left untouched."""
        tuning, folder = self._rehearse(padding), self._folder(name)
        rows = min(self.settings.training.batch_size, math.ceil(work.rows / self.processes.count))
        work = replace(work, rows=rows)
        memory = estimate_memory(tuning, self.settings.model, work, self._recomputes)
        show_plan(tuning, work, memory, self.processes.count, self.settings.training)
        say(f"Without --dry_run, the run goes to {folder}.")
        return folder

    def train(
        self,
        run: Run,
        padding: Padding,
        total_steps: int,
        record: Mapping[str, Any],
        objective: Callable[[Tuning], Objective],
        data_flags: str = "--data",
    ) -> None:
        """Load the weights and train. `record` adds sections to run.json; that of `data` has a fingerprint."""
        self.origin.check_unchanged(flatten(self.settings))
        self.origin.check_same("data", record["data"]["fingerprint"], data_flags)
        if self.origin.step >= total_steps:
            self._finished(run)
            return
        model = load_base(self.spec, self.settings.model)
        base = {
            "model_type": self.spec.model_type,
            "model_path": self.spec.model_path,
            "family": self.spec.family,
            "fingerprint": model.fingerprint(),
        }
        self.origin.check_same("base", model.fingerprint(), "--model_path")
        adapter = self.settings.adapter
        if self.origin.run:  # what `auto` chose then
            adapter = replace(
                adapter, train_pad_rows="on" if self.origin.record["trains_pad_rows"] else "off"
            )
        tuning = self._tune(model, padding, adapter)
        distribute(model, self.settings.model)
        if tuning.parent:
            tuning.parent.move(model.device)
        if self._recomputes:
            model.enable_gradient_checkpointing()
        optimizer = Optimizer(model, self.settings.training)
        rows = ", with the rows of <eos> and the pads" if tuning.trains_rows else ""
        say(f"Training {tuning.count:,} weights{rows}, for {total_steps:,} steps, in {run.folder}.")
        own = {
            "command": self.command,
            "settings": flatten(self.settings),
            "base": base,
            "start": self.start_role,
            "padding": asdict(padding),
            "trains_pad_rows": tuning.trains_rows,
            "total_steps": total_steps,
            "hardware": {
                "device": str(model.device),
                "dtype": str(model.dtype),
                "processes": self.processes.count,
                "shards": sharding.shard_count(),
            },
        }
        run.begin(own | dict(record), self.spec.adapter)
        train(model, objective(tuning), optimizer, self.settings.training, run, tuning.save)
        say(f"Saved {run.folder}. Use it with --lora_path {run.folder}")
        if tuning.trains_rows:
            say("PEFT 0.14 drops trained token rows with a mere warning. For old code, `export` the run.")

    @property
    def _recomputes(self) -> bool:
        asked = self.settings.training.gradient_checkpointing
        return (
            is_large(skeleton(self.spec)) if asked is None else asked
        ) or sharding.recomputes_activations()

    def _rehearse(self, padding: Padding) -> Tuning:
        """Check the settings, and tune a model that has no weights."""
        # A flag that the data will fill in is compared later, by `train`.
        self.origin.check_unchanged(
            {name: value for name, value in flatten(self.settings).items() if value is not None}
        )
        check_loadable(self.spec, self.settings.model)
        require(
            not (self.settings.model.load_in_4bit and self.settings.adapter.full_finetune),
            "4-bit weights cannot be tuned at full rank. Leave out --full_finetune, or pass --load_in_4bit false.",
        )
        if self.start_role == "warm_start" and self.spec.adapter:
            load_adapter(skeleton(self.spec), self.spec.adapter)
        return self._tune(skeleton(self.spec).requires_grad_(False), padding, self.settings.adapter)

    def _folder(self, name: str) -> Path:
        folder = self.settings.training.output_dir or self.origin.run or Path("model", self.spec.name, name)
        require(
            folder != self.origin.checkpoint, f"{folder} is a checkpoint outside its run. Add --output_dir."
        )
        return folder

    def _tune(self, model: Denoiser, padding: Padding, settings: AdapterSettings) -> Tuning:
        start = {self.start_role: self.spec.adapter} if self.start_role else {}
        return tune(model, settings, seed=self.settings.training.seed, pad_ids=padding.pad_ids, **start)

    def _finished(self, run: Run) -> None:
        # A kill may have come between the last checkpoint and its copy at the top.
        if run.continues_in_place and list_checkpoints(run.folder.resolve())[-1:] == [self.origin.checkpoint]:
            run.begin(self.origin.record)
        say(
            f"{self.origin.run} has finished, at step {self.origin.step}. Extend it with --epochs or --max_steps."
        )
