"""Run the code that a model wrote, in place of lm-eval's runners, which set no limit but on time.

Programs run in a child process with limits. That contains accidents, not attacks: the child can still reach the
user's files and the network.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_FINISHED = 86
"""This exit status is not 0, so that a program that exits before its tests does not pass."""
_LIMITS = {"CPU": 3, "AS": 2**30, "FSIZE": 2**22, "CORE": 0}
"""Three seconds are the stock limit, but in processor time, so that a busy machine fails no correct program.
The others are bytes: of memory, and of what is printed and each file that is written."""
_PROGRAM_FILE = ".program"
_SUPERVISOR = f"""
import os, resource, select, signal, sys, threading

seconds = float(sys.argv.pop())
if not (program := os.fork()):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name, limit in {_LIMITS}.items():
        try:
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
        except ValueError:  # the limit is already lower, or macOS does not have it
            pass
    exec(open({_PROGRAM_FILE!r}, "rb").read().decode(), {{}})
    os._exit({_FINISHED})

def end_everything():
    select.select([sys.stdin], [], [], seconds)
    os.killpg(0, signal.SIGKILL)

threading.Thread(target=end_everything, daemon=True).start()
os._exit(0 if os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]) == {_FINISHED} else 1)
"""
"""This script runs the program in a process of its own, which can neither ignore nor hold up the clock.
Its input is a pipe that closes when the evaluation dies, however it dies."""


@lru_cache(maxsize=2**14)  # both readings are mostly the same program
def finishes(program: str, wall_seconds: float = 30) -> bool:
    """Tell whether `program` runs to its end without an error and within the limits."""
    with tempfile.TemporaryDirectory(prefix="rainbow-program-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, _PROGRAM_FILE).write_bytes(program.encode(errors="replace"))
        with (
            Path(scratch, ".output").open("wb") as output,
            subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "-c", _SUPERVISOR, str(wall_seconds)],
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
                    supervisor.wait(wall_seconds)
                return supervisor.poll() == 0
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(supervisor.pid, signal.SIGKILL)  # with the program, and whatever that started


def pass_at_k(references: list[str], predictions: list[list[str]], k: int | list[int]) -> dict[str, float]:
    """Return the unbiased estimate from each problem's n programs, of which c pass its tests, as a mean."""
    sizes = [size for size in ([k] if isinstance(k, int) else k) if size <= min(map(len, predictions))]
    scores = {f"pass@{size}": 0.0 for size in sizes}
    for tests, programs in zip(references, predictions, strict=True):
        n = len(programs)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            c = sum(pool.map(finishes, [f"{program}\n{tests}" for program in programs]))
        for size in sizes:
            scores[f"pass@{size}"] += (1 - math.comb(n - c, size) / math.comb(n, size)) / len(predictions)
    return scores


def configure_cruxeval(stock: dict[str, Any]) -> dict[str, Any]:
    """Give a stock CRUXEval task this runner. Its programs end in their own tests."""

    def passes(references: list[str], predictions: list[list[str]], k: list[int]) -> dict[str, float]:
        return pass_at_k([""] * len(predictions), predictions, k)

    return stock | {"metric_list": [metric | {"metric": passes} for metric in stock["metric_list"]]}


@cache
def replace_code_eval() -> None:
    """Make `evaluate.load("code_eval")` give this runner. MBPP, and many a user's task, get theirs from there."""
    import evaluate  # type: ignore[import-untyped]  # it takes seconds to import

    load = evaluate.load

    def compute(references: list[str], predictions: list[list[str]], **options: Any) -> tuple[Any, Any]:
        return pass_at_k(references, predictions, options.get("k", [1, 10, 100])), {}

    def load_metric(path: str, *arguments: Any, **options: Any) -> Any:
        is_code_eval = Path(path).stem == "code_eval"
        return SimpleNamespace(compute=compute) if is_code_eval else load(path, *arguments, **options)

    evaluate.load = load_metric
