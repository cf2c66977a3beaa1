"""HumanEval's filters and metric. lm-eval's own fetch their runner from the hub, and run code unconfined.

Each answer is scored twice. `create_test` is the stock reading: the answer continues the prompt, up to a stop
string. `flexible-extract` also accepts a chat model's whole function, bare or in a code fence.

Programs run in a child process with limits. That contains accidents, not attacks: the child can still reach the
user's files and the network.
"""

import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

Doc = Mapping[str, str]
_FENCE = re.compile(r"[ \t]*```(?:[\w+]*[ \t]*(?:\r?\n|\Z))?")
_DEMONSTRATION = re.compile(r"\n(?:if|print|assert)\b")


def configure(stock: Mapping[str, Any]) -> dict[str, Any]:
    """Give a stock HumanEval task this file's filters and runner. Its prompts stay as they are."""
    # The stop strings move into the filters, since "\ndef" would cut a whole function off at its start.
    options: dict[str, Any] = {
        "stops": tuple(stock["generation_kwargs"]["until"]),
        "in_fence": "gen_prefix" in stock,
    }
    readings = {"create_test": continuation, "flexible-extract": any_function}
    return dict(stock) | {
        "generation_kwargs": stock["generation_kwargs"] | {"until": []},
        "metric_list": [metric | {"metric": pass_at_k} for metric in stock["metric_list"]],
        "filter_list": [
            {
                "name": name,
                "filter": [{"function": "custom", "filter_fn": partial(_programs, read, **options)}],
            }
            for name, read in readings.items()
        ],
    }


def continuation(doc: Doc, answer: str, stops: Sequence[str], in_fence: bool) -> str:
    for stop in (*stops, "```") if in_fence else stops:
        answer = answer.partition(stop)[0]
    return doc["prompt"] + answer


def any_function(doc: Doc, answer: str, stops: Sequence[str], in_fence: bool) -> str:
    pieces = [piece for piece in _FENCE.split(answer) if piece.strip()]
    definition = re.compile(rf"^def {re.escape(doc['entry_point'])}\b", re.MULTILINE)
    for piece in pieces:
        if piece.lstrip("\r\n").startswith(("  ", "\t")):  # the function's body
            return continuation(doc, piece, stops, in_fence)
        if match := definition.search(piece):
            # The prompt stays in front, for its imports and helper functions.
            function = _DEMONSTRATION.split(piece[match.start() :])[0]
            return f"{doc['prompt']}\n{piece[: match.start()]}{function}"
    return continuation(doc, answer, stops, in_fence)


def pass_at_k(references: list[str], predictions: list[list[str]], k: int | list[int]) -> dict[str, float]:
    """Return the unbiased estimate from one problem's n programs, of which c pass its tests."""
    (tests,) = references
    (programs,) = predictions
    n = len(programs)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        c = sum(pool.map(finishes, [f"{program}\n{tests}" for program in programs]))
    sizes = [size for size in ([k] if isinstance(k, int) else k) if size <= n]
    return {f"pass@{size}": 1 - math.comb(n - c, size) / math.comb(n, size) for size in sizes}


def _programs(
    read: Callable[..., str], answers: Sequence[Sequence[str]], docs: Sequence[Doc], **options: Any
) -> list[list[str]]:
    return [[read(doc, text, **options) for text in texts] for texts, doc in zip(answers, docs, strict=True)]


_FINISHED = 86
"""This exit status is not 0, so that a program that exits before its tests does not pass."""

_PROGRAM_FILE = ".program"
_SUPERVISOR = f"""
import os, resource, select, signal, sys, threading

seconds, *limits = sys.argv[1:]
del sys.argv[1:]
if not (program := os.fork()):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name, limit in zip(("CPU", "AS", "FSIZE", "CORE"), map(int, limits)):
        try:
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
        except ValueError:  # the limit is already lower, or macOS does not have it
            pass
    exec(open({_PROGRAM_FILE!r}, "rb").read().decode(), {{}})
    os._exit({_FINISHED})

def end_everything():
    select.select([sys.stdin], [], [], float(seconds))
    os.killpg(0, signal.SIGKILL)

threading.Thread(target=end_everything, daemon=True).start()
os._exit(0 if os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]) == {_FINISHED} else 1)
"""
"""This script runs the program in a process of its own, which can neither ignore nor hold up the clock.
Its input is a pipe that closes when the evaluation dies, however it dies."""


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int = 3
    """This is the stock limit, but in processor time, so that a busy machine fails no correct program."""
    wall_seconds: float = 30
    memory_bytes: int = 2**30
    output_bytes: int = 2**22
    """This bounds what is printed, and each file that is written."""


LIMITS = Limits()


@lru_cache(maxsize=2**14)  # both readings are mostly the same program
def finishes(program: str, limits: Limits = LIMITS) -> bool:
    """Tell whether `program` runs to its end without an error and within the limits."""
    numbers = limits.wall_seconds, limits.cpu_seconds, limits.memory_bytes, limits.output_bytes, 0
    with tempfile.TemporaryDirectory(prefix="rainbow-program-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, _PROGRAM_FILE).write_bytes(program.encode(errors="replace"))
        with (
            Path(scratch, ".output").open("wb") as output,
            subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "-c", _SUPERVISOR, *map(str, numbers)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env={"HOME": scratch, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            ) as supervisor,
        ):
            try:
                with suppress(subprocess.TimeoutExpired):
                    supervisor.wait(limits.wall_seconds)
                return supervisor.poll() == 0
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(supervisor.pid, signal.SIGKILL)  # with the program, and whatever that started
