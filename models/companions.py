"""Copy the files beside a model's weights to a model that is made from it."""

import shutil
from pathlib import Path

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError
from rainbow_padding.models.sources import fetch
from rainbow_padding.models.spec import ModelSpec
from rainbow_padding.models.tokenizer import TOKENIZER_FILES

# The base's own code is copied for those who load it with transformers. It is never run here.
COMPANIONS = ("config.json", "generation_config.json", "chat_template.*", "LICENSE*", "*.py")
TOKENIZER_COMPANIONS = ("tokenizer*", *TOKENIZER_FILES)


def copy_companions(spec: ModelSpec, folder: Path) -> None:
    patterns = COMPANIONS if spec.tokenizer_source.has_vocabulary else COMPANIONS + TOKENIZER_COMPANIONS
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
