"""Write a run's model card, with a command that trains the same run again."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.flags import as_arguments, defaults_for, flatten
from rainbow_padding.models.card import code, code_block, model_card
from rainbow_padding.models.record import STARTING_ADAPTER
from rainbow_padding.models.spec import ModelSpec

_LAUNCH_FLAGS = (
    "output_dir", "resume_dir", "lora_path", "device", "gradient_accumulation_steps", "wandb_project", "wandb_entity",
    "allow_edited_code",
)  # fmt: skip
"""The card's command leaves these out. --rows_per_step stands for the accumulation on any number of processes."""


def run_card(folder: Path, run: Mapping[str, Any], kind: type, spec: ModelSpec, padding: Padding) -> str:
    """Return the card. `run` is the record, and `kind` the class of its settings."""
    flags = run["settings"]
    folder = folder.resolve()
    sources = [*flags.get("data", ()), *(flags.get(name) for name in ("task", "train_data", "data_dir"))]
    data = ", ".join(code(_shareable(source)) for source in sources if source) or "the model's default corpus"
    rows = counted(run["data"]["rows"], "row")
    facts = {
        "Base": code(spec.model_type or _shareable(spec.source)),
        **({"Built on": f"the adapter in `{STARTING_ADAPTER}/`"} if run["start"] else {}),
        "Padding": code(padding.describe()),
        "Data": f"{data}; {rows} with the fingerprint {code(run['data']['fingerprint'])}",
        "Training": f"`rainbow {run['command']}`, for a budget of {counted(run['total_steps'], 'step')}",
    }
    given = _flags_to_give(folder, run, kind)
    given |= {name: _shareable(value) for name, value in given.items() if name not in INSTRUCTION_FLAGS}
    command = ["rainbow", run["command"], *as_arguments(given)]
    paragraphs = ["## To train it again", code_block(shlex.join([*command, "--output_dir=NEW_RUN"]))]
    if steps := ", ".join(map(str, run.get("rescheduled_at", ()))):
        paragraphs.append(
            f"Its budget was changed on resuming, at step {steps}. If the learning rate decays, the steps before "
            "that had other rates than this command gives them."
        )
    for change in run.get("code_changes", ()):
        paragraphs.append(f"The code of {code(change['name'])} was edited at step {change['step']}.")
    use = shlex.join(["rainbow", "generate", f"--lora_path={_shareable(folder)}", "--prompt=Hello"])
    paragraphs += ["## To use it", code_block(use)]
    return model_card(spec, "An adapter for a masked diffusion language model.", facts, paragraphs)


def _shareable(value: Any) -> Any:
    """Write a local path from the working folder if it lies within that, and else by its last name alone."""
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    if not (isinstance(value, str | Path) and (path := Path(value)).is_absolute()):
        return value
    is_inside = Path.cwd().name and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd())) if is_inside else path.name


def _flags_to_give(folder: Path, run: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Return the flags that differ from their defaults, or from the recipe that they choose."""
    defaults = flatten(kind())
    flags = {
        name: run["settings"].get(name, defaults[name]) for name in defaults if name not in _LAUNCH_FLAGS
    }
    start = {}
    if run["start"]:  # the run's copy, since the original may have moved or been trained further
        start = {"lora_path" if run["start"] == "parent" else "resume_dir": folder / STARTING_ADAPTER}
    names = {"seed", *_departures(flags, defaults)}
    while True:  # a flag that is added may choose another recipe
        given = {name: value for name, value in flags.items() if name in names} | start
        needed = _departures(flags, flatten(defaults_for(kind, as_arguments(given))))
        if needed <= names:
            return given
        names |= needed


def _departures(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
    names = {name for name, value in flags.items() if value is not None and value != defaults[name]}
    # Only --epochs can take a recipe's --max_steps away.
    return names | {"epochs"} if defaults["max_steps"] and not flags["max_steps"] else names
