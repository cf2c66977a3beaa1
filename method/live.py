"""Draw a canvas in the terminal while it fills in."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rich.live import Live
from rich.text import Text

from rainbow_padding.console import RAINBOW, console, printable
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.loop import Sampler

SECONDS_PER_FRAME = 0.04


@contextmanager
def live_canvas(sampler: Sampler) -> Iterator[Callable[[Batch], None]]:
    """Yield a watcher for `Sampler.stream` that draws the batch's first row."""
    out = console(stderr=True)
    with Live(console=out, auto_refresh=False) as live:
        last_frame = 0.0

        def watch(batch: Batch) -> None:
            nonlocal last_frame
            live.update(draw(batch.canvas[0, : int(batch.size[0])].tolist(), sampler), refresh=True)
            if out.is_terminal:  # a small model would finish before the eye could follow
                time.sleep(max(0.0, last_frame + SECONDS_PER_FRAME - time.monotonic()))
                last_frame = time.monotonic()

        yield watch
    if not out.is_terminal:  # rich ends the last frame's line only on a terminal
        out.line()


def draw(canvas: Sequence[int], sampler: Sampler) -> Text:
    tokens = sampler.spec.tokens
    marks = {pad: ("█", RAINBOW[k % len(RAINBOW)]) for k, pad in enumerate(sampler.padding.pad_ids)}
    marks |= {tokens.mask: ("·", "dim")} | dict.fromkeys(tokens.stops, ("∎", "bold"))
    text = Text()
    for mark, run in groupby(canvas, key=marks.get):
        ids = list(run)  # decoded together, since one character can span several tokens
        if mark:
            text.append(mark[0] * len(ids), style=mark[1])
        else:
            text.append(printable(sampler.encoder.decode(ids)))
    return text
