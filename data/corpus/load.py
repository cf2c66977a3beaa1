"""Turn `--data` into a memory-mapped corpus. A prepared folder is opened; anything else is cached first."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from rainbow_padding.console import counted, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.build import Pipeline, Selection, describe_drops, report_reading
from rainbow_padding.data.corpus.store import Corpus, read_manifest
from rainbow_padding.data.readers.sources import Source, local_files, open_source, rows_source
from rainbow_padding.data.settings import DEFAULT_MAX_LENGTH, DataSettings
from rainbow_padding.data.tasks import maze, running_sum
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import cache_folder, digest
from rainbow_padding.models.families import Family
from rainbow_padding.models.spec import ModelSpec

EMBEDDED_ROWS = 20_000
READING_RULE = "data_read_whole"
"""A run that began without this rule resumes on the rows that release 0.1.0 made of its data."""
_CACHE_VERSION, _LEGACY_CACHE_VERSION = 4, 2
"""Raise the first when the same input comes to give other rows."""


def check_sources(settings: DataSettings) -> None:
    """Fail on a missing file or a folder without data. Nothing is fetched or tokenized."""
    for name in settings.data:
        local_files(name, settings.split)


def check_max_length(settings: DataSettings, spec: ModelSpec) -> None:
    spec.check_fits(settings.max_length or 0, "--max_length", "Lower it.")


def needs_download(settings: DataSettings, spec: ModelSpec) -> bool:
    """Whether `load_corpus` may fetch anything."""
    if settings.data:
        return any(local_files(name, settings.split) is None for name in settings.data)
    has_corpus = spec.model_type and not spec.is_embedded and spec.family.corpus_drive_id
    return bool(has_corpus) and not drive_copy(spec.family).exists()


def load_corpus(settings: DataSettings, spec: ModelSpec, rules: Collection[str] = (READING_RULE,)) -> Corpus:
    """The rows to train on. Of several processes that call it at once, one does the work."""
    check_sources(settings)
    check_max_length(settings, spec)
    encoder, legacy = ChatEncoder(spec), READING_RULE not in rules
    sources = [open_source(name, settings.split, legacy=legacy) for name in settings.data]
    sources = sources or [default_source(spec)]
    max_length = resolve_max_length(settings, spec, encoder, sources)
    corpus = _open_prepared(sources, max_length)
    if corpus is None:
        flags = asdict(replace(settings, data=(), max_length=max_length))
        # The encoder's fingerprint samples one chat, which two templates may write alike.
        tokens = asdict(spec.tokens) | {"template": spec.tokenizer.chat_template}
        if legacy:  # under that release's key, so that its cache still serves
            del tokens["more_stops"], tokens["template"]
            newer = flags.pop("reasoning"), flags.pop("ignore_columns")
            require(  # a dry run reads the data before it compares flags, and would spoil that cache
                newer == ("keep", ()),
                "--reasoning and --ignore_columns are newer than this run. Leave them out.",
            )
        version = _LEGACY_CACHE_VERSION if legacy else _CACHE_VERSION
        key = [version, flags, encoder.fingerprint, tokens, [s.identity for s in sources]]
        folder = cache_folder() / "corpora" / digest(key, 24)
        with locked(folder):
            if not folder.exists():
                Pipeline(settings, spec, encoder, max_length, Selection(), legacy=legacy).write(
                    sources, folder
                )
        corpus = Corpus(folder)
    elif unheeded := settings.flags_for_text():
        warn(f"{' and '.join(unheeded)} cannot change a prepared folder. Give the flag to `prepare`.")
    names = ", ".join(source.name for source in sources)
    cut = f", {corpus.manifest['cut']:,} of them cut short" if corpus.manifest["cut"] else ""
    say(f"Data: {counted(len(corpus), 'row')} from {names}{cut}.")
    if corpus.folder not in sources[0].prepared:
        for line in describe_drops(corpus.manifest):
            say(line)
    if legacy:
        say("The run began under release 0.1.0, so its data is read as it was then.")
    else:
        report_reading(corpus.manifest)
    return corpus


def default_source(spec: ModelSpec) -> Source:
    """The embedded model's generated task, or the authors' corpus for LLaDA and Dream."""
    if spec.own_task == maze.Maze.name:
        return rows_source("the maze task", [inspect.getsource(maze)], _solved_mazes)
    if spec.is_embedded:
        recipe = [inspect.getsource(running_sum), EMBEDDED_ROWS]  # keys the cache without generating a row
        return rows_source("the running-sum task", recipe, _embedded_rows)
    require(
        spec.model_type and spec.family.corpus_drive_id,
        f"{spec.name} has no corpus of its own. Give a file, a folder or a hub id as --data.",
    )
    folder = fetch_authors_corpus(spec.family, str(spec.model_type))
    return open_source(str(folder), "train")


def resolve_max_length(
    settings: DataSettings, spec: ModelSpec, encoder: ChatEncoder, sources: Sequence[Source]
) -> int:
    """The flag, or else the length that the data was prepared for. Refuses another model's prepared data."""
    lengths = [DEFAULT_MAX_LENGTH for source in sources if not source.prepared]
    for folder in (folder for source in sources for folder in source.prepared):
        manifest = read_manifest(folder)
        require(
            manifest["tokenizer"] == encoder.fingerprint,
            f"{folder} was tokenized for another model, {manifest['model']}, whose tokenizer or template "
            f"is not that of {spec.name}. Run `prepare` on the text with this model.",
        )
        if manifest.get("template") not in (None, digest(spec.tokenizer.chat_template)):
            warn(
                f"{folder} was prepared with another chat template. The two write a plain chat alike, but may "
                "differ on others, such as one with a system turn. `prepare` on the text avoids the doubt."
            )
        lengths.append(manifest["max_length"])
    return settings.max_length or min(max(lengths), spec.context)


def _open_prepared(sources: Sequence[Source], max_length: int) -> Corpus | None:
    """A single prepared folder is used where it lies, unless its rows have to be cut further."""
    source = sources[0]
    if len(sources) > 1 or [f.resolve() for f in source.prepared] != [
        Path(source.name).expanduser().resolve()
    ]:
        return None
    corpus = Corpus(source.prepared[0])
    corpus.max_length = max_length
    return corpus if corpus.lengths.max() <= max_length else None


def _embedded_rows() -> Iterator[dict[str, object]]:
    return ({"messages": chat} for chat in running_sum.training_chats(EMBEDDED_ROWS, seed=0))


def _solved_mazes() -> Iterator[dict[str, object]]:
    task = maze.Maze(TaskSettings(task=maze.Maze.name))
    return ({"messages": task.solved_chat(item)} for item in task.items("train"))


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
