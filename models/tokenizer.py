"""Read a model's tokenizer and chat template from its base, or from an adapter or a flag that overrides the base's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import transformers
from transformers import AddedToken, PreTrainedTokenizerBase

from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import read_json, write_json
from rainbow_padding.models.families import Family
from rainbow_padding.models.settings import is_template_text

CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model")
TOKENIZER_FILES = (*VOCABULARY_FILES, CONFIG_FILE, "added_tokens.json", "special_tokens_map.json")
_MAX_UNMERGED_TOKENS = 256 + 64
"""No merge makes the bytes, or the few tokens that were written in by hand."""
_SPARE_ROW = "<|spare_row_"
"""An export's tokenizer has tokens that start like this, for pads that were rows with no token."""

PLAIN_TEMPLATE = (
    "{{ cls_token or bos_token or '' }}"
    "{% for m in messages %}{{ m['role'] | capitalize }}: {{ m['content'] | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
"""Models that have no template get this one. It avoids [SEP], which is a masked LM's <eos>."""


class Template(NamedTuple):
    text: str
    origin: str


@dataclass(frozen=True)
class TokenizerSource:
    """This says where a tokenizer and its template came from."""

    template_origin: str = "the model's files"
    """Messages name the template's source in these words."""
    overrides: Mapping[str, bytes] = field(default_factory=dict)
    """This holds the contents of each file that overrides the base's, by name, since the originals may go."""

    @property
    def has_vocabulary(self) -> bool:
        return _has_vocabulary(self.overrides)

    def save(self, folder: Path) -> None:
        """Write the overriding files. Beside an adapter, they let it load with no flags."""
        for name, contents in self.overrides.items():
            (folder / name).write_bytes(contents)


def choose_tokenizer(
    base: Path, overriding: Sequence[Path], chat_template: str | None, family: Family
) -> tuple[PreTrainedTokenizerBase, TokenizerSource]:
    """Each folder overrides those before it, as far as it has files. `chat_template` overrides them all."""
    files: dict[str, bytes] = {}
    for folder in overriding:
        if newer := _read_files(folder):
            files = newer if _has_vocabulary(newer) else (files or _read_files(base)) | newer
    if files and files == _read_files(base):
        files = {}
    if files:
        with TemporaryDirectory() as scratch:
            config = (base / "config.json").read_bytes()  # AutoTokenizer may take its class from there
            TokenizerSource(overrides=files | {"config.json": config}).save(Path(scratch))
            tokenizer = read_tokenizer(Path(scratch), family, [base, *overriding])
    else:
        tokenizer = read_tokenizer(base, family)

    stored = filter(None, map(_template_in, reversed(overriding)))
    given = _given_template(chat_template) if chat_template else next(stored, None)
    base_template = None if given and files else _template_in(base)
    if given and given.text != (base_template and base_template.text):
        _check_shows_messages(tokenizer, given)
        files[TEMPLATE_FILE] = given.text.encode()
    template = given or base_template
    tokenizer.chat_template = template.text if template else None
    return tokenizer, TokenizerSource(template.origin if template else str(base), files)


def write_template(folder: Path, template: str) -> None:
    """Write it to its file, and to the config: the published code needs transformers 4.46, which reads only that."""
    (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")
    with editing_json(folder / CONFIG_FILE) as config:
        config["chat_template"] = template


def make_special(folder: Path, tokenizer: Any, ids: Collection[int]) -> None:
    """Make these ids special tokens in the files of `tokenizer`. Saving it would lock out transformers 4."""
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    spare = range(max(names) + 1, max(ids, default=0) + 1)  # a tokenizer's ids can have no gaps
    tokens = {i: names.get(i, f"{_SPARE_ROW}{i}|>") for i in sorted({*ids, *spare})}
    entries = {i: AddedToken(token, special=True).__getstate__() for i, token in tokens.items()}
    with editing_json(folder / CONFIG_FILE) as config:
        is_new = isinstance(config.get("extra_special_tokens"), list)  # transformers 5 renamed the list
        key = "extra_special_tokens" if is_new else "additional_special_tokens"
        config[key] = [*dict.fromkeys([*tokenizer.extra_special_tokens, *tokens.values()])]
        config.get("added_tokens_decoder", {}).update({str(i): entry for i, entry in entries.items()})
    if (folder / "tokenizer.json").exists():
        with editing_json(folder / "tokenizer.json") as stored:
            added = {entry["id"]: entry for entry in stored["added_tokens"]} | entries
            stored["added_tokens"] = [{"id": i, **added[i]} for i in sorted(added)]


def trained_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Return the vocabulary less the tokens that `make_special` added, so that an export has that of its base."""
    return {token: i for token, i in tokenizer.get_vocab().items() if not token.startswith(_SPARE_ROW)}


@contextmanager
def editing_json(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the contents of a JSON file, which need not exist yet, and write them back."""
    stored = read_json(path) if path.exists() else {}
    yield stored
    write_json(path, stored)


def tokenizer_files(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))
    return {path.name: path for path in sorted(paths) if path.is_file()}


def _read_files(folder: Path) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in tokenizer_files(folder).items()}


def _has_vocabulary(files: Mapping[str, object]) -> bool:
    return any(fnmatch(name, pattern) for name in files for pattern in VOCABULARY_FILES)


def read_tokenizer(folder: Path, family: Family, origins: Sequence[Path] = ()) -> PreTrainedTokenizerBase:
    """Load the tokenizer in `folder`. If that holds copies, messages name the files in `origins` instead."""
    require(
        _has_vocabulary(tokenizer_files(folder)),
        f"{[*origins, folder][0]} has no tokenizer files. Give the folder or hub id that has them as --tokenizer_path.",
    )
    loader = getattr(transformers, family.tokenizer_class)
    paths = {name: path for origin in origins or [folder] for name, path in tokenizer_files(origin).items()}
    paths = {name: path for name, path in paths.items() if (folder / name).exists()}
    listed = ", ".join(map(str, paths.values()))
    fix = "Copy them again from the model's source, or give others with --tokenizer_path."
    try:
        tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(folder, trust_remote_code=False)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        for path in paths.values():
            if path.suffix == ".json":
                read_json(path)  # names the one that is cut short
        raise UserError(f"The tokenizer files cannot be read ({in_brief(error)}): {listed}. {fix}") from None
    words = len(tokenizer) - len(tokenizer.added_tokens_decoder)
    require(words > 1, f"The tokenizer files hold no vocabulary: {listed}. {fix}")
    if "merges.txt" in paths and "tokenizer.json" not in paths and not family.is_masked_lm:
        # Cut at the end of a line it still loads, and text is then split into other tokens.
        merges = len((folder / "merges.txt").read_bytes().splitlines())
        require(
            merges + _MAX_UNMERGED_TOKENS >= words,
            f"{paths['merges.txt']} is cut short: it has {merges:,} lines for {words:,} tokens. {fix}",
        )
    return tokenizer


def _given_template(given: str) -> Template:
    if is_template_text(given):
        return Template(PLAIN_TEMPLATE if given == "plain" else given, "the command line")
    path = Path(given).expanduser()
    require(
        path.exists(),
        f"--chat_template {given}: there is no such file. Give a Jinja file, a model's folder or the text itself.",
    )
    template = _template_in(path) if path.is_dir() else Template(_read_template(path), given)
    if not (template and template.text):
        raise UserError(f"--chat_template {given} holds no template.")
    return template


def _template_in(folder: Path) -> Template | None:
    for path in (folder / name for name in (TEMPLATE_FILE, "chat_template.json", CONFIG_FILE)):
        if path.is_file() and (text := _read_template(path)):
            return Template(text, str(path))
    return None


def _read_template(path: Path) -> str:
    if path.suffix != ".json":
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as that.") from None
    template: Any = read_json(path).get("chat_template") or ""
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    require(
        isinstance(template, str),
        f"The chat_template of {path} is no text, and has no default. Give one with --chat_template.",
    )
    return str(template)


def _check_shows_messages(tokenizer: Any, template: Template) -> None:
    """Refuse a template that drops the message. Jinja writes nothing for another library's key for the content."""
    probe = "1729"
    rendered = probe
    with suppress(Exception):  # it may refuse this chat and accept the user's
        chat = [{"role": "user", "content": probe}]
        rendered = tokenizer.apply_chat_template(chat, chat_template=template.text, tokenize=False)
    require(
        probe in rendered,
        f"The chat template of {template.origin} leaves out the user's message. "
        "It must write the `content` of each of `messages`.",
    )
