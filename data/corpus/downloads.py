"""The cache, and the authors' pre-tokenized corpus on Google Drive."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rainbow_padding.console import say
from rainbow_padding.errors import UserError, in_brief
from rainbow_padding.files import cache_folder
from rainbow_padding.models.families import Family


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Let one process at a time work on a cache entry. The lock dies with its holder."""
    lock = FileLock(target.with_name(f"{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=5)
        except Timeout:
            say(f"Waiting for another process that is writing {target}.")
            lock.acquire()
    except OSError as error:
        raise UserError(
            f"The cache cannot be written ({error}). Set XDG_CACHE_HOME to another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def drive_copy(family: Family) -> Path:
    return cache_folder() / "drive" / family.name


def fetch_authors_corpus(family: Family, model_type: str) -> Path:
    """Download a family's folder once. It gets its final name only when every file is whole."""
    target = drive_copy(family)
    with locked(target):
        if not target.exists():
            partial = target.with_name(f"{target.name}.partial")
            _download(str(family.corpus_drive_id), partial, model_type)
            partial.rename(target)
    return target


def _download(folder_id: str, partial: Path, model_type: str) -> None:
    import gdown

    say(f"Downloading the authors' corpus from Google Drive into {partial.parent}.")
    try:
        # gdown renames a file when it is whole. With `resume` it skips those and continues the others.
        if not gdown.download_folder(id=folder_id, output=str(partial), resume=True, retries=3, timeout=60):
            raise gdown.DownloadError("the folder is empty")
    except (gdown.DownloadError, OSError) as error:
        raise UserError(
            f"Google Drive did not supply the authors' corpus: {in_brief(error)}\n"
            f"Run the same command to resume, or delete {partial} to start over. If the download quota "
            "is used up, which is common, rebuild the corpus from its sources:\n"
            f"  rainbow prepare --model_type={model_type} --output_dir=corpus\n"
            "and train with --data=corpus."
        ) from None
