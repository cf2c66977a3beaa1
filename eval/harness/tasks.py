"""Find and load lm-eval's tasks, with local files and HumanEval's runner, and add the embedded model's task."""

import difflib
import io
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib.metadata import metadata, version
from pathlib import Path
from typing import Any

import datasets
import lm_eval.utils
import numpy as np
from datasets import Dataset, DatasetDict
from datasets.exceptions import DatasetNotFoundError
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from rainbow_padding.budget import typical_splits
from rainbow_padding.console import warn
from rainbow_padding.data.tasks.running_sum import held_out_questions, is_correct, write_answer
from rainbow_padding.errors import UserError, explain, in_brief, require
from rainbow_padding.eval.core.protocol import TaskProtocol
from rainbow_padding.eval.harness import humaneval, local_data, programs
from rainbow_padding.eval.settings import EMBEDDED_CANVASES, EMBEDDED_TASK
from rainbow_padding.eval.task_names import STOCK, find_yaml

# lm-eval would compile a template again for each example of each prompt, which takes minutes on MMLU.
lm_eval.utils.env.from_string = lru_cache(lm_eval.utils.env.from_string)

AUTHORS_MATH_METRIC = "math_verify_0.4.9.1"
_LOCAL_TASKS = ("gsm8k", "minerva_math500", "humaneval", "hellaswag", "mmlu")


@dataclass
class TaskLoader:
    """A loader finds the tasks that `config` names. A name may also be a pattern, a YAML file or a folder."""

    config: EvaluatorConfig
    data_dir: Path | None = None
    left_out: list[Path] = field(default_factory=list)
    """--data_dir lacks these folders of MMLU's subjects."""

    def load(self) -> dict[str, Any]:
        """Return lm-eval's `tasks` and `groups`, and the names of the subjects that were `left_out`."""
        if self.data_dir:
            require(self.data_dir.is_dir(), f"--data_dir {self.data_dir}: there is no such folder.")
            datasets.disable_progress_bars()
        if self.config.confirm_run_unsafe_code or "HF_ALLOW_CODE_EVAL" in os.environ:
            programs.replace_code_eval()
        with explained(self.config.tasks):
            manager = self._index()
            chosen = [match for name in self.config.tasks for match in _match(name, manager)]
        chosen = list(dict.fromkeys(chosen))
        built = []
        with explained(chosen):
            for name in chosen:
                if not self._adapt(name, manager.task_index):
                    raise UserError(f"{name} needs {self.left_out[0]}, which is missing.")
                _seed(self.config)
                task = manager._load_spec(name)
                built += task if isinstance(task, list) else [task]  # a tag gives several
            loaded: dict[str, Any] = manager.load(built)
        require(loaded["tasks"], f"{', '.join(chosen)} holds no task.")
        sources = [task.get_config("custom_dataset") for task in loaded["tasks"].values()]
        if self.data_dir and (count := sum(source is not local_data.load for source in sources)):
            warn(f"--data_dir has no layout for {count} of {len(sources)} tasks, which read their own data.")
        if self.left_out:
            warn(f"{len(self.left_out)} MMLU subjects, such as {self.left_out[0]}, are missing and left out.")
        for task in loaded["tasks"].values():
            task.set_config("num_fewshot", self._shots(task.get_config("num_fewshot")))
        return loaded | {"left_out": [folder.name for folder in self.left_out]}

    def _shots(self, task_shots: int | None) -> int:
        """As in lm-eval, a task that asks for no examples never gets any."""
        wanted = self.config.num_fewshot
        return (task_shots or 0) if task_shots == 0 or wanted is None else wanted

    def _index(self) -> TaskManager:
        """Index only the folders of the tasks if each is known, since all of lm-eval's take many seconds."""
        include = Path(self.config.include_path) if self.config.include_path else None
        require(not include or include.is_dir(), f"--include_path {include} is not a folder.")
        files = [
            STOCK / "mmlu/default/_mmlu.yaml" if name == "mmlu" else find_yaml(name, include)
            for name in self.config.tasks
            if name != EMBEDDED_TASK
        ]
        stock = {file.parent if file else STOCK for file in files if not file or STOCK in file.parents}
        folders = [*sorted(stock), include] if include else sorted(stock)
        manager = TaskManager(include_path=folders, include_defaults=False, metadata=self.config.metadata)
        manager.task_index[EMBEDDED_TASK] = Entry(EMBEDDED_TASK, Kind.TASK, None, _RUNNING_SUM)
        return manager

    def _adapt(self, name: str, index: dict[str, Entry]) -> bool:
        """Rewrite the entries of `name` and its members. Return False if --data_dir has none of its subjects."""
        if (entry := index.get(name)) is None:  # a group may define a member in place
            return True
        if entry.kind == Kind.TAG:
            entry.tags = {member for member in sorted(entry.tags) if self._adapt(member, index)}
            return bool(entry.tags)
        if entry.kind == Kind.GROUP:
            members = entry.cfg.get("task") or []
            kept = [member for member in members if self._adapt(_name_of(member), index)]
            if kept != members:
                index[name] = replace(entry, yaml_path=None, cfg=load_yaml(entry.yaml_path) | {"task": kept})
            return bool(kept) or not members
        require(
            self.config.confirm_run_unsafe_code or not entry.cfg.get("unsafe_code"),
            f"{name} runs code that the model wrote. Add --confirm_run_unsafe_code to allow that.",
        )
        require(
            not name.startswith(("longproc_pseudo_to_code", "longproc_countdown")),
            f"The grader of {name} would run the model's code with no limits. Leave it out.",
        )
        adapt = entry.yaml_path and _FAMILIES.get(entry.yaml_path.parent)
        local_folder = self.data_dir and local_data.FOLDERS.get(entry.cfg.get("dataset_path"))
        typical = {} if self.data_dir else typical_splits(entry.cfg.get("dataset_path"))
        if not (entry.yaml_path and (adapt or local_folder or typical)):
            return True
        # HumanEval's own module would load lm-eval's runner as it is imported.
        config = entry.cfg if adapt is humaneval.configure else load_yaml(entry.yaml_path)
        config = adapt(config) if adapt else config
        if typical:
            datasets.disable_progress_bars()
            splits = {split: Dataset.from_list(rows) for split, rows in typical.items()}
            config = config | {"custom_dataset": lambda **_: DatasetDict(splits)}
        if local_folder and self.data_dir:
            folder = local_data.folder_of(config, self.data_dir)
            if local_folder == "mmlu" and not folder.exists():
                self.left_out.append(folder)
                return False
            config = local_data.configure(config, self.data_dir, self._shots(config.get("num_fewshot")))
        index[name] = replace(entry, yaml_path=None, cfg=config)
        return True


def build_requests(task: Any, config: EvaluatorConfig, chat_template: Callable[..., str]) -> None:
    """Check a task against the flags, and fill its `instances` with the prompts."""
    name = task.task_name
    require(not getattr(task, "MULTIMODAL", False), f"{name} needs images or sound, and not text alone.")
    with explained([name]), redirect_stderr(io.StringIO()):  # a progress bar for each of MMLU's 57 subjects
        places = (config.samples or {}).get(name)
        count = len(task.eval_docs)
        in_range = all(0 <= place < count for place in places or ())
        require(in_range, f"--samples: {name} has documents 0 to {count - 1}.")
        shots = task.get_config("num_fewshot")
        examples = len(task.sampler.df) if hasattr(task, "sampler") else shots
        require(shots <= examples, f"{name} has {examples} examples, too few for --num_fewshot {shots}.")
        is_chat = protocol_of(task, config, [])["chat_template"]
        _seed(config)
        task.set_fewshot_seed(config.seed[3])
        task.build_all_requests(
            limit=get_sample_size(task, config.limit),
            samples=places,
            system_instruction=config.system_instruction,
            apply_chat_template=is_chat,
            fewshot_as_multiturn=is_chat and config.fewshot_as_multiturn,
            chat_template=chat_template if is_chat else None,
        )


def protocol_of(task: Any, config: EvaluatorConfig, metrics: Sequence[str]) -> TaskProtocol:
    """Say how a task is asked. Unless `config` decides, only the embedded model's task has the chat template."""
    shots = task.get_config("num_fewshot")
    wanted = config.apply_chat_template
    is_chat = task.task_name == EMBEDDED_TASK if wanted is None else wanted
    return TaskProtocol(
        prompt=f"lm-eval {task.task_name}",
        grader=f"lm-eval {version('lm_eval')} {' and '.join(metrics)}" if metrics else None,
        shots=shots,
        fewshot_as_multiturn=bool(shots and is_chat and config.fewshot_as_multiturn),
        chat_template=is_chat,
    )


def before_stop(text: str, options: Mapping[str, Any]) -> str:
    """Return all of an answer that comes before the first stop string of a request's `options`."""
    until = options.get("until") or []
    stops = filter(None, [until] if isinstance(until, str) else until)
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


@contextmanager
def explained(names: Sequence[str], kind: type[Exception] = Exception) -> Iterator[None]:
    """Say what a task or a logger lacks. It is other people's code and data, and can fail in any way."""
    try:
        yield
    except UserError:
        raise
    except kind as error:
        logging.getLogger("lm_eval").debug("The task failed.", exc_info=True)
        cause = f"{type(error).__name__}: {in_brief(error)}"
        raise UserError(f"{', '.join(names)} cannot run ({cause})\n{_advice(error, names)}") from None


def _seed(config: EvaluatorConfig) -> None:
    """Reset the global generators, with which some tasks shuffle choices. No other task may move those draws."""
    random.seed(config.seed[0])
    np.random.seed(config.seed[1])


def _advice(error: Exception, names: Sequence[str]) -> str:
    text = str(error)
    if isinstance(error, ImportError):
        for extra in metadata("lm_eval").get_all("Provides-Extra", []):
            if any(f"_{extra.replace('-', '_')}_" in f"_{name}_" for name in names):
                return f"Install the task's packages: pip install 'lm-eval[{extra}]'."
        module = (getattr(error.__cause__, "name", None) or error.name or "").partition(".")[0]
        return f"Install it, probably with: pip install {module}" if module else "Install what it names."
    if "code_eval" in text:
        return "It runs code that the model wrote. Add --confirm_run_unsafe_code to allow that."
    may_be_local = any(name.startswith(_LOCAL_TASKS) for name in names)
    local = ", or give local files with --data_dir" if may_be_local else ""
    if getattr(getattr(error, "response", None), "status_code", None) == 429:
        return f"The hub limits requests. Wait five minutes, or `hf auth login` for a higher limit{local}."
    is_of_a_request = hasattr(error, "request") or "Hub" in text
    if is_of_a_request or isinstance(error, ConnectionError | DatasetNotFoundError):
        return f"The hub did not supply its data. Check the network and `hf auth login`{local}."
    return explain(error) or "Check your flags and the task's files. --verbosity DEBUG shows where it failed."


def _name_of(member: str | Mapping[str, Any]) -> str:
    return member if isinstance(member, str) else str(member.get("group") or member.get("task"))


def _match(name: str, manager: TaskManager) -> list[str]:
    if matches := [name] if name in manager.task_index else manager.match_tasks([name]):
        return matches
    path = Path(name).expanduser()
    entries: dict[str, Entry] = {}
    for file in sorted(path.glob("*.yaml") if path.is_dir() else path.parent.glob(path.name or "*.yaml")):
        TaskIndex.process_cfg(load_yaml(file, resolve_func=False), file.resolve(), entries)
    entries = {task: entry for task, entry in entries.items() if entry.kind != Kind.TAG}
    if not entries:
        near = ", ".join(difflib.get_close_matches(name, list(manager.task_index))) or "none"
        raise UserError(f"There is no task {name!r}. Close: {near}. See `lm-eval ls tasks`.")
    manager.task_index.update(entries)
    return list(entries)


def _with_authors_math(stock: Mapping[str, Any]) -> dict[str, Any]:
    """Add a second `math_verify` to a MATH task: that of lm-eval 0.4.9.1, which the paper's authors pin.

    lm-eval 0.4.13 reads the right value from the reference solution. The older one reads it from the normalised
    bare answer, of which math-verify understands less, so it fails more right answers.
    """
    from math_verify import parse, verify  # it takes seconds to import

    def grade(doc: Mapping[str, str], answers: Sequence[str]) -> dict[str, int]:
        digits = doc["answer"].replace(",", "")  # 0.4.9.1 takes any comma between digits to mark thousands
        gold = parse(digits if digits.isdigit() else doc["answer"])
        is_right = verify(gold, parse(answers[0]))
        return {**stock["process_results"](doc, answers), AUTHORS_MATH_METRIC: int(is_right)}

    metric = {"metric": AUTHORS_MATH_METRIC, "aggregation": "mean", "higher_is_better": True}
    return dict(stock) | {"process_results": grade, "metric_list": [*stock["metric_list"], metric]}


def _running_sums(**_metadata: Any) -> DatasetDict:
    rng = random.Random(0)
    splits = DatasetDict()
    for split in ("train", "test"):
        questions = held_out_questions(split, 500)
        answers = [write_answer(question, rng) for question in questions]
        splits[split] = Dataset.from_dict({"question": questions, "answer": answers})
    return splits


def _grade_sum(doc: Mapping[str, str], answers: Sequence[str]) -> dict[str, int]:
    return {"acc": int(is_correct(doc["question"], answers[0]))}


_FAMILIES = {
    STOCK / "humaneval": humaneval.configure,
    STOCK / "minerva_math": _with_authors_math,
    STOCK / "cruxeval": programs.configure_cruxeval,
}
"""The stock tasks in each of these folders are graded in our own way."""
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
