"""Failures that a user can fix, and how they are explained."""

import errno
import re

_SCRATCH = re.compile(r"(?<![^/\s])\.([^/]+?)\.\d+\.partial\b")
"""This is the hidden name under which `files.atomic` writes."""
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")
_NO_ROOM = re.compile("no space left on device|disk quota exceeded|file too large")
_NCCL = re.compile(r"nccl ?\w*error|nccl communicator|nccl timeout")
_LOST_PEER = re.compile("closed by peer|connection reset by peer|broken pipe|remote process exited")


class UserError(ValueError):
    """The input is bad. The command line prints the message, which names the cause and the fix, and exits with 2."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def require_at_least(minimum: float, **flags: float | None) -> None:
    """Check numeric flags by name. Unset flags pass; NaN and infinity do not."""
    for name, value in flags.items():
        in_range = value is None or minimum <= value < float("inf")
        require(in_range, f"--{name} must be at least {minimum} and finite, not {value}.")


def in_brief(error: BaseException) -> str:
    """Return a library's message on one line, to quote in one of ours."""
    return " ".join(str(error).split())[:300]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error).lower()))


def explain(error: Exception) -> str | None:
    """Return the message for a failure that a user can fix, or None for a bug, which keeps its traceback."""
    if isinstance(error, UserError):
        return _SCRATCH.sub(r"\1", str(error))
    text = str(error).lower()
    if isinstance(error, RuntimeError) and _NCCL.search(text):
        cause = " ".join(str(error).rpartition("Last error:")[2].split()) or " ".join(str(error).split())
        fix = "Run with NCCL_DEBUG=INFO to see why, and check the other processes' output and any firewall."
        if "/dev/shm" in text or "shared memory" in text:
            fix = "Give it more shared memory: in Docker, --shm-size=16g. NCCL_DEBUG=INFO shows more."
        return f"NCCL, which connects the GPUs, failed: {cause}\n{fix}"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _NO_ROOM.search(text):
        return (
            "The disk is full, or a quota or size limit was reached. "
            "What was saved before is intact: free some space, then resume or run again."
        )
    if isinstance(error, OSError) and error.filename:
        return _SCRATCH.sub(r"\1", f"{error.filename}: {error.strerror}.")
    if isinstance(error, RuntimeError) and "determine home directory" in text:
        return "A path starts with ~ and a name that is no user's. For your own home, write ~/."
    if is_out_of_memory(error):
        return (
            "Out of memory. Lower --batch_size (in `rl`, --decode_batch_size too) or add "
            "--gradient_checkpointing: at equal --rows_per_step, results do not change. Or use --dtype "
            "bfloat16, --load_in_4bit, or a lower --max_length or --gen_length. In training, --dry_run "
            "estimates what a choice needs."
        )
    if isinstance(error, RuntimeError) and _LOST_PEER.search(text):
        return (
            "Another process of this job has stopped, and its output says why. "
            "What was saved before is intact: resume or run again."
        )
    return None
