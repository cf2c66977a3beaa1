"""`prepare` tokenizes once, reports what was kept, and leaves a folder that training memory-maps.

The paper's corpus is rebuilt by its recipe, but the authors' own draw cannot be repeated row for row.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.text import Text

from rainbow_padding.commands.settings import PrepareSettings
from rainbow_padding.console import RAINBOW, console, counted, is_first_process, printable, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus.build import CorpusBuilder, Selection
from rainbow_padding.data.corpus.load import check_sources, open_sources
from rainbow_padding.data.corpus.overlap import Overlap, check_benchmarks
from rainbow_padding.data.corpus.store import Corpus, Manifest
from rainbow_padding.data.padding import PAPER_PAD_NUM, Padding
from rainbow_padding.errors import require
from rainbow_padding.files import PARTIAL_SUFFIX, locked, remove, require_vacant
from rainbow_padding.models.spec import read_spec

PAPER_SOURCES = ("allenai/tulu-3-sft-mixture", "HuggingFaceTB/smoltalk:all")
PAPER_MAX_MESSAGES = 2
PAPER_DROP_OVER = 4096
PAPER_SAMPLE = 500_000
_BAR_WIDTH = 30
_TAIL_SHOWN = 16


def run(settings: PrepareSettings) -> None:
    if not is_first_process():
        return
    check_sources(settings.data)
    check_benchmarks(settings.decontaminate)
    output = settings.output_dir and settings.output_dir.expanduser()
    with _staging(output) as folder:
        _prepare(settings, folder)
    if output:
        say(f"\nWrote {output}. Give it to `sft` as --data, with the same model.")
    else:
        say("\nNothing was written. Add --output_dir to keep the rows.")


@contextmanager
def _staging(output: Path | None) -> Iterator[Path]:
    """Yield where to build the corpus. It then becomes `output`, or with no output is deleted."""
    if output is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch) / "corpus"
        return
    require_vacant(output)
    output = output.resolve()
    staging = output.with_name(f".{output.name}.0{PARTIAL_SUFFIX}")  # messages show this name as `output`
    with locked(staging):
        try:
            require_vacant(output)  # another `prepare` may have finished just before
            remove(staging / "corpus")  # a killed one may have left it
            yield staging / "corpus"
            (staging / "corpus").replace(output)
        finally:
            remove(staging)


def _prepare(settings: PrepareSettings, folder: Path) -> None:
    spec = read_spec(settings.model)
    spec.announce()
    if not settings.data.data and not spec.is_embedded:
        settings = _paper_recipe(settings)
    # Only the preview has pads, so a model that lacks ids for them is shown with <eos> alone.
    pad_num = PAPER_PAD_NUM if len(spec.tokens.free) >= PAPER_PAD_NUM else 0
    padding = Padding.for_model(spec, settings.padding, pad_num)
    encoder = ChatEncoder(replace(spec, run={}))  # the rows decide on thinking, not an earlier run
    sources, max_length = open_sources(settings.data, encoder)
    keep = Selection(
        max_messages=settings.max_messages,
        drop_over=settings.drop_over,
        overlap=Overlap(settings.decontaminate) if settings.decontaminate else None,
        unique=not settings.keep_duplicates,
        sample=settings.sample,
        seed=settings.seed,
    )
    CorpusBuilder(sources, settings.data, encoder, max_length, keep).write(folder)

    corpus = Corpus(folder)
    collator = PaddingCollator(padding, max_length, group_size=spec.family.group_size)
    show_counts(corpus.manifest)
    show_lengths(corpus, collator)
    show_rows(corpus, encoder, collator, settings.preview)
    if settings.sample and len(corpus) < settings.sample:
        warn(f"--sample is {settings.sample:,}, but only {len(corpus):,} rows were left to draw from.")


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


def show_counts(manifest: Manifest) -> None:
    extra = f", and made {manifest.extra_turns:,} more of their earlier turns" if manifest.extra_turns else ""
    dropped = sum(manifest.dropped.values())
    kept = f"Kept {manifest.rows:,}, dropped {dropped:,}.{manifest.describe_drops()}"
    say(f"Read {counted(manifest.read, 'row')}{extra}. {kept}")
    if manifest.cut:
        say(f"  Cut short, and so given no <eos>: {manifest.cut:,} (--max_length is {manifest.max_length}).")
    manifest.report.show(", ".join(manifest.sources))


def show_lengths(corpus: Corpus, collator: PaddingCollator) -> None:
    answers = corpus.lengths - corpus.prompt_lengths
    low, median, high = np.percentile(answers, [5, 50, 95], method="nearest")
    say(
        f"\nAnswer length in tokens: shortest {answers.min()}, 5% {low}, median {median}, 95% {high}, "
        f"longest {answers.max()}, mean {answers.mean():.1f}."
    )
    counts = np.bincount(np.log2(answers).astype(int))
    for power, count in enumerate(counts):
        if count:
            bar = "#" * math.ceil(_BAR_WIDTH * count / counts.max())
            say(f"  {2**power:>5} to {2 ** (power + 1) - 1:<5} {count:>9,} {bar}")
    paper, fixed = (padding_share(corpus, replace(collator, canvas=canvas)) for canvas in ("paper", "fixed"))
    say(f"Share of trained tokens that are padding: {paper:.1%} with --canvas paper, {fixed:.1%} with fixed.")


def padding_share(corpus: Corpus, collator: PaddingCollator) -> float:
    """Return <eos> and pads as a share of the tokens after the prompts, in one shuffled epoch."""
    order = np.random.default_rng(0).permutation(len(corpus))
    slots = sum(collator.widths(corpus.lengths[order].tolist(), corpus.prompt_lengths[order].tolist()))
    return float((slots - corpus.lengths.sum()) / (slots - corpus.prompt_lengths.sum()))


def show_rows(corpus: Corpus, encoder: ChatEncoder, collator: PaddingCollator, count: int) -> None:
    """Print the first rows as the collator lays them out. Only a long tail is abridged."""
    whole_groups = math.ceil(count / collator.group_size) * collator.group_size
    rows = corpus.rows(range(min(whole_groups, len(corpus))))
    if not rows:
        return
    batch = collator(rows)
    padding = collator.padding
    marks = {pad: (f"<pad_{k}>", RAINBOW[k % len(RAINBOW)]) for k, pad in enumerate(padding.pad_ids)}
    marks[padding.eos] = ("<eos>", "bold reverse")
    for index, row in enumerate(rows[:count]):
        ids = batch["input_ids"][index][batch["attention_mask"][index].bool()].tolist()
        start = row["prompt_length"]
        end = len(row["input_ids"])
        tail = ids[end:]
        say(f"\nRow {index + 1}: {start} tokens of prompt, {end - start} of answer, {len(tail)} of padding")
        text = Text.assemble(
            (printable(encoder.decode(ids[:start], keep_special=True)), "dim"),
            (printable(encoder.decode(ids[start:end], keep_special=True)), "bold cyan"),
            *(marks[token] for token in tail[:_TAIL_SHOWN]),
            f" and {len(tail) - _TAIL_SHOWN} more" if len(tail) > _TAIL_SHOWN else "",
        )
        console().print(text, soft_wrap=True)
