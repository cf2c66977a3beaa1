"""`prepare`: tokenize once, report what was kept, and leave a folder that training memory-maps.

The paper's corpus is rebuilt by its recipe, but the authors' own draw cannot be repeated row for row.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from rich.text import Text

from rainbow_padding.commands.settings import PrepareSettings
from rainbow_padding.console import RAINBOW, console, counted, is_first_process, printable, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus.build import Pipeline, Selection, describe_drops, report_reading
from rainbow_padding.data.corpus.load import (
    check_max_length,
    check_sources,
    default_source,
    resolve_max_length,
)
from rainbow_padding.data.corpus.overlap import Overlap, check_benchmarks
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import PAPER_PAD_NUM, Padding
from rainbow_padding.data.readers.sources import open_source
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import is_vacant
from rainbow_padding.models.spec import read_spec

PAPER_SOURCES = ("allenai/tulu-3-sft-mixture", "HuggingFaceTB/smoltalk:all")
PAPER_MAX_MESSAGES, PAPER_DROP_OVER, PAPER_SAMPLE = 2, 4096, 500_000


def run(settings: PrepareSettings) -> None:
    if not is_first_process():
        return
    output = settings.output_dir and settings.output_dir.expanduser()
    with _claim(output) if output else nullcontext():
        _prepare(settings, output)


@contextmanager
def _claim(output: Path) -> Iterator[None]:
    """Keep a second `prepare` from the same folder. The lock dies with its holder."""
    taken = f"--output_dir {output} already exists. Choose a new folder, or delete that one."
    require(is_vacant(output), taken)
    target = output.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another `prepare` is writing {output}. Wait for it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise UserError(f"--output_dir {output} cannot be written: {error.strerror}.") from None
    try:
        require(is_vacant(output), taken)  # another may have finished just now
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _prepare(settings: PrepareSettings, output: Path | None) -> None:
    check_sources(settings.data)
    check_benchmarks(settings.decontaminate)
    spec = read_spec(settings.model)
    spec.announce()
    if not settings.data.data and not spec.is_embedded:
        settings = _paper_recipe(settings)
    # Only the preview has pads, so a model that lacks ids for them is shown with <eos> alone.
    pad_num = PAPER_PAD_NUM if len(spec.tokens.free) >= PAPER_PAD_NUM else 0
    encoder, padding = ChatEncoder(spec), Padding.for_model(spec, settings.padding, pad_num)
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
        corpus, collator = (
            Corpus(folder),
            PaddingCollator(padding, max_length, group_size=spec.family.group_size),
        )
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


_BAR_WIDTH = 30
_TAIL_SHOWN = 16
_PROMPT_STYLE, _ANSWER_STYLE, _EOS_STYLE = "dim", "bold cyan", "bold reverse"


def show_counts(corpus: Corpus) -> None:
    tally = corpus.manifest
    extra = f", and made {tally['extra_turns']:,} more of their earlier turns" if tally["extra_turns"] else ""
    dropped = sum(tally["dropped"].values())
    say(f"Read {counted(tally['read'], 'row')}{extra}. Kept {len(corpus):,}, dropped {dropped:,}.")
    for line in describe_drops(tally):
        say(line)
    if tally["cut"]:
        say(f"  Cut short, and so given no <eos>: {tally['cut']:,} (--max_length is {corpus.max_length}).")
    report_reading(tally)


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
    """<eos> and pads, as a share of the tokens after the prompts, in one shuffled epoch."""
    order = np.random.default_rng(0).permutation(len(corpus))
    slots = sum(collator.widths(corpus.lengths[order].tolist(), corpus.prompt_lengths[order].tolist()))
    return float((slots - corpus.lengths.sum()) / (slots - corpus.prompt_lengths.sum()))


def show_rows(corpus: Corpus, encoder: ChatEncoder, collator: PaddingCollator, count: int) -> None:
    """Print the first rows as the collator lays them out. Only a long tail is abridged."""
    whole_groups = math.ceil(count / collator.group_size) * collator.group_size
    rows = corpus.rows(range(min(whole_groups, len(corpus))))
    if not rows:
        return
    batch, padding = collator(rows), collator.padding
    marks = {pad: (f"<pad_{k}>", RAINBOW[k % len(RAINBOW)]) for k, pad in enumerate(padding.pad_ids)}
    marks[padding.eos] = ("<eos>", _EOS_STYLE)
    for index, row in enumerate(rows[:count]):
        ids = batch["input_ids"][index][batch["attention_mask"][index].bool()].tolist()
        start, end = row["prompt_length"], len(row["input_ids"])
        tail = ids[end:]
        say(f"\nRow {index + 1}: {start} tokens of prompt, {end - start} of answer, {len(tail)} of padding")
        text = Text.assemble(
            (printable(encoder.decode(ids[:start], keep_special=True)), _PROMPT_STYLE),
            (printable(encoder.decode(ids[start:end], keep_special=True)), _ANSWER_STYLE),
            *(marks[token] for token in tail[:_TAIL_SHOWN]),
            f" and {len(tail) - _TAIL_SHOWN} more" if len(tail) > _TAIL_SHOWN else "",
        )
        console().print(text, soft_wrap=True)
