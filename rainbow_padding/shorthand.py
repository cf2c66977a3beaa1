"""What a command line may stand for: the flags of a --config file, and `latest` for the newest run."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rainbow_padding.console import say
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.extensions import naming_code
from rainbow_padding.flags import typed
from rainbow_padding.models.record import newest_run

LATEST, RUNS = "latest", Path("model")
_TAKE_RUNS = ("lora_path", "resume_dir", "runs", "checkpoints")


def with_config(arguments: Sequence[str], kind: type) -> list[str]:
    """The arguments with --config FILE replaced by the file's flags. A flag that was typed wins."""
    groups = _by_flag(arguments)
    files = [_values(words) for name, words in groups if name == "config"]
    if not files:
        return list(arguments)
    require(len(files) == len(files[0]) == 1, "--config takes one file, in TOML or YAML.")
    path, given = Path(files[0][0]).expanduser(), {name for name, _ in groups}
    try:
        flags = typed(kind, {str(name).replace("-", "_"): value for name, value in _read(path).items()})
    except UserError as error:
        raise UserError(f"--config {path}: {error}") from None
    from_file = []
    for name, value in flags.items():
        values = [*map(str, value)] if isinstance(value, tuple) else [str(value)]
        if name in given or value is None:
            continue
        # A config may have come from anywhere, so the Python files that it names are never run unasked.
        require(
            not naming_code({name: value}),
            f"{path} names a Python file, which is run only if you type it. "
            f"If you trust it, add: --{name} {' '.join(values)}",
        )
        from_file += [f"--{name}", *values] if isinstance(value, tuple) else [f"--{name}={value}"]
    return [*(word for name, words in groups if name != "config" for word in words), *from_file]


def with_latest(arguments: Sequence[str]) -> list[str]:
    """The arguments with `latest` replaced by the run that was saved last. A folder of that name wins."""
    found = []
    for name, words in _by_flag(arguments):
        if name in _TAKE_RUNS and LATEST in _values(words) and not Path(LATEST).exists():
            run = newest_run(RUNS)
            require(run, f"--{name} {LATEST}: there is no run under {RUNS}/. Give a run's folder.")
            say(f"The latest run is {run}.")
            words = [f"--{name}", *(str(run) if value == LATEST else value for value in _values(words))]
        found += words
    return found


def _read(path: Path) -> dict[str, Any]:
    import yaml  # these two are slow to import, and --help does without them

    from rainbow_padding.data.readers.files import read_lines

    parsers: dict[str, Any] = {
        ".toml": tomllib.loads,
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
        ".json": json.loads,
    }
    require(path.suffix.lower() in parsers, f"its name must end in {', '.join(parsers)}.")
    text = "".join(read_lines(path))
    try:
        flags = parsers[path.suffix.lower()](text) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(in_brief(error)) from None
    require(isinstance(flags, dict), "it must hold flags and their values, such as pad_num = 7.")
    return dict(flags)


def _by_flag(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name, with its own word and those that follow it."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in arguments:
        if word.startswith("--"):
            groups.append((word[2:].partition("=")[0].replace("-", "_"), []))
        groups[-1][1].append(word)
    return groups


def _values(words: Sequence[str]) -> list[str]:
    return [*words[0].split("=", 1)[1:], *words[1:]]
