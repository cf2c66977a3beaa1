"""Ask math-verify in a separate process, which has limits on processor time and memory.

math-verify's own limit is an alarm. That needs the main thread, counts a busy machine's waits, and bounds no memory.
"""

import json
import os
import resource
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from subprocess import PIPE, Popen

CPU_SECONDS = 5
MEMORY_BYTES = 2**31
DIGITS = 1000
"""math-verify takes a difference for zero if it vanishes to this many places. Its default of 15 loses 10^{-20}."""
_idle_workers: dict[int, list["Popen[bytes]"]] = defaultdict(list)
"""Workers wait here, under their parent's id. No other thread or fork can read the verdict of a busy worker."""


@lru_cache(maxsize=65_536)
def verify(answer: str, gold: str) -> bool:
    """Say whether two LaTeX texts are equal. An answer that exceeds a limit is not."""
    idle = _idle_workers[os.getpid()]
    try:
        worker = idle.pop()
    except IndexError:
        worker = Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, start_new_session=True)
    assert worker.stdin and worker.stdout
    worker.stdin.write(json.dumps([answer, gold, CPU_SECONDS]).encode() + b"\n")
    worker.stdin.flush()
    if verdict := worker.stdout.readline():
        idle.append(worker)
        return verdict == b"True\n"
    worker.communicate()
    if -worker.returncode not in (signal.SIGPROF, signal.SIGABRT):  # C libraries abort when memory runs out
        raise RuntimeError(f"math-verify's process ended with status {worker.returncode}.")
    return False


def _serve() -> None:
    """Print a verdict for each line of input, until the parent closes it."""
    import math_verify

    math_verify.parser.logger.disabled = True  # both would say that their alarm is off
    math_verify.grader.logger.disabled = True
    with suppress(ValueError):  # the limit is already lower, or macOS does not have it
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    config = math_verify.LatexExtractionConfig()
    # Its units include letters, so it would read 2ab and 2t as 2.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    for answer, gold, seconds in map(json.loads, sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        given = math_verify.parse(f"\\boxed{{{answer}}}", [config], "no_fallback", parsing_timeout=None)
        expected = math_verify.parse(f"\\boxed{{{gold}}}", [config], "no_fallback", parsing_timeout=None)
        is_equal = math_verify.verify(expected, given, DIGITS, DIGITS, timeout_seconds=None)
        if is_equal and hasattr(given[0], "is_Rational") and hasattr(expected[0], "is_Rational"):
            a, b = map(math_verify.grader.safe_sympy_doit, (given[0], expected[0]))
            is_equal = a == b or not (a.is_Rational and b.is_Rational)  # they may differ beyond DIGITS
        print(is_equal, flush=True)


if __name__ == "__main__":
    _serve()
