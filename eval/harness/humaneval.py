"""HumanEval's filters and metric. lm-eval's own fetch their runner from the hub, and run code unconfined.

Each answer is scored twice. `create_test` is the stock reading: the answer continues the prompt, up to a stop
string. `flexible-extract` also accepts a chat model's whole function, bare or in a code fence.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from rainbow_padding.eval.harness.sandbox import finishes

Doc = Mapping[str, str]
_FENCE = re.compile(r"[ \t]*```(?:[\w+]*[ \t]*(?:\r?\n|\Z))?")
_DEMONSTRATION = re.compile(r"\n(?:if|print|assert)\b")

_passes = lru_cache(maxsize=2**14)(finishes)  # both readings are mostly the same program


def configure(stock: Mapping[str, Any]) -> dict[str, Any]:
    """A stock HumanEval task with this file's filters and runner. Its prompts stay as they are."""
    # The stop strings move into the filters, since "\ndef" would cut a whole function off at its start.
    options: dict[str, Any] = {
        "stops": tuple(stock["generation_kwargs"]["until"]),
        "in_fence": "gen_prefix" in stock,
    }
    readings = {"create_test": continuation, "flexible-extract": any_function}
    return dict(stock) | {
        "generation_kwargs": stock["generation_kwargs"] | {"until": []},
        "metric_list": [metric | {"metric": pass_at_k} for metric in stock["metric_list"]],
        "filter_list": [
            {
                "name": name,
                "filter": [{"function": "custom", "filter_fn": partial(_programs, read, **options)}],
            }
            for name, read in readings.items()
        ],
    }


def continuation(doc: Doc, answer: str, stops: Sequence[str], in_fence: bool) -> str:
    for stop in (*stops, "```") if in_fence else stops:
        answer = answer.partition(stop)[0]
    return doc["prompt"] + answer


def any_function(doc: Doc, answer: str, stops: Sequence[str], in_fence: bool) -> str:
    pieces = [piece for piece in _FENCE.split(answer) if piece.strip()]
    definition = re.compile(rf"^def {re.escape(doc['entry_point'])}\b", re.MULTILINE)
    for piece in pieces:
        if piece.lstrip("\r\n").startswith(("  ", "\t")):  # the function's body
            return continuation(doc, piece, stops, in_fence)
        if found := definition.search(piece):
            # The prompt stays in front, for its imports and helper functions.
            function = _DEMONSTRATION.split(piece[found.start() :])[0]
            return f"{doc['prompt']}\n{piece[: found.start()]}{function}"
    return continuation(doc, answer, stops, in_fence)


def pass_at_k(references: list[str], predictions: list[list[str]], k: int | list[int]) -> dict[str, float]:
    """The unbiased estimate from one problem's n programs, of which c pass its tests."""
    (tests,), (programs,) = references, predictions
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        n, c = len(programs), sum(pool.map(_passes, [f"{program}\n{tests}" for program in programs]))
    sizes = [size for size in ([k] if isinstance(k, int) else k) if size <= n]
    return {f"pass@{size}": 1 - math.comb(n - c, size) / math.comb(n, size) for size in sizes}


def _programs(
    read: Callable[..., str], answers: Sequence[Sequence[str]], docs: Sequence[Doc], **options: Any
) -> list[list[str]]:
    return [[read(doc, text, **options) for text in texts] for texts, doc in zip(answers, docs, strict=True)]
