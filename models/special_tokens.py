"""Find the ids that mask a slot, that end an answer, and that are free to serve as pads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.families import Family
from rainbow_padding.models.schemas import validate
from rainbow_padding.models.tokenizer import trained_vocabulary

_UNUSED_TOKEN = re.compile(r"<\|reserved_(special_)?token_\d+\|>|\[unused\d+\]")
FEWEST_FREE = 8
"""A mask and the paper's seven pads need this many free ids."""
_NAMED_PAD = re.compile(r"[<\[]\|?pad_?(\d+)\|?[>\]]", re.IGNORECASE)


@dataclass(frozen=True)
class SpecialTokens:
    mask: int
    eos: int
    end_of_turn: int | None
    free: tuple[int, ...]
    """No text uses these ids, so they can serve as pads without a vocabulary resize."""
    more_stops: tuple[int, ...] = ()
    """The model's files, its run or --stop_tokens name these further end tokens."""

    @property
    def stops(self) -> tuple[int, ...]:
        """Return the ids that end an answer."""
        return (self.eos, *([] if self.end_of_turn is None else [self.end_of_turn]), *self.more_stops)


def read_special_tokens(
    folders: Sequence[Path],
    tokenizer: Any,
    family: Family,
    rows: int,
    run: Mapping[str, Any],
    stop_tokens: Sequence[str] = (),
) -> SpecialTokens:
    """Collect every end token and pad that the files name. `folders` are the base's and then any adapter's."""
    vocabulary: Any = trained_vocabulary(tokenizer)
    end_of_turn = vocabulary.get(family.end_of_turn)
    config = folders[0] / "config.json"
    masks = [tokenizer.mask_token_id, vocabulary.get(family.mask_token)]
    if family.is_masked_lm:
        # Its tokenizer names an <eos> if it has been tuned to write one.
        ends = [run.get("padding", {}).get("eos"), tokenizer.eos_token_id, tokenizer.sep_token_id]
    else:
        masks = [*_ids(config, "mask_token_id", rows), *masks]
        ends = sorted(_ids(config, "eos_token_id", rows), key=lambda end: end == end_of_turn)
        ends += [tokenizer.eos_token_id] if family.is_stock else []
    mask = next((i for i in masks if i is not None), None)
    eos = next((i for i in ends if i is not None), None)
    if mask is None or eos is None or mask == eos:
        raise UserError(
            f"The files in {folders[0]} must name a mask token and an end-of-text token that differ."
        )
    require(
        mask < rows,
        f"The mask of {folders[0]}, {mask}, has no row in the embedding. Its tokenizer may be another's.",
    )

    free = free_ids(vocabulary, rows)
    named_pads = {i: int(pad[1]) for token, i in vocabulary.items() if (pad := _NAMED_PAD.fullmatch(token))}
    if named_pads:  # they take the place of unused tokens, so their absence does not free the spare rows
        free = [
            *sorted(named_pads, key=lambda i: (named_pads[i], i)),
            *sorted({*free} & {*vocabulary.values()}),
        ]

    ends += [tokenizer.eos_token_id, *map(vocabulary.get, family.end_tokens), *run.get("more_stops", [])]
    ends += _stop_ids(stop_tokens, tokenizer, mask, rows)
    for folder in folders:
        ends += _ids(folder / "generation_config.json", "eos_token_id", rows)
    if not family.is_masked_lm and tokenizer.pad_token_id not in free:
        ends.append(tokenizer.pad_token_id)  # ordinary tuning fills the tail with it
    more_stops = sorted({i for i in ends if i is not None and i < rows} - {mask, eos, end_of_turn})
    free = [i for i in free if i < rows and i not in (mask, eos, *more_stops)]
    return SpecialTokens(mask, eos, end_of_turn, tuple(free), tuple(more_stops))


def free_ids(vocabulary: Mapping[str, int], rows: int) -> list[int]:
    """Return the reserved tokens, and the rows of the embedding that have no token."""
    unused = sorted(index for token, index in vocabulary.items() if _UNUSED_TOKEN.fullmatch(token))
    # Spare rows come second choice: LLaDA Instruct puts its turn markers in the spare rows of Base.
    return unused if len(unused) >= FEWEST_FREE else [*unused, *range(max(vocabulary.values()) + 1, rows)]


def _stop_ids(words: Sequence[str], tokenizer: Any, mask: int, rows: int) -> list[int]:
    """Return the ids that --stop_tokens names, each by its number or its spelling."""

    def find(word: str) -> list[int]:
        if word.isdecimal():
            return [int(word)]
        if word in vocabulary:
            return [vocabulary[word]]
        ids = tokenizer.encode(word, add_special_tokens=False)
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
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
    """Refuse a tokenizer that cannot stand in for the base's."""
    size = max(tokenizer.get_vocab().values()) + 1
    misfit = f"The tokenizer of {origin} does not fit the model"
    fix = "Give the model's own with --tokenizer_path."
    require(size <= rows, f"{misfit}: it has {size} ids, and the embedding has {rows} rows. {fix}")
    for role, index in {"<eos>": tokens.eos, "mask": tokens.mask}.items():
        is_special = index in tokenizer.added_tokens_decoder or (role == "mask" and index >= size)
        require(is_special, f"{misfit}, whose {role} ({index}) is no special token in it. {fix}")


def _ids(path: Path, key: str, rows: int) -> list[int]:
    """Read a key of a config file, which holds one id, a list of them or nothing."""
    value = read_json(path).get(key) if path.exists() else None
    ids = value if isinstance(value, list) else [] if value is None else [value]
    return list(validate(list[Annotated[int, Field(ge=0, lt=rows)]], ids, path, key))
