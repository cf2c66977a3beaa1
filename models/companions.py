"""Start the folder of a model that is made from another, with the files that lie beside its weights."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, locked, remove, require_vacant
from rainbow_padding.models.sources import fetch
from rainbow_padding.models.spec import ModelSpec
from rainbow_padding.models.tokenizer import TOKENIZER_FILES

# The base's own code is copied for those who load it with transformers. It is never run here.
COMPANIONS = ("config.json", "generation_config.json", "*.py")
TOKENIZER_COMPANIONS = ("tokenizer*", *TOKENIZER_FILES)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target` once it is whole. Until then it is absent, so its lock lies beside it."""
    require_vacant(target)
    lock = target.resolve().with_name(f".{target.resolve().name}.0{PARTIAL_SUFFIX}")
    with locked(lock):
        try:
            with atomic(target) as scratch:
                scratch.mkdir()
                yield scratch
        finally:
            remove(lock)


def copy_companions(spec: ModelSpec, folder: Path, names: tuple[str, ...] = COMPANIONS) -> None:
    """Copy the base's licence, template and tokenizer, and the files that match `names`."""
    tokenizer = () if spec.tokenizer_source.has_vocabulary else TOKENIZER_COMPANIONS
    patterns = ("LICENSE*", "chat_template.*", *tokenizer, *names)
    try:
        source = fetch(spec.source, patterns, "--model_path")
    except UserError:
        source = spec.folder
        warn(
            f"The hub cannot be reached, so the new model has only those of {spec.source}'s licence and *.py files "
            "that are cached. `rainbow` needs neither, but transformers needs the code: copy it in later."
        )
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
