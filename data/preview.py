"""What `prepare` prints: the counts, the spread of answer lengths, and rows as the model will see them."""

import math
from dataclasses import replace

import numpy as np
from rich.text import Text

from rainbow_padding.console import RAINBOW, console, printable, say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import GROUP_SIZE, PaddingCollator
from rainbow_padding.data.pipeline import describe_drops
from rainbow_padding.data.store import Corpus

_BAR_WIDTH = 30
_TAIL_SHOWN = 16
_PROMPT_STYLE, _ANSWER_STYLE, _EOS_STYLE = "dim", "bold cyan", "bold reverse"


def show_counts(corpus: Corpus) -> None:
    tally = corpus.manifest
    extra = f", and made {tally['extra_turns']:,} more of their earlier turns" if tally["extra_turns"] else ""
    dropped = sum(tally["dropped"].values())
    say(f"Read {tally['read']:,} rows{extra}. Kept {len(corpus):,}, dropped {dropped:,}.")
    for line in describe_drops(tally):
        say(line)
    if tally["cut"]:
        say(f"  Cut short, and so given no <eos>: {tally['cut']:,} (--max_length is {corpus.max_length}).")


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
    whole_groups = math.ceil(count / GROUP_SIZE) * GROUP_SIZE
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
