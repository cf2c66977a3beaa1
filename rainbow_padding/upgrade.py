"""Upgrade a stored file as it is opened. Only this module knows of earlier releases, and it imports no torch.

The file on disk is left as it is. Adapters, checkpoints, exported weights and prepared data have kept their formats.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def upgrade_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a run.json in format 2.

    A run of format 1 trained by the corrected rules that it lists as `rules`. Every run resumes under all of them,
    and `corrections` has a sentence for each one that changes this run.
    """
    run = dict(stored)
    if run["format_version"] != 1:
        return run
    run["format_version"] = 2
    rules = run.pop("rules", [])
    settings = run.get("settings", {})
    if run.get("command") in ("sft", "any-order-sft", "rl") and "scheme" not in settings:
        # The first runs had the paper's two schemes, and no flag for them.
        run["settings"] = settings | {"scheme": "rainbow" if settings.get("pad_ids") else "eos"}
        if run["command"] == "sft":
            run["settings"]["always_mask_eos"] = False
    if "base" in run:
        run["base"] = dict(run["base"])
        run["base"].setdefault("identity", run["base"].pop("fingerprint", None))
    if corrections := [sentence for rule, sentence in _corrections(run).items() if rule not in rules]:
        run["corrections"] = corrections
    return run


def earlier_identities(tensors: Iterable[Tensor], rows: int) -> list[str]:
    """Return the values that the first runs may hold as the identity of a base with these tensors.

    They hashed only the start of the embedding, which is among the tensors that have `rows` rows.
    """
    starts = (tensor[:256].bfloat16().float() for tensor in tensors if tensor.shape[:1] == (rows,))
    return [hashlib.sha256(start.numpy().tobytes()).hexdigest()[:16] for start in starts]


def _corrections(run: Mapping[str, Any]) -> dict[str, str]:
    """Map each rule that matters to this run to a sentence that says what it corrects.

    The rule `data_read_whole` needs none: a run whose rows have changed is refused by their fingerprint.
    """
    corrections = {}
    settings = run.get("settings", {})
    is_random = settings.get("canvas") in ("random", "grouped") or settings.get("scheme") == "random"
    if run.get("command") == "sft" and is_random:
        corrections["canvas_keyed_by_step"] = (
            "Random canvases and pads are drawn anew in each step from here on. Until now, rows of equal length "
            "always got the same ones."
        )
    if run.get("command") == "sft" and run.get("base", {}).get("family") == "dream":
        corrections["family_group_size"] = (
            "Groups of 4 rows share a canvas from here on, as in Dream's recipe. Until now, groups of 6 did."
        )
    if run.get("command") == "rl":
        corrections["own_tokens"] = (
            "Every end token that the model's files name ends a completion from here on. Until now, only <eos> "
            "and the end of turn did."
        )
    return corrections
