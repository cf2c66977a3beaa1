"""What every tuning command does before its loop: find its model, check a resumed run, load and record."""

import math
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from rainbow_padding.console import counted, say
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import code_digests, identity, naming_code, with_absolute_paths
from rainbow_padding.files import digest, locked
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.train import dry_run, gradient_checkpointing
from rainbow_padding.method.train.card import run_card
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.loop import Trainer
from rainbow_padding.method.train.run_folder import ResumeState, Run
from rainbow_padding.method.train.settings import FREE_FLAGS, PATH_FLAGS
from rainbow_padding.models import sharding
from rainbow_padding.models.card import write_unless_edited
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.devices import free_memory
from rainbow_padding.models.identity import base_record, is_base_of
from rainbow_padding.models.loading import check_loadable, choose_device, distribute, load_base, skeleton
from rainbow_padding.models.lora.adapters import load_adapter
from rainbow_padding.models.lora.files import read_config
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.record import STARTING_ADAPTER, list_checkpoints, read_run
from rainbow_padding.models.settings import AdapterSettings, absolute
from rainbow_padding.models.spec import ModelSpec, read_spec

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
    spec = read_spec(model, resumed=resume.checkpoint or resume.run)
    spec.announce()
    for correction in resume.record.get("corrections", []):
        say(correction)

    flags = flatten(settings) | model.tokenizer_flags()
    flags |= {"model_type": spec.model_type, "model_path": spec.model_path}
    flags |= {name: absolute(flags[name]) for name in ("data_dir", "train_data") if flags.get(name)}
    if "data" in flags:
        flags["data"] = [absolute(source) for source in flags["data"]]
    if passes := settings.training.gradient_accumulation_steps:
        flags["rows_per_step"] = settings.training.batch_size * passes * processes.count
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


@dataclass(frozen=True)
class TrainingData:
    """The facts about a method's data that a run records, and plans its memory by."""

    fingerprint: str
    rows: int
    workload: Workload
    max_length: int | None = None
    """A corpus settles --max_length where it was not given."""
    enable_thinking: bool = False
    """Whether the prompts open a trace, as those of decoding then must."""

    @classmethod
    def of(cls, corpus: Corpus, widths: list[list[int]], total_steps: int) -> "TrainingData":
        """`widths` has the tokens that are fed for each row, in each step of the first epoch."""
        tokens = sum(map(sum, widths)) * total_steps // len(widths)
        workload = Workload(total_steps, tokens, rows=len(widths[0]), width=max(map(max, widths)))
        return cls(corpus.fingerprint, len(corpus), workload, corpus.max_length, corpus.enable_thinking)


class TuningRun(Run, Generic[Settings]):
    """A run of `sft`, `any-order-sft` or `rl`. Creating it checks the settings, and touches no file."""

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
        super().__init__(folder, settings.training, resume, Processes(settings.model.device))
        self.command = command
        self.settings = settings
        self.spec = spec
        self.padding = padding
        self.any_order_block_length = any_order_block_length
        self.flags = flatten(settings) | with_absolute_paths(flatten(settings)) | padding.flags()
        """run.json records these, and a resumed run is given them. They name the pads by their ids."""
        self.adapter_role = resume.record.get("start", spec.adapter and "parent")
        """`spec.adapter` is a frozen `parent`, or a `warm_start` whose weights train on."""
        if resume.adapter and spec.adapter:
            self.adapter_role = "warm_start"
            load_adapter(skeleton(spec), spec.adapter)  # a misfit shows before gigabytes are fetched

        # A flag that the data will fill in is compared later, by `load`.
        self._check_flags({name: value for name, value in self.flags.items() if value is not None})
        check_loadable(spec, settings.model)
        require(
            not (settings.model.load_in_4bit and settings.adapter.full_finetune),
            "4-bit weights cannot be tuned at full rank. Leave out --full_finetune, or pass --load_in_4bit false.",
        )
        self._skeleton = self._tune(skeleton(spec).requires_grad_(False), settings.adapter)

    def load(self, data: TrainingData) -> Tuning | None:
        """Record the run, and return the model with its trainable weights. A dry or finished run gives None."""
        if data.max_length:
            self.flags["max_length"] = data.max_length
        resume = self.resume
        total_steps = data.workload.steps or 0
        self._check_contents(data)
        if self.training.dry_run:
            self.show_plan(data.workload)
            return None
        if resume.step >= total_steps:
            # A kill may have come between the last checkpoint and its copy at the top.
            if self.continues_in_place and list_checkpoints(self.folder.resolve())[-1] == resume.checkpoint:
                self.begin(resume.record)
                self._write_card()
            say(f"{resume.run} has finished, at step {resume.step}. Extend it with --epochs or --max_steps.")
            return None

        self._check_disk(total_steps)
        dry_run.announce_training(data.workload, resume.step)
        largest_pass, checkpointing = self._plan_memory(data.workload)
        self._require_same(is_base_of(resume.record, self.spec), "--model_path")
        adapter = self.settings.adapter
        if resume.run:  # keep what `auto` chose at the start
            adapter = replace(adapter, train_pad_rows="on" if resume.record["trains_pad_rows"] else "off")
        tuning = self._tune(load_base(self.spec, self.settings.model), adapter)
        distribute(tuning.model, self.settings.model)
        if tuning.parent:
            tuning.parent.move(tuning.model.device)
        gradient_checkpointing.apply(checkpointing, tuning.model, largest_pass)
        self._check_disk(total_steps)  # again, since the weights may have been downloaded to the same disk
        rows = ", with the rows of <eos> and the pads" if tuning.trains_rows else ""
        say(
            f"Training {tuning.count:,} weights{rows}, for {counted(total_steps, 'step')}, "
            f"on {tuning.model.device} ({str(tuning.model.dtype).removeprefix('torch.')}), in {self.folder}."
        )
        self.begin(self._describe(tuning, data), self.spec)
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
                "on Dream's. For old code, `export` the run."
            )

    def show_plan(self, workload: Workload) -> Path:
        """Print what the run would do and need, and return the folder that it would go to."""
        largest_pass, checkpointing = self._plan_memory(workload)
        model = self.settings.model
        device = choose_device(model.device)
        memory = dry_run.estimate_memory(self._skeleton, model, largest_pass, device, checkpointing.is_on)
        dry_run.show_plan(self._skeleton, largest_pass, memory, self.processes.count, self.training)
        say(f"Without --dry_run, the run goes to {self.folder}.")
        return self.folder

    def _plan_memory(self, workload: Workload) -> tuple[Workload, gradient_checkpointing.Choice]:
        """Return the largest pass of one process, and whether to recompute its activations.

        It is called before the weights are loaded, so that a dry run sees the same free memory.
        """
        rows = min(self.training.batch_size, math.ceil(workload.rows / self.processes.count))
        largest_pass = replace(workload, rows=rows)
        device = choose_device(self.settings.model.device)
        free_bytes = free_memory(device)
        if free_bytes and device.type == "cpu":
            free_bytes //= self.processes.count
        requested = self.training.gradient_checkpointing
        choice = gradient_checkpointing.choose(
            requested, self._skeleton, self.settings.model, largest_pass, device, free_bytes
        )
        say(f"Gradient checkpointing is {'on' if choice.is_on else 'off'}: {choice.reason}.")
        return largest_pass, choice

    def _tune(self, model: Denoiser, settings: AdapterSettings) -> Tuning:
        start = {self.adapter_role: self.spec.adapter} if self.adapter_role else {}
        return tune(model, settings, seed=self.training.seed, pad_ids=self.padding.pad_ids, **start)

    def _check_flags(self, flags: Mapping[str, Any]) -> None:
        """Refuse to resume under flags that would make it another run. One that the run lacks was at its default."""
        if not self.resume.run:
            return
        before = flatten(type(self.settings)()) | self.resume.record["settings"]
        may_change = FREE_FLAGS | PATH_FLAGS
        if self.command == "rl":  # elsewhere, these rows are taken out of the training data
            may_change |= {"validation_rows"}
        changes = [
            f"--{name} has another text"
            if name in INSTRUCTION_FLAGS
            else f"--{name} was {before[name]} and is now {value}"
            for name, value in flags.items()
            if name not in may_change and _comparable(name, before[name]) != _comparable(name, value)
        ]
        require(
            not changes,
            f"The settings differ from those of {self.resume.run}: {'; '.join(changes)}. Leave these flags out to "
            "resume, or start a new run on top of it with --lora_path.",
        )

    def _check_contents(self, data: TrainingData) -> None:
        """Refuse to resume on other data, another template or another pattern of pads."""
        if not (record := self.resume.record):
            return
        self._check_flags(self.flags)
        data_flags = "--task, --data_dir or --train_data" if self.command == "rl" else "--data"
        self._require_same(record["data"]["fingerprint"] == data.fingerprint, data_flags)
        template = digest(self.spec.tokenizer.chat_template)  # RL's data fingerprint does not cover it
        self._require_same(record.get("template", template) == template, "the base's chat template")
        if pattern := self.padding.own_pattern:
            self._require_same(record["padding"]["own_pattern"]["period"] == list(pattern.period), "--scheme")
        edited = _edited_code(record, self.flags)
        require(
            self.training.allow_edited_code or not (edited and self.resume.step),
            f"The code of {' and '.join(edited)} has changed since {self.resume.run} was last trained. Restore "
            "it, or add --allow_edited_code to go on with the new code, which the run then records.",
        )

    def _check_disk(self, total_steps: int) -> None:
        """Refuse a run whose checkpoints will not fit. The oldest is pruned only after the next is written."""
        every = self.training.save_steps
        count = math.ceil(total_steps / every) - self.resume.step // every
        if keep := self.training.keep_checkpoints:
            at_peak = keep + (2 if self.command == "rl" else 1)  # `rl` also keeps its best
            count = min(count, max(1, at_peak - len(list_checkpoints(self.folder))))
        size = dry_run.checkpoint_bytes(self._skeleton)
        needed = count * size + size // 4  # the adapter is copied to the top of the folder
        free = self.processes.on_first(lambda: shutil.disk_usage(self.folder).free)
        require(
            needed <= free,
            f"The checkpoints need about {dry_run.in_units(needed)}, and the disk of {self.folder} has "
            f"{dry_run.in_units(free)} free. Set a low --keep_checkpoints, free some space, or move --output_dir.",
        )

    def _require_same(self, is_same: bool, what: str) -> None:
        require(
            is_same,
            f"{self.resume.run} was trained with other contents of {what}. Give the original, "
            "or start a new run on top of it with --lora_path.",
        )

    def _describe(self, tuning: Tuning, data: TrainingData) -> dict[str, Any]:
        """Return the fields of run.json."""
        before = self.resume.record
        rescheduled_at = before.get("rescheduled_at", [])
        if self.resume.step and before.get("total_steps") != data.workload.steps:
            rescheduled_at = [*rescheduled_at, self.resume.step]
        code_changes = [
            {"step": self.resume.step, "name": name, "previous_sha256": before["code"][name]}
            for name in _edited_code(before, self.flags)
            if self.resume.step
        ]
        optional = {
            "code_changes": before.get("code_changes", []) + code_changes,
            "rescheduled_at": rescheduled_at,
            "code": code_digests(self.flags),
            "enable_thinking": data.enable_thinking,
            "decoding": before.get("decoding"),
            "any_order": self.any_order_block_length and {"block_length": self.any_order_block_length},
        }
        return {
            "command": self.command,
            "settings": self.flags,
            "base": base_record(self.spec),
            "template": digest(self.spec.tokenizer.chat_template),
            "start": self.adapter_role,
            "padding": asdict(self.padding),
            "more_stops": self.spec.tokens.more_stops,
            "trains_pad_rows": tuning.trains_rows,
            "total_steps": data.workload.steps,
            "hardware": {
                "device": str(tuning.model.device),
                "dtype": str(tuning.model.dtype),
                "processes": self.processes.count,
                "shards": sharding.shard_count(),
            },
            "data": {"fingerprint": data.fingerprint, "rows": data.rows},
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
    replaced = _edited_code(record, flatten(settings))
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


def _edited_code(record: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
    """List each FILE.py:NAME in `flags` whose file is not the one that the run was trained with."""
    recorded = record.get("code", {})
    return [
        name for name, checksum in code_digests(flags).items() if recorded.get(name, checksum) != checksum
    ]


def _comparable(flag: str, value: Any) -> Any:
    """Drop the folder of a FILE.py, which may have moved."""
    references = naming_code({flag: value}).get(flag)
    return [identity(reference) for reference in references] if references else value
