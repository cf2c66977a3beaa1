"""Find and load lm-eval's tasks, with local files and HumanEval's runner, and add the embedded model's task."""

import difflib
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import metadata
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from datasets import Dataset, DatasetDict
from datasets.exceptions import DatasetNotFoundError
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from rainbow_padding.console import warn
from rainbow_padding.data.tasks.running_sum import held_out_questions, is_correct, write_answer
from rainbow_padding.errors import UserError, explain, in_brief, require
from rainbow_padding.eval.harness import humaneval, local_data, minerva
from rainbow_padding.eval.settings import EMBEDDED_CANVASES

RUNNING_SUM_QUESTIONS = 500
FEWSHOT_SEED = 1234
_STOCK = Path(lm_eval.tasks.__file__).parent
_LOCAL_TASKS = ("gsm8k", "minerva_math500", "humaneval", "hellaswag", "mmlu")
_USUAL_FOLDERS = ("gsm8k", "minerva_math", "humaneval", "hellaswag", "mmlu/default")


@dataclass(kw_only=True)
class TaskLoader:
    data_dir: Path | None = None
    num_fewshot: int | None = None
    confirm_run_unsafe_code: bool = False
    include_path: str | None = None
    folder: Path | None = None
    """Where the tasks are known to be, so that no other folder is indexed."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """MMLU subjects that --data_dir does not have."""

    def load(self, names: Sequence[str]) -> dict[str, Any]:
        """lm-eval's `tasks` and `groups`, and `left_out`. A name may be a pattern, YAML file or folder."""
        if self.data_dir:
            self.data_dir = self.data_dir.expanduser()
            require(self.data_dir.is_dir(), f"--data_dir {self.data_dir}: there is no such folder.")
            datasets.disable_progress_bars()
        with explained(names):
            manager, chosen = self._find(names)
        with explained(chosen, may_be_local=any(name.startswith(_LOCAL_TASKS) for name in chosen)):
            for name in chosen:
                if not self._adapt(name, manager.task_index):
                    raise UserError(f"{name} needs {self.left_out[0]}, which is missing.")
            loaded: dict[str, Any] = manager.load(chosen)
        require(loaded["tasks"], f"{', '.join(chosen)} holds no task.")
        sources = [task.get_config("custom_dataset") for task in loaded["tasks"].values()]
        if self.data_dir and (count := sum(source is not local_data.load for source in sources)):
            warn(f"--data_dir has no layout for {count} of {len(sources)} tasks, which read their own data.")
        if self.left_out:
            warn(f"{len(self.left_out)} MMLU subjects, such as {self.left_out[0]}, are missing and left out.")
        for task in loaded["tasks"].values():
            task.set_config("num_fewshot", self._shots(task.get_config("num_fewshot")))
        return loaded | {"left_out": [Path(folder).name for folder in self.left_out]}

    def _shots(self, own: int | None) -> int:
        """As in lm-eval, a task that asks for no examples never gets any."""
        return (own or 0) if own == 0 or self.num_fewshot is None else self.num_fewshot

    def _find(self, names: Sequence[str]) -> tuple[TaskManager, list[str]]:
        if self.folder:
            return self._manager([self.folder]), list(names)
        # Indexing all of lm-eval's 14,000 files takes many seconds, so the usual benchmarks are tried first.
        likely = [one for one in _USUAL_FOLDERS if any(name.startswith(one.split("/")[0]) for name in names)]
        manager = self._manager([_STOCK / folder for folder in likely])
        usual = {name for name, entry in manager.task_index.items() if entry.kind != Kind.TAG}
        if self.include_path or not usual.issuperset(names):
            extra = [Path(self.include_path)] if self.include_path else []
            require(all(map(Path.is_dir, extra)), f"--include_path {self.include_path} is not a folder.")
            manager = self._manager([_STOCK, *extra])
        return manager, list(dict.fromkeys(match for name in names for match in _match(name, manager)))

    def _manager(self, folders: list[Path]) -> TaskManager:
        manager = TaskManager(include_path=folders, include_defaults=False, metadata=dict(self.metadata))
        manager.task_index["running_sum"] = Entry("running_sum", Kind.TASK, None, _RUNNING_SUM)
        return manager

    def _adapt(self, name: str, index: dict[str, Entry]) -> bool:
        """Rewrite the entries of `name` and its members. False if --data_dir has none of its subjects."""
        entry = index[name]
        if entry.kind == Kind.TAG:
            entry.tags = {member for member in sorted(entry.tags) if self._adapt(member, index)}
            return bool(entry.tags)
        if entry.kind == Kind.GROUP:
            members = entry.cfg.get("task") or []
            kept = [m for m in members if _name_of(m) not in index or self._adapt(_name_of(m), index)]
            if kept != members:
                index[name] = replace(entry, yaml_path=None, cfg=load_yaml(entry.yaml_path) | {"task": kept})
            return bool(kept) or not members
        require(
            self.confirm_run_unsafe_code or not entry.cfg.get("unsafe_code"),
            f"{name} runs code that the model wrote. Add --confirm_run_unsafe_code to allow that.",
        )
        if entry.yaml_path is None:
            return True
        family = entry.yaml_path.parent
        layout = local_data.LAYOUTS.get(entry.cfg.get("dataset_path")) if self.data_dir else None
        if family == _STOCK / "humaneval":
            config = humaneval.configure(entry.cfg)
        elif family == _STOCK / "minerva_math":
            config = minerva.configure(load_yaml(entry.yaml_path))
        elif layout:
            config = load_yaml(entry.yaml_path)
        else:
            return True
        if layout and self.data_dir:
            folder = local_data.folder_of(config, self.data_dir)
            if layout.by_subject and not folder.exists():
                self.left_out.append(str(folder))
                return False
            config = local_data.configure(config, self.data_dir, self._shots(config.get("num_fewshot")))
        index[name] = replace(entry, yaml_path=None, cfg=config)
        return True


def before_stop(text: str, options: Mapping[str, Any]) -> str:
    """What is graded of an answer: all before the first stop string of a request's `options`."""
    until = options.get("until") or []
    stops = filter(None, [until] if isinstance(until, str) else until)
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


@contextmanager
def explained(
    names: Sequence[str], kind: type[Exception] = Exception, *, may_be_local: bool = False
) -> Iterator[None]:
    """A task is other people's code and data, and can fail in any way. Say what it lacks."""
    try:
        yield
    except UserError:
        raise
    except kind as error:
        logging.getLogger("lm_eval").debug("The task failed.", exc_info=True)
        raise UserError(
            f"{', '.join(names)} cannot run ({type(error).__name__}: {in_brief(error)})\n"
            + _advice(error, names, may_be_local)
        ) from None


def _advice(error: Exception, names: Sequence[str], may_be_local: bool) -> str:
    text = str(error)
    if isinstance(error, ImportError):
        for extra in metadata("lm_eval").get_all("Provides-Extra", []):
            if any(f"_{extra.replace('-', '_')}_" in f"_{name}_" for name in names):
                return f"Install the task's packages: pip install 'lm-eval[{extra}]'."
        module = (getattr(error.__cause__, "name", None) or error.name or "").partition(".")[0]
        return f"Install it, probably with: pip install {module}" if module else "Install what it names."
    if "code_eval" in text:
        return (
            "It needs the metric code_eval, which the package `evaluate` fetches from the hub. "
            "Run it once with a network, and set HF_ALLOW_CODE_EVAL=1."
        )
    local = ", or give local files with --data_dir" if may_be_local else ""
    if getattr(getattr(error, "response", None), "status_code", None) == 429:
        return f"The hub limits requests. Wait five minutes, or `hf auth login` for a higher limit{local}."
    is_of_a_request = hasattr(error, "request") or "Hub" in text
    if is_of_a_request or isinstance(error, ConnectionError | DatasetNotFoundError):
        return f"The hub did not supply its data. Check the network and `hf auth login`{local}."
    return explain(error) or "Check the task's files and your flags. --verbosity DEBUG shows where it failed."


def _name_of(member: str | Mapping[str, Any]) -> str:
    return member if isinstance(member, str) else str(member.get("group") or member.get("task"))


def _match(name: str, manager: TaskManager) -> list[str]:
    if matches := [name] if name in manager.task_index else manager.match_tasks([name]):
        return matches
    path, own = Path(name).expanduser(), dict[str, Entry]()
    for file in sorted(path.glob("*.yaml") if path.is_dir() else path.parent.glob(path.name or "*.yaml")):
        TaskIndex.process_cfg(load_yaml(file, resolve_func=False), file.resolve(), own)
    own = {task: entry for task, entry in own.items() if entry.kind != Kind.TAG}
    if not own:
        near = difflib.get_close_matches(name, list(manager.task_index))
        raise UserError(
            f"There is no task {name!r}. Close: {', '.join(near) or 'none'}. See `lm-eval ls tasks`."
        )
    manager.task_index.update(own)
    return list(own)


def _running_sums(**_metadata: Any) -> DatasetDict:
    rng, splits = random.Random(0), DatasetDict()
    for split in ("train", "test"):
        questions = held_out_questions(split, RUNNING_SUM_QUESTIONS)
        splits[split] = Dataset.from_list(
            [{"question": q, "answer": write_answer(q, rng)} for q in questions]
        )
    return splits


def _grade_sum(doc: Mapping[str, str], answers: Sequence[str]) -> dict[str, int]:
    return {"acc": int(is_correct(doc["question"], answers[0]))}


_RUNNING_SUM = {
    "task": "running_sum",
    "custom_dataset": _running_sums,
    "test_split": "test",
    "fewshot_split": "train",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": [], "max_gen_toks": max(EMBEDDED_CANVASES)},
    "process_results": _grade_sum,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    "metadata": {"version": 1},
}
