"""Turn `--data` into a memory-mapped corpus. A prepared folder is opened; anything else is cached first."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from rainbow_padding.console import counted, say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.build import CorpusBuilder, Selection
from rainbow_padding.data.corpus.overlap import exact_overlap
from rainbow_padding.data.corpus.store import Corpus, read_manifest
from rainbow_padding.data.readers.sources import Source, local_files, open_source
from rainbow_padding.data.settings import DEFAULT_MAX_LENGTH, DataSettings
from rainbow_padding.data.tasks import maze, running_sum
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import PARTIAL_SUFFIX, cache_folder, digest, remove
from rainbow_padding.models.spec import ModelSpec

EMBEDDED_ROWS = 20_000
_CACHE_VERSION = 6
"""Raise this when the same input comes to give other rows."""


def check_sources(settings: DataSettings, flag: str = "--data") -> None:
    """Fail on a missing file or a folder without data. Nothing is fetched or tokenized."""
    for name in settings.data:
        local_files(name, settings.split, flag)


def check_max_length(settings: DataSettings, spec: ModelSpec) -> None:
    spec.check_fits(settings.max_length or 0, "--max_length", "Lower it.")


def needs_download(settings: DataSettings, spec: ModelSpec) -> bool:
    """Tell whether `load_corpus` may fetch anything."""
    if settings.data:
        return any(local_files(name, settings.split) is None for name in settings.data)
    folder = _authors_folder(spec)
    return folder is not None and not folder.exists()


def load_corpus(settings: DataSettings, spec: ModelSpec, test_prompts: Sequence[str] = ()) -> Corpus:
    """Return the rows to train on, less any that hold a test prompt. Of several processes, one does the work."""
    encoder = ChatEncoder(replace(spec, run={}))  # the rows decide on thinking, not an earlier run
    sources, max_length = open_sources(settings, encoder)
    corpus = None if test_prompts or settings.has_text_flags else _open_prepared(sources, max_length)
    is_prepared = corpus is not None
    if corpus is None:
        flags = asdict(replace(settings, data=(), max_length=max_length))
        # The encoder's fingerprint samples one chat, which two templates may write alike.
        tokens = asdict(spec.tokens) | {"template": spec.tokenizer.chat_template}
        key = [_CACHE_VERSION, flags, encoder.fingerprint, tokens, [source.identity for source in sources]]
        folder = cache_folder() / "corpora" / digest([*key, sorted(test_prompts)], 24)
        with _cache_lock(folder):
            if not folder.exists():
                for leftover in folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}"):
                    remove(leftover)  # left by a process that was killed
                keep = Selection(overlap=exact_overlap(test_prompts) if test_prompts else None)
                CorpusBuilder(sources, settings, encoder, max_length, keep).write(folder)
        corpus = Corpus(folder)
    names = ", ".join(source.name for source in sources)
    cut = f", {corpus.manifest.cut:,} of them cut short" if corpus.manifest.cut else ""
    drops = "" if is_prepared else corpus.manifest.describe_drops()
    say(f"Data: {counted(len(corpus), 'row')} from {names}{cut}.{drops}")
    corpus.manifest.report.show(", ".join(corpus.manifest.sources))
    return corpus


def open_sources(settings: DataSettings, encoder: ChatEncoder) -> tuple[list[Source], int]:
    """Return the sources, and --max_length or else the length that they were prepared for."""
    spec = encoder.spec
    check_sources(settings)
    check_max_length(settings, spec)
    sources = [open_source(name, settings.split) for name in settings.data] or [_default_source(spec)]
    lengths = [DEFAULT_MAX_LENGTH for source in sources if not source.prepared]
    for folder in (folder for source in sources for folder in source.prepared):
        manifest = read_manifest(folder)
        # Where the folder names no template, the fingerprint's sample chat is all that there is to compare.
        has_same_template = manifest.template in (None, digest(None), digest(spec.tokenizer.chat_template))
        require(
            manifest.tokenizer == encoder.fingerprint and has_same_template,
            f"{folder} was tokenized for another model, {manifest.model}, or with another chat template than "
            f"that of {spec.name}. Run `prepare` on the text with this model.",
        )
        lengths.append(manifest.max_length)
    return sources, settings.max_length or min(max(lengths), spec.context)


def _default_source(spec: ModelSpec) -> Source:
    """Return the embedded model's generated task, or the authors' corpus for LLaDA and Dream."""
    # The code that generates the rows keys the cache, so that a cached corpus costs no generating.
    if spec.embedded_task == maze.Maze.name:
        return Source("the maze task", rows=_solved_mazes(), version=[inspect.getsource(maze)])
    if spec.is_embedded:
        rows = ({"messages": chat} for chat in running_sum.training_chats(EMBEDDED_ROWS, seed=0))
        return Source(
            "the running-sum task", rows=rows, version=[inspect.getsource(running_sum), EMBEDDED_ROWS]
        )
    if not (folder := _authors_folder(spec)):
        raise UserError(f"{spec.name} has no corpus of its own. Give a file, a folder or a hub id as --data.")
    with _cache_lock(folder):
        if not folder.exists():
            _download(spec, folder)
    return open_source(str(folder), "train")


def _open_prepared(sources: Sequence[Source], max_length: int) -> Corpus | None:
    """Open a single prepared folder where it lies, unless its rows have to be cut further."""
    folder = Path(sources[0].name).expanduser()
    if len(sources) > 1 or sources[0].prepared != [folder]:
        return None
    corpus = Corpus(folder)
    corpus.max_length = max_length
    return corpus if corpus.lengths.max() <= max_length else None


def _solved_mazes() -> Iterator[dict[str, object]]:
    task = maze.Maze()
    for item in task.items("train"):
        yield {"messages": task.solved_chat(item)}


@contextmanager
def _cache_lock(entry: Path) -> Iterator[None]:
    """Let one process at a time work on a cache entry, while the others wait. The lock dies with its holder."""
    lock = FileLock(entry.with_name(f"{entry.name}.lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        held = lock.acquire(timeout=5)
    except Timeout:
        say(f"Waiting for another process that is writing {entry}.")
        held = lock.acquire()
    except OSError as error:
        raise UserError(f"The cache cannot be written ({error}). Point XDG_CACHE_HOME elsewhere.") from None
    with held:
        yield


def _authors_folder(spec: ModelSpec) -> Path | None:
    """Return where the authors' corpus is kept, if they published one for this model."""
    is_published = spec.model_type and spec.family.corpus_drive_id and not spec.is_embedded
    return cache_folder() / "drive" / spec.family.name if is_published else None


def _download(spec: ModelSpec, folder: Path) -> None:
    """Download the authors' corpus. `folder` gets its name only when every file is whole."""
    import gdown

    say(f"Downloading the authors' corpus from Google Drive into {folder.parent}.")
    partial = folder.with_name(f"{folder.name}{PARTIAL_SUFFIX}")
    drive_id = spec.family.corpus_drive_id
    try:
        # gdown renames a file when it is whole. With `resume` it skips those and continues the others.
        if not gdown.download_folder(id=drive_id, output=str(partial), resume=True, retries=3, timeout=60):
            raise gdown.DownloadError("the folder is empty")
    except (gdown.DownloadError, OSError) as error:
        raise UserError(
            f"Google Drive did not supply the authors' corpus: {in_brief(error)}\n"
            f"Run the same command to resume, or delete {partial} to start over. If the download quota "
            "is used up, which is common, rebuild the corpus from its sources:\n"
            f"  rainbow prepare --model_type={spec.model_type} --output_dir=corpus\n"
            "and train with --data=corpus."
        ) from None
    partial.rename(folder)
