"""The ids that mask a slot, that end an answer, and that are free to serve as pads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.families import Family

_UNUSED_TOKEN = re.compile(r"<\|reserved_(special_)?token_\d+\|>|\[unused\d+\]")
FEWEST_FREE = 8
"""Enough for a mask and the paper's seven pads."""
_NAMED_PAD = re.compile(r"[<\[]\|?pad_?(\d+)\|?[>\]]", re.IGNORECASE)


@dataclass(frozen=True)
class SpecialTokens:
    mask: int
    eos: int
    end_of_turn: int | None
    free: tuple[int, ...]
    """Ids that no text uses, and that can serve as pads without a vocabulary resize."""
    more_stops: tuple[int, ...] = ()
    """Other end tokens: those that the model's files or its run name, and --stop_tokens."""

    @property
    def stops(self) -> tuple[int, ...]:
        """Ids that end an answer."""
        return (self.eos, *([] if self.end_of_turn is None else [self.end_of_turn]), *self.more_stops)

    def stopping_at(self, ids: Sequence[int]) -> "SpecialTokens":
        more = {*self.more_stops, *ids} - {self.mask, self.eos, self.end_of_turn}
        return replace(
            self, free=tuple(i for i in self.free if i not in more), more_stops=tuple(sorted(more))
        )


def basic_tokens(folder: Path, tokenizer: Any, family: Family, rows: int) -> SpecialTokens:
    """One <eos>, the family's end of turn, and the ids that the published models leave unused.

    Runs of release 0.1.0 resume with these alone.
    """
    vocabulary = tokenizer.get_vocab()
    end_of_turn = vocabulary.get(family.end_of_turn) if family.end_of_turn else None
    if family.is_masked_lm:
        masks, ends = [tokenizer.mask_token_id], [tokenizer.sep_token_id, tokenizer.eos_token_id]
    else:
        masks = [*_ids(folder / "config.json", "mask_token_id", rows), tokenizer.mask_token_id]
        masks.append(vocabulary.get(family.mask_token))
        ends = sorted(_ids(folder / "config.json", "eos_token_id", rows), key=lambda end: end == end_of_turn)
        ends += [tokenizer.eos_token_id] if family.is_stock else []
    mask, eos = (next((i for i in ids if i is not None), None) for ids in (masks, ends))
    if mask is None or eos is None or mask == eos:
        raise UserError(f"The files in {folder} must name a mask token and an end-of-text token that differ.")
    require(
        mask < rows,
        f"The mask of {folder}, {mask}, has no row in the embedding. Its tokenizer may be another's.",
    )
    return SpecialTokens(
        mask, eos, end_of_turn, tuple(i for i in free_ids(vocabulary, rows) if i not in (mask, eos))
    )


def free_ids(vocabulary: Mapping[str, int], rows: int) -> list[int]:
    """Reserved tokens, and rows of the embedding that have no token."""
    unused = sorted(index for token, index in vocabulary.items() if _UNUSED_TOKEN.fullmatch(token))
    # Spare rows come second choice: LLaDA Instruct puts its turn markers in the spare rows of Base.
    return unused if len(unused) >= FEWEST_FREE else [*unused, *range(max(vocabulary.values()) + 1, rows)]


def read_special_tokens(
    folders: Sequence[Path], tokenizer: Any, family: Family, rows: int, run: Mapping[str, Any]
) -> SpecialTokens:
    """With every end token and pad that the files name. `folders` are the base's and then any adapter's."""
    basic, vocabulary = basic_tokens(folders[0], tokenizer, family, rows), tokenizer.get_vocab()
    eos = basic.eos
    if family.is_masked_lm:  # its tokenizer names an <eos> if it has been tuned to write one
        eos = run.get("padding", {}).get("eos", tokenizer.eos_token_id)
        eos = basic.eos if eos is None else eos

    named = sorted(
        (int(pad[1]), i) for token, i in vocabulary.items() if (pad := _NAMED_PAD.fullmatch(token))
    )
    free = basic.free
    if named:  # they take the place of unused tokens, so their absence does not free the spare rows
        free = (*(i for _, i in named), *sorted({*free} & {*vocabulary.values()}))
    free = tuple(i for i in free if i not in (basic.mask, eos) and i < rows)

    ends = [basic.eos, tokenizer.eos_token_id, *map(vocabulary.get, family.end_tokens)]
    ends += run.get("more_stops", [])
    for folder in folders:
        ends += _ids(folder / "generation_config.json", "eos_token_id", rows)
    if not family.is_masked_lm:
        ends += _ids(folders[0] / "config.json", "eos_token_id", rows)
        if tokenizer.pad_token_id not in free:  # ordinary tuning fills the tail with it
            ends.append(tokenizer.pad_token_id)
    return replace(basic, eos=eos, free=free).stopping_at([i for i in ends if i is not None and i < rows])


def stop_ids(words: Sequence[str], tokenizer: Any, mask: int, rows: int) -> list[int]:
    """The ids that --stop_tokens names, each by its number or its spelling."""

    def find(word: str) -> list[int]:
        if word.isdecimal():
            return [int(word)]
        if word in vocabulary:
            return [vocabulary[word]]
        if len(ids := tokenizer.encode(word, add_special_tokens=False)) == 1 and ids != [
            tokenizer.unk_token_id
        ]:
            return list(ids)
        parts = word.replace(",", " ").split()
        require(
            len(parts) > 1,
            f"--stop_tokens: {word!r} is not one token of this model. Give tokens as it spells them, or their ids.",
        )
        return [i for part in parts for i in find(part)]

    vocabulary = tokenizer.get_vocab() if words else {}
    ids = [i for word in words for i in find(word)]
    for i in ids:
        require(i < rows, f"--stop_tokens: the model has ids 0 to {rows - 1}, not {i}.")
        require(i != mask, f"--stop_tokens: {i} is the mask, which no answer holds.")
    return ids


def check_tokenizer_fits(tokenizer: Any, tokens: SpecialTokens, rows: int, origin: str) -> None:
    """For a tokenizer that is not the base's own."""
    size, added = max(tokenizer.get_vocab().values()) + 1, tokenizer.added_tokens_decoder
    misfit = f"The tokenizer of {origin} does not fit the model"
    fix = "Give the model's own with --tokenizer_path."
    require(size <= rows, f"{misfit}: it has {size} ids, and the embedding has {rows} rows. {fix}")
    require(tokens.eos in added, f"{misfit}, whose <eos> ({tokens.eos}) is no special token in it. {fix}")
    if "mask" not in (spelling := tokenizer.convert_ids_to_tokens(tokens.mask) or "mask").lower():
        warn(
            f"The tokenizer of {origin} spells the mask ({tokens.mask}) {spelling}. It may be another model's."
        )


def _ids(path: Path, key: str, rows: int) -> list[int]:
    """transformers takes one id or a list."""
    value = read_json(path).get(key) if path.exists() else None
    ids = value if isinstance(value, list) else [] if value is None else [value]
    require(
        all(type(i) is int and 0 <= i < rows for i in ids),
        f"{path} sets {key} to {value!r}, but the model has ids 0 to {rows - 1}.",
    )
    return ids
