"""What a flag may stand for: the flags of a --config file, and `latest` for the newest run."""

import json
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rainbow_padding.console import say
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.extensions import naming_code
from rainbow_padding.models.record import newest_run

LATEST = "latest"
RUNS = Path("model")
_RUN_FLAGS = {"lora_path", "resume_dir", "runs", "checkpoints"}


def read_config(path: Path, given: Collection[str]) -> dict[str, Any]:
    """Return the flags in a TOML, YAML or JSON file. `given` names those that the user's flags replace."""
    import yaml  # these two are slow to import, and --help does without them

    from rainbow_padding.data.readers.files import read_lines

    parsers = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load, ".json": json.loads}
    parser: Any = parsers.get(path.suffix.lower())
    require(parser, f"its name must end in {', '.join(parsers)}.")
    text = "".join(read_lines(path))
    try:
        table = parser(text) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(in_brief(error)) from None
    require(isinstance(table, dict), "it must hold flags and their values, such as pad_num = 7.")
    flags = {str(name).replace("-", "_"): value for name, value in table.items()}
    for name, references in naming_code(flags).items():
        require(
            name in given,
            "it names a Python file, which is run only if you type it. "
            f"If you trust it, add: --{name} {' '.join(references)}",
        )
    return flags


def with_latest(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `latest` by the run that was saved last. A folder of that name wins."""

    def replace(flag: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(replace(flag, item) for item in value)
        if str(value) != LATEST or Path(LATEST).exists():
            return value
        run = newest_run(RUNS)
        require(run, f"--{flag} {LATEST}: there is no run under {RUNS}/. Give a run's folder.")
        say(f"The latest run is {run}.")
        return run

    return {flag: replace(flag, value) if flag in _RUN_FLAGS else value for flag, value in flags.items()}
