"""Refuse to resume a run on anything that would make it another run, and record the changes that are allowed."""

from collections.abc import Mapping
from typing import Any

from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.errors import require
from rainbow_padding.extensions import code_digests, identity, naming_code
from rainbow_padding.files import digest
from rainbow_padding.method.train.run_folder import ResumeState
from rainbow_padding.method.train.settings import FREE_FLAGS, PATH_FLAGS


def check_flags(resume: ResumeState, flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse `flags` that differ from the run's. One that the run lacks was at its value in `defaults`."""
    before = {**defaults, **resume.record["settings"]}
    may_change = FREE_FLAGS | PATH_FLAGS
    if resume.record["command"] == "rl":  # elsewhere, these rows are taken out of the training data
        may_change |= {"validation_rows"}
    changes = [
        f"--{name} has another text"
        if name in INSTRUCTION_FLAGS
        else f"--{name} was {before[name]} and is now {value}"
        for name, value in flags.items()
        if name not in may_change and _comparable(name, before[name]) != _comparable(name, value)
    ]
    require(
        not changes,
        f"The settings differ from those of {resume.run}: {'; '.join(changes)}. Leave these flags out to "
        "resume, or start a new run on top of it with --lora_path.",
    )


def check_contents(resume: ResumeState, record: Mapping[str, Any]) -> None:
    """Refuse a new `record` that has other data, another template, another pattern of pads or edited code."""
    before = resume.record
    data_flags = "--task, --data_dir or --train_data" if before["command"] == "rl" else "--data"
    data_flags += " or --eval_data" if record["settings"].get("eval_data") else ""
    require_same(resume, before["data"]["fingerprint"] == record["data"]["fingerprint"], data_flags)
    template = record["template"]  # RL's data fingerprint does not cover it
    require_same(resume, before.get("template", template) == template, "the base's chat template")
    if pattern := record["padding"]["own_pattern"]:
        period = before["padding"]["own_pattern"]["period"]
        require_same(resume, digest(period) == digest(pattern["period"]), "--scheme")
    edited = edited_code(before, record["settings"])
    require(
        record["settings"]["allow_edited_code"] or not (edited and resume.step),
        f"The code of {' and '.join(edited)} has changed since {resume.run} was last trained. Restore "
        "it, or add --allow_edited_code to go on with the new code, which the run then records.",
    )


def require_same(resume: ResumeState, is_same: bool, what: str) -> None:
    require(
        is_same,
        f"{resume.run} was trained with other contents of {what}. Give the original, "
        "or start a new run on top of it with --lora_path.",
    )


def history(resume: ResumeState, flags: Mapping[str, Any], total_steps: int) -> dict[str, Any]:
    """Return the fields of run.json that say at which steps the code or the budget changed."""
    before = resume.record
    code_changes = [*before.get("code_changes", [])]
    rescheduled_at = [*before.get("rescheduled_at", [])]
    if resume.step:
        for name in edited_code(before, flags):
            code_changes.append({"step": resume.step, "name": name, "previous_sha256": before["code"][name]})
        if before.get("total_steps") != total_steps:
            rescheduled_at.append(resume.step)
    return {"code_changes": code_changes, "rescheduled_at": rescheduled_at}


def edited_code(record: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
    """List each FILE.py:NAME in `flags` whose file is not the one that the run was trained with."""
    recorded = record.get("code", {})
    return [name for name, sha256 in code_digests(flags).items() if recorded.get(name, sha256) != sha256]


def _comparable(flag: str, value: Any) -> Any:
    """Drop the folder of a FILE.py, which may have moved, and read an unset --load_in_4bit as off."""
    if flag == "load_in_4bit":
        return bool(value)
    references = naming_code({flag: value}).get(flag)
    return [identity(reference) for reference in references] if references else value
