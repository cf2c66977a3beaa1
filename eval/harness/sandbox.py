"""Run a program that a model wrote, in a child process with limits.

This contains accidents, not attacks: the child can still reach the user's files and the network.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FINISHED = 86
"""Not 0, so that a program that exits before its tests does not pass."""

_CHILD = f"""
import os, resource, sys
for name, limit in zip(("CPU", "AS", "FSIZE", "CORE"), map(int, sys.argv[1:])):
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    except ValueError:  # the limit is already lower, or macOS does not have it
        pass
del sys.argv[1:]
exec(sys.stdin.buffer.read().decode(), {{}})
os._exit({_FINISHED})
"""


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int = 3
    """The stock limit, but in processor time, so that a busy machine fails no correct program."""
    wall_seconds: float = 30
    memory_bytes: int = 2**30
    output_bytes: int = 2**22
    """For what is printed, and for each file that is written."""


LIMITS = Limits()


def finishes(program: str, limits: Limits = LIMITS) -> bool:
    """Whether `program` runs to its end without an error and within the limits."""
    numbers = limits.cpu_seconds, limits.memory_bytes, limits.output_bytes, 0
    with (
        tempfile.TemporaryDirectory(prefix="rainbow-program-", ignore_cleanup_errors=True) as scratch,
        (Path(scratch) / ".output").open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-I", "-X", "utf8", "-c", _CHILD, *map(str, numbers)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env={"HOME": scratch, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        ) as child,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(program.encode(errors="replace"), timeout=limits.wall_seconds)
            return child.poll() == _FINISHED
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # the child, and whatever it started
