"""`make gpu-check`: the tests marked `cuda`, then the benchmark at 8B size, into one JSON file."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from helpers import ROOT
from rainbow_padding.console import say, show_table
from rainbow_padding.errors import UserError
from rainbow_padding.eval.bench.settings import FULL_SIZE_PARTS
from rainbow_padding.files import read_json, write_json
from rainbow_padding.models.loading import choose_device

OUTPUT = Path("results/gpu-check.json")
FILES = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
"""No other is collected, since it may import a package that GPU images lack."""
SECONDS_FOR_TESTS = 200
SECONDS_IN_ALL = 450


def run(arguments, seconds):
    """The exit status; 124 if it ran out of time."""
    try:
        return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return 124


def run_tests(report):
    status = run(["-m", "pytest", "--quiet", "-m", "cuda", f"--junitxml={report}", *FILES], SECONDS_FOR_TESTS)
    outcomes = {"passed": [], "failure": [], "error": [], "skipped": []}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        outcome = next((child.tag for child in case if child.tag in outcomes), "passed")
        outcomes[outcome].append(f"{case.get('classname')}::{case.get('name')}")
    return {"status": status, **outcomes}


def main():
    began = time.monotonic()
    try:
        choose_device("cuda")
    except UserError as error:
        sys.exit(f"The GPU check needs a GPU. {error}")
    with tempfile.TemporaryDirectory() as scratch:
        tests = run_tests(Path(scratch, "tests.xml"))
        bench = Path(scratch, "bench.json")
        flags = "--device=cuda", "--repeats=3", f"--output={bench}", "--parts", *FULL_SIZE_PARTS
        status = run(["main.py", "bench", *flags], SECONDS_IN_ALL - (time.monotonic() - began))
        result = read_json(bench) if bench.exists() else {"raw": {}}
    seconds = time.monotonic() - began
    write_json(OUTPUT, result | {"cuda_tests": tests, "bench_status": status, "seconds": seconds})
    rows = [[f"CUDA tests: {name}", str(len(cases))] for name, cases in tests.items() if name != "status"]
    rows += [[name, f"{value:.2f}x"] for name, value in result.items() if "_vs_" in name]
    show_table(["GPU check", ""], rows)
    say(f"Wrote {OUTPUT}, after {seconds:.0f} seconds.")
    sys.exit(tests["status"] or status)


if __name__ == "__main__":
    main()
