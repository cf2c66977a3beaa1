"""Turn a folder name or a hub id into local files."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from rainbow_padding.errors import UserError, require

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
HUB_ERRORS = (OSError, ValueError, httpx.HTTPError)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch(source: str, patterns: Sequence[str], flag: str) -> Path:
    """The folder that holds `source`'s files. Of a hub id, only those matching `patterns` are fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{flag} {source} is a file. Give the folder that holds it.")
    require(_HUB_ID.fullmatch(source), f"{flag} {source}: there is no such folder.")
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except HUB_ERRORS as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UserError(
            f"{flag} {source} is not a folder here, and the Hugging Face hub did not supply it "
            f"({reason})\nCheck the name, the network and `hf auth login`, "
            f"or download it elsewhere and give its folder as {flag}."
        ) from None
