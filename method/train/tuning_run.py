"""Before its loop, every tuning command finds its model, plans its memory, loads the weights and records the run."""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from rainbow_padding.budget import BUDGET, planned_processes, recorded_flags
from rainbow_padding.console import counted, say
from rainbow_padding.cost import Work
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import code_digests, with_absolute_paths
from rainbow_padding.files import digest, locked
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.cost_model import Pricer
from rainbow_padding.method.outline import spec_or_outline
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train import dry_run, gradient_checkpointing
from rainbow_padding.method.train.card import run_card
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.loop import Trainer
from rainbow_padding.method.train.resume import (
    check_contents,
    check_flags,
    edited_code,
    history,
    require_same,
)
from rainbow_padding.method.train.run_folder import ResumeState, Run
from rainbow_padding.models import sharding
from rainbow_padding.models.card import write_unless_edited
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import choose_device, free_memory
from rainbow_padding.models.identity import base_record, is_base_of
from rainbow_padding.models.loading import check_loadable, distribute, load_base, skeleton
from rainbow_padding.models.lora.adapters import load_adapter
from rainbow_padding.models.lora.files import read_config
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.record import STARTING_ADAPTER, list_checkpoints, read_run
from rainbow_padding.models.settings import AdapterSettings, absolute
from rainbow_padding.models.spec import ModelSpec

Settings = TypeVar("Settings", bound=SFTSettings | AnyOrderSFTSettings | RLSettings)


def resolve_model(settings: Settings) -> tuple[Settings, ModelSpec, ResumeState]:
    """Find what a run starts from, and fill in the flags that follow from it. Only small files are read."""
    processes = Processes(settings.model.device)
    resume = ResumeState.find(settings.training.resume_dir)
    require(
        not (settings.model.lora_path and resume.adapter),
        "Give an adapter as --lora_path or --resume_dir, not both.",
    )
    adapter = settings.model.lora_path or resume.adapter
    if resume.run:
        adapter = resume.record["start"] and resume.run / STARTING_ADAPTER
        require(
            not adapter or Path(adapter).is_dir(),
            f"{resume.run} was built on another adapter. Copy its run's {STARTING_ADAPTER}/ folder into it.",
        )
    model = replace(settings.model, lora_path=str(adapter) if adapter else None)
    spec = spec_or_outline(model, resumed=resume.checkpoint or resume.run)
    spec.announce()
    for correction in resume.record.get("corrections", []):
        say(correction)

    flags = flatten(settings) | model.tokenizer_flags()
    flags |= {"model_type": spec.model_type, "model_path": spec.model_path}
    if spec.is_4bit:  # as the adapter that it builds on may be, with no flag
        flags["load_in_4bit"] = True
    flags |= {name: absolute(flags[name]) for name in ("data_dir", "train_data") if flags.get(name)}
    flags |= {name: [*map(absolute, flags[name])] for name in ("data", "eval_data") if name in flags}
    if passes := settings.training.gradient_accumulation_steps:
        flags["rows_per_step"] = settings.training.batch_size * passes * planned_processes(processes.count)
    if resume.adapter:
        require(
            not isinstance(settings, RLSettings),
            f"{resume.adapter} is an adapter, not a run of `rl`. To start from it, give it as --lora_path.",
        )
        say(
            f"{resume.adapter} is an adapter with no optimiser state, so this is a warm start: "
            "a new run, from step 0, that begins with its weights and keeps its rank and targets."
        )
        config = read_config(resume.adapter)
        flags |= {"lora_rank": config.r, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}
    return override(settings, flags), spec, resume


class TuningRun(Run, Generic[Settings]):
    """This is a run of `sft`, `any-order-sft` or `rl`. Creating it checks the settings, and touches no file."""

    def __init__(
        self,
        command: str,
        settings: Settings,
        spec: ModelSpec,
        padding: Padding,
        resume: ResumeState,
        default_name: str,
        any_order_block_length: int | None = None,
    ) -> None:
        folder = settings.training.output_dir or resume.run or Path("model", spec.name, default_name)
        require(folder != resume.checkpoint, f"{folder} is a checkpoint outside its run. Add --output_dir.")
        super().__init__(command, folder, settings.training, resume, Processes(settings.model.device))
        self.settings = settings
        self.spec = spec
        self.padding = padding
        self.any_order_block_length = any_order_block_length
        self.flags = recorded_flags(settings) | with_absolute_paths(flatten(settings)) | padding.flags()
        """run.json records these, and a resumed run is given them. They name the pads by their ids."""
        self.adapter_role = resume.record.get("start", spec.adapter and "parent")
        """`spec.adapter` is a frozen `parent`, or a `warm_start` whose weights train on."""
        if resume.adapter and spec.adapter:
            self.adapter_role = "warm_start"
            load_adapter(skeleton(spec), spec.adapter)  # a misfit shows before gigabytes are fetched

        if resume.run:  # a flag that the data will fill in is compared later, by `load`
            known = {name: value for name, value in self.flags.items() if value is not None}
            check_flags(resume, known, flatten(type(settings)()))
        if not BUDGET.get():  # a budget is for another machine
            check_loadable(spec, settings.model)
        require(
            not (settings.model.load_in_4bit and settings.adapter.full_finetune),
            "4-bit weights cannot be tuned at full rank. Leave out --full_finetune, or pass --load_in_4bit false.",
        )
        adapter = settings.adapter
        if adapter.train_pad_rows == "auto" and spec.family.has_alike_pad_rows and len(padding.pad_ids) > 1:
            adapter = replace(adapter, train_pad_rows="on")
        self._skeleton = self._tune(skeleton(spec).requires_grad_(False), adapter)

    def load_for(self, corpus: Corpus, widths: list[list[int]], total_steps: int) -> Tuning | None:
        """Do as `load`. `widths` has the tokens that are fed for each row, in each step of the first epoch."""
        self.flags["max_length"] = corpus.max_length
        tokens = sum(map(sum, widths)) * total_steps // len(widths)
        passes = sum(map(len, widths)) * total_steps // len(widths)
        workload = Workload(total_steps, tokens, len(widths[0]), max(map(max, widths)), passes=passes)
        return self.load(workload, corpus.fingerprint, len(corpus), corpus.enable_thinking)

    def load(self, workload: Workload, fingerprint: str, rows: int, enable_thinking: bool) -> Tuning | None:
        """Record the run with its data, and return the trainable model. A dry or finished run gives None."""
        resume = self.resume
        total_steps = workload.steps
        record = self._describe(total_steps, enable_thinking)
        record["data"] = {"fingerprint": fingerprint, "rows": rows}
        if resume.run:
            check_flags(resume, self.flags, flatten(type(self.settings)()))
            check_contents(resume, record)
        if self.training.dry_run:
            self.show_plan(workload)
            return None
        if resume.step >= total_steps:
            # A kill may have come between the last checkpoint and its copy at the top.
            if self.continues_in_place and list_checkpoints(self.folder.resolve())[-1] == resume.checkpoint:
                self.begin(resume.record)
                self._write_card()
            say(f"{resume.run} has finished, at step {resume.step}. Extend it with --epochs or --max_steps.")
            return None

        self.check_disk(total_steps, dry_run.checkpoint_bytes(self._skeleton))
        dry_run.announce_training(workload, resume.step)
        largest_pass, checkpointing = self._plan_memory(workload)
        require_same(resume, is_base_of(resume.record, self.spec), "--model_path")
        adapter = self.settings.adapter
        if resume.run:  # keep what `auto` chose at the start
            adapter = replace(adapter, train_pad_rows="on" if resume.record["trains_pad_rows"] else "off")
        tuning = self._tune(load_base(self.spec, self.settings.model), adapter)
        distribute(tuning.model, self.settings.model)
        if tuning.parent:
            tuning.parent.move(tuning.model.device)
        gradient_checkpointing.apply(checkpointing, tuning.model, largest_pass)
        self.check_disk(total_steps, dry_run.checkpoint_bytes(tuning))  # a download may have used the disk
        device = str(tuning.model.device)
        dtype = str(tuning.model.dtype)
        pad_rows = ", with the rows of <eos> and the pads" if tuning.trains_rows else ""
        say(
            f"Training {tuning.count:,} weights{pad_rows}, for {counted(total_steps, 'step')}, "
            f"on {device} ({dtype.removeprefix('torch.')}), in {self.folder}."
        )
        launch = {"processes": self.processes.count, "shards": sharding.shard_count()}
        record["hardware"] = {"device": device, "dtype": dtype, **launch}
        record["base"] = base_record(self.spec)
        record["trains_pad_rows"] = tuning.trains_rows
        self.begin(record, self.spec)
        self._write_card()
        return tuning

    @contextmanager
    def trainer(self, tuning: Tuning) -> Iterator[Trainer]:
        with Trainer(self, tuning.model, tuning.save).running() as trainer:
            yield trainer
        say(f"Saved {self.folder}. Use it with --lora_path {self.folder}")
        if tuning.trains_rows or (tuning.parent and tuning.parent.rows):
            say(
                "Old PEFT cannot load trained token rows: 0.14 drops them with a mere warning, and 0.17 crashes "
                "on Dream's. For old code, use `export`, in any --layout."
            )

    def show_plan(self, workload: Workload) -> Path:
        """Print what the run would do and need, and return the folder that it would go to."""
        largest, (is_on, *_) = self._plan_memory(workload)
        model = self.settings.model
        tuning = self._skeleton
        device, count, free = self._hardware()
        memory = dry_run.estimate_memory(tuning, model, largest, device, is_on)
        dry_run.show_plan(tuning, largest, memory, count, self.training)
        say(f"Without --dry_run, the run goes to {self.folder}.")
        pricer = Pricer(self.spec, model.dtype, "training", 2 + is_on + self.settings.adapter.full_finetune)
        pricer.add("Training", Work(0, workload.passes, workload.tokens), workload.share, largest.rows)
        if (budget := BUDGET.get()) and free:
            at_peak = dry_run.kept_checkpoints(workload.steps, self.training) + 1
            budget.files[str(self.folder)] = at_peak * dry_run.checkpoint_bytes(tuning)
            budget.misfits.update(gradient_checkpointing.misfits(tuning, model, largest, is_on, free))
        return self.folder

    def _hardware(self) -> tuple[torch.device, int, int | None]:
        """Return the kind of device that the run is for, how many there are, and the free bytes of each."""
        if budget := BUDGET.get():
            return torch.device("cuda"), budget.count, budget.card["free_bytes"]
        device = choose_device(self.settings.model.device)
        free_bytes = free_memory(device)
        if free_bytes and device.type == "cpu":
            free_bytes //= self.processes.count
        return device, self.processes.count, free_bytes

    def _plan_memory(self, workload: Workload) -> tuple[Workload, gradient_checkpointing.Choice]:
        """Return the largest pass of one process, and whether to recompute its activations.

        It is called before the weights are loaded, so that a dry run sees the same free memory.
        """
        device, count, free_bytes = self._hardware()
        largest_pass = replace(workload, rows=min(self.training.batch_size, math.ceil(workload.rows / count)))
        requested = self.training.gradient_checkpointing
        choice = gradient_checkpointing.choose(
            requested, self._skeleton, self.settings.model, largest_pass, device, free_bytes
        )
        say(f"Gradient checkpointing is {'on' if choice.is_on else 'off'}: {choice.reason}.")
        return largest_pass, choice

    def _tune(self, model: Denoiser, settings: AdapterSettings) -> Tuning:
        start = {self.adapter_role: self.spec.adapter} if self.adapter_role else {}
        return tune(model, settings, seed=self.training.seed, pad_ids=self.padding.pad_ids, **start)

    def _describe(self, total_steps: int, enable_thinking: bool) -> dict[str, Any]:
        """Return the fields of run.json that are known before the weights are loaded."""
        optional = history(self.resume, self.flags, total_steps) | {
            "code": code_digests(self.flags),
            "enable_thinking": enable_thinking,
            "decoding": self.resume.record.get("decoding"),
            "any_order": self.any_order_block_length and {"block_length": self.any_order_block_length},
        }
        return {
            "settings": self.flags,
            "template": digest(self.spec.tokenizer.chat_template),
            "start": self.adapter_role,
            "padding": asdict(self.padding),
            "more_stops": self.spec.tokens.more_stops,
            "total_steps": total_steps,
            **{name: value for name, value in optional.items() if value},
        }

    def _write_card(self) -> None:
        card = run_card(self.folder, self.record, type(self.settings), self.spec, self.padding)
        self.processes.on_first(lambda: write_unless_edited(self.folder, card))


def train_or_resume(command: Callable[[Settings], Path], settings: Settings, caller: str) -> Path:
    """Bring the run in --output_dir to its end, for a `caller` that manages that folder.

    A finished run is checked and left as it is. One that edited code has made stale is set aside and trained anew.
    """
    folder = settings.training.output_dir
    record = Processes(settings.model.device).on_first(lambda: _reusable_record(settings))
    if record:  # it has a copy of what it started from, so the original may have moved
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


def _reusable_record(settings: Settings) -> dict[str, Any]:
    """Return the run.json in --output_dir, or set the run aside if its code or its parent run has been replaced."""
    folder = settings.training.output_dir
    if not (folder and (record := read_run(folder, resuming=True))):
        return {}
    replaced = edited_code(record, flatten(settings))
    if parent := settings.model.lora_path:
        parent_id = read_run(Path(parent)).get("id")
        if parent_id and parent_id != read_run(folder / STARTING_ADAPTER).get("id", parent_id):
            replaced.append(parent)
    if not replaced:
        return record
    with locked(folder):
        stale = folder.rename(folder.with_name(f"{folder.name}.superseded-{uuid.uuid4().hex[:8]}"))
    say(f"{' and '.join(replaced)} changed, so {folder} is trained again. The earlier run is in {stale}.")
    return {}
