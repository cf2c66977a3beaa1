"""Files: writes that either finish or leave nothing behind, versioned JSON, and telling versions apart."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rainbow_padding.errors import UserError, require

PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` once it is whole and on disk.

    A file replaces an older file. A folder replaces only an empty one.
    """
    if target.exists() and not (target.is_file() or target.is_dir()):  # a pipe or a device
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        for path in (scratch, *scratch.rglob("*")):
            _flush(path)
        scratch.replace(target)
        _flush(target.parent)
    finally:
        remove(scratch)


def require_replaceable(output: Path, job: object) -> None:
    """Refuse an --output that holds anything but what `replacing` wrote there for the same `job`, a JSON value."""
    if output.is_file() and output.stat().st_size:
        receipt = _receipt(output)
        require(
            receipt.exists() and digest([job, checksum(output)]) in receipt.read_text(errors="replace"),
            f"--output {output} holds something other than this command's earlier output. "
            "Choose another --output, or delete the file.",
        )


@contextmanager
def replacing(output: Path, job: object) -> Iterator[Path]:
    """Do as `atomic` does for an --output, and leave a hidden receipt by which the same `job` may replace it."""
    with atomic(output) as scratch:
        yield scratch
        if scratch.is_file():  # not a pipe or a device
            require_replaceable(output, job)  # another command may have written it meanwhile
            # A kill can leave either version, so the receipt names both.
            versions = [digest([job, checksum(path)]) for path in (scratch, output) if path.exists()]
            write_json(_receipt(output), versions)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create an output folder and keep other commands out of it. Only one process of a job may call this."""
    require_writable(folder, "--output_dir")
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Stop it, or change --output_dir.") from None
    with lock:
        yield


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def read_json(path: Path, *, format_version: int | None = None) -> dict[str, Any]:
    """Read a JSON object. With `format_version`, refuse a file that a later release wrote."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    version = value.get("format_version")
    require(
        format_version is None or (isinstance(version, int) and version <= format_version),
        f"{path} has format version {version}, and this release reads up to {format_version}. "
        "Upgrade rainbow-padding.",
    )
    return value


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rainbow_padding"


def require_vacant(folder: Path) -> None:
    """Refuse an --output_dir where `atomic` cannot put a folder."""
    is_vacant = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_vacant, f"{folder} exists and is not an empty folder. Choose another --output_dir.")


def require_writable(folder: Path, flag: str) -> None:
    """Create a folder and try a file in it, so that a bad path shows before the work that it would lose."""
    require(not folder.is_file(), f"{flag} {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def digest(value: object, length: int = 16) -> str:
    """Return a short name for a text, or for any other value as JSON. Stored files depend on it."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths so that part-2 comes before part-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def _receipt(output: Path) -> Path:
    return output.resolve().with_name(f".{output.resolve().name}.receipt")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
