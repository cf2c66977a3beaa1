"""Answers on disk, each under a key of all that decides it. A grade is never stored here.

An answer is saved as soon as it is finished. So a command that was killed, or is given more prompts, decodes only
what is missing. The layout is FOLDER/KEY/*.jsonl, where KEY stands for this package, the model and the settings,
and a line's `name` for the prompt.
"""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from rainbow_padding import VERSION
from rainbow_padding.console import Advance, inform, warn
from rainbow_padding.cost import Work, metered, skip
from rainbow_padding.errors import UserError, explain
from rainbow_padding.eval.core.model import Model
from rainbow_padding.extensions import code_digests
from rainbow_padding.files import cache_folder, checksum, digest, require_writable
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import Watcher, decoding_work, report_steps
from rainbow_padding.method.sampler.loop import Generation, Prompts, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings

FORMAT_VERSION = 2
ANSWERS = "answers"
"""A command with an output folder keeps its answers in this folder within it."""
UNFINISHED = ".unfinished"
_ORDERS_WITHOUT_DRAWS = ("confidence", "margin", "entropy", "left_to_right")
_DECIDING_CODE = ("method/sampler/*.py", "method/likelihood.py", "method/randomness.py", "models/**/*.py")
_ATTEMPTS = 3

Answer = dict[str, Any]
"""An answer is stored as a JSON object: the fields of a `Generation`, or a likelihood."""
NamedAnswers = Generator[tuple[str, Answer], None, None]
Display = Callable[[Sampler], AbstractContextManager[Watcher]]


class AnswerStore:
    """A command gets its answers here: from disk, or decoded by all of its processes together.

    With no `folder` nothing is kept, and with no `processes` this process works alone.
    """

    def __init__(self, folder: Path | None, processes: Processes | None) -> None:
        self.folder = folder
        self.processes = processes
        self.seconds_per_batch: float | None = None
        """A batch took this long on average, when this process last decoded."""
        self._file_name = f"{uuid.uuid4().hex}.jsonl"  # each process appends to a file of its own
        self._used_folders: set[Path] = set()

    @classmethod
    def temporary(cls, parent: Path | None, job: object, processes: Processes | None) -> "AnswerStore":
        """Return a store for a command that will `discard` it. Only a command with the same `job` shares it.

        It lies in `parent`, beside the output, since a rented machine's cache seldom outlives it; or else in the cache.
        """
        if parent is None:
            parent = cache_folder()
            try:
                require_writable(parent, "XDG_CACHE_HOME")
            except (OSError, UserError):
                warn(f"{parent} cannot be written, so a kill would lose answers. XDG_CACHE_HOME moves it.")
                return cls(None, processes)
        return cls(parent / UNFINISHED / digest(job), processes)

    def discard(self) -> None:
        """Delete what a temporary store has used, once the command's result is whole on disk."""
        for folder in self._used_folders:
            shutil.rmtree(folder, ignore_errors=True)  # the other processes are deleting it too
            with suppress(OSError):  # they hold other work
                folder.parents[0].rmdir()
                folder.parents[1].rmdir()

    def generate(
        self,
        model: Model,
        settings: SamplerSettings,
        prompts: Prompts,
        label: str,
        *,
        samples: Sequence[int] | None = None,
        display: Display | None = None,
    ) -> list[Generation]:
        """Return an answer to each prompt, in order and in every process.

        A prompt's number in `samples` keys its random draws, and is its place in the list by default. A `display`
        is shown instead of the progress bar.
        """
        resolved = model.resolve(settings)
        samples = samples or range(len(prompts))
        names = [
            digest([list(prompt), sample if is_random(resolved) else None], 32)
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        prompt_of = dict(zip(names, prompts, strict=True))
        sample_of = dict(zip(names, samples, strict=True))
        planned_work = decoding_work(resolved, [len(prompt) for prompt in prompts])

        def decode(missing: list[str]) -> NamedAnswers:
            lengths = {name: len(prompt_of[name]) for name in missing}
            work = decoding_work(resolved, lengths.values())
            skip(Work(tokens=planned_work.tokens - work.tokens))
            if not missing:
                return
            sampler = model.sampler(settings)  # also with an empty share: under FSDP, each holds a part of it
            costs = {name: length + resolved.gen_length for name, length in lengths.items()}
            share = self.processes.even_share(costs) if self.processes else missing
            share_prompts = [prompt_of[name] for name in share]
            share_samples = [sample_of[name] for name in share]
            began = time.monotonic()
            advance: Advance
            with (
                nullcontext(lambda: None) if display else metered(label, len(share), work) as advance,
                display(sampler) if display else nullcontext(report_steps(advance)) as watch,
            ):
                for index, generation in sampler.stream(share_prompts, share_samples, watch):
                    yield share[index], vars(generation)
                    advance()
            if share:
                batches = max(1, len(share) / sampler.rows_at_once(share_prompts))
                self.seconds_per_batch = (time.monotonic() - began) / batches

        answers = self.complete(model, sampler_key(resolved), list(prompt_of), decode)
        return [Generation(**answers[name]) for name in names]

    def complete(
        self,
        model: Model,
        settings_key: object,
        names: Sequence[str],
        compute: Callable[[list[str]], NamedAnswers],
    ) -> dict[str, Answer]:
        """Return the answer of each name, in every process. A name identifies a prompt and its random draw.

        Every process calls `compute` with all the missing names, and it yields that process's share of them.
        """
        folder = self.folder and self.folder / digest([_package_key(), model.key, settings_key], 32)
        stored: dict[str, Answer] = {}
        if folder:
            self._used_folders.add(folder)
            stored = self._gather(_read_answers(folder, set(names)))
        if stored:
            inform(f"Reusing {len(stored):,} of {len(names):,} answers from {self.folder}.")
        computed = {}
        # Closing it ends its progress bar before an error is printed.
        with closing(compute([name for name in names if name not in stored])) as answers:
            for name, answer in answers:
                computed[name] = answer
                if folder:
                    _append_answer(folder / self._file_name, name, answer)
        return stored | self._gather(computed)

    def _gather(self, answers: dict[str, Answer]) -> dict[str, Answer]:
        shares = self.processes.gather(answers) if self.processes else [answers]
        return {name: answer for share in shares for name, answer in share.items()}


def is_random(settings: SamplerSettings) -> bool:
    """Tell whether the seed and a prompt's sample number can change its answer. A user's order may draw too."""
    return bool(settings.temperature or settings.alg_temp) or settings.alg not in _ORDERS_WITHOUT_DRAWS


def sampler_key(settings: SamplerSettings) -> dict[str, Any]:
    """Return those of the resolved settings that decide an answer. A user's order counts by its code."""
    key = asdict(settings)
    del key["batch_size"], key["fast"]  # --fast counts by the flags that it resolves to
    if not is_random(settings):
        del key["seed"]
    key["alg"] = code_digests({"alg": settings.alg}) or settings.alg
    return key


@cache
def _package_key() -> list[str]:
    """Return the version and the code's checksums. The version alone would miss an edit in a checkout."""
    root = Path(__file__).resolve().parents[2]
    return [VERSION, *(checksum(path) for pattern in _DECIDING_CODE for path in sorted(root.glob(pattern)))]


def _read_answers(folder: Path, names: Collection[str]) -> dict[str, Answer]:
    answers = {}
    with suppress(FileNotFoundError):  # another copy of the command has finished, and discards the folder
        for path in sorted(folder.glob("*.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, KeyError, TypeError):  # a kill can cut a line short
                        row = json.loads(line)
                        if row["name"] in names:
                            answers[row["name"]] = row["answer"]
    return answers


def _append_answer(path: Path, name: str, answer: Answer) -> None:
    line = json.dumps({"format_version": FORMAT_VERSION, "name": name, "answer": answer}) + "\n"
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(line)
            return
        except OSError as error:
            is_being_discarded = isinstance(error, FileNotFoundError | FileExistsError)
            if attempt == _ATTEMPTS or not is_being_discarded:
                fix = " XDG_CACHE_HOME moves the folder." if path.is_relative_to(cache_folder()) else ""
                cause = explain(error) or f"{error}."
                raise UserError(f"Answers cannot be kept in {path.parent}. {cause}{fix}") from None
