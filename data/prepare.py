"""`prepare`: tokenize once, report what was kept, and leave a folder that training memory-maps.

The paper's corpus is rebuilt by its recipe, but the authors' own draw cannot be repeated row for row.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from rainbow_padding.console import is_first_process, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus import check_max_length, check_sources, default_source, resolve_max_length
from rainbow_padding.data.overlap import Overlap, check_benchmarks
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.pipeline import Pipeline, Selection
from rainbow_padding.data.preview import show_counts, show_lengths, show_rows
from rainbow_padding.data.settings import PrepareSettings
from rainbow_padding.data.sources import open_source
from rainbow_padding.data.store import Corpus
from rainbow_padding.errors import require
from rainbow_padding.files import is_vacant
from rainbow_padding.models.spec import read_spec

PAPER_SOURCES = ("allenai/tulu-3-sft-mixture", "HuggingFaceTB/smoltalk:all")
PAPER_MAX_MESSAGES, PAPER_DROP_OVER, PAPER_SAMPLE = 2, 4096, 500_000


def run(settings: PrepareSettings) -> None:
    if not is_first_process():
        return
    output = settings.output_dir and settings.output_dir.expanduser()
    require(
        not output or is_vacant(output),
        f"--output_dir {output} already exists. Choose a new folder, or delete that one.",
    )
    check_sources(settings.data)
    check_benchmarks(settings.decontaminate)
    spec = read_spec(settings.model)
    spec.announce()
    if not settings.data.data and spec.model_type != "tiny_base":
        settings = _paper_recipe(settings)
    encoder, padding = ChatEncoder(spec), Padding.for_model(spec, settings.padding)
    data = settings.data
    check_max_length(data, spec)
    keep = Selection(
        max_messages=settings.max_messages,
        drop_over=settings.drop_over,
        overlap=Overlap(settings.decontaminate) if settings.decontaminate else None,
        unique=not settings.keep_duplicates,
        sample=settings.sample,
        seed=settings.seed,
    )
    sources = [open_source(name, data.split) for name in data.data] or [default_source(spec)]
    max_length = resolve_max_length(data, spec, encoder, sources)

    with tempfile.TemporaryDirectory() as scratch:
        folder = output or Path(scratch) / "corpus"
        Pipeline(data, spec, encoder, max_length, keep).write(sources, folder)
        corpus, collator = Corpus(folder), PaddingCollator(padding, max_length=max_length)
        show_counts(corpus)
        show_lengths(corpus, collator)
        show_rows(corpus, encoder, collator, settings.preview)
    if settings.sample and len(corpus) < settings.sample:
        warn(f"--sample is {settings.sample:,}, but only {len(corpus):,} rows were left to draw from.")
    if output:
        say(f"\nWrote {output}. Give it to `sft` as --data, with the same model.")
    else:
        say("\nNothing was written. Add --output_dir to keep the rows.")


def _paper_recipe(settings: PrepareSettings) -> PrepareSettings:
    require(settings.output_dir, "Rebuilding the paper's corpus is long work. Add --output_dir to keep it.")
    say(f"No --data: rebuilding the paper's corpus from {' and '.join(PAPER_SOURCES)}.")
    return replace(
        settings,
        data=replace(settings.data, data=PAPER_SOURCES, skip_broken=True),
        max_messages=settings.max_messages or PAPER_MAX_MESSAGES,
        drop_over=settings.drop_over or PAPER_DROP_OVER,
        sample=settings.sample or PAPER_SAMPLE,
    )
