"""Results and samples in lm-eval's files. Its tracker only logs a failure to write them, and leaves them cut."""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import get_token
from lm_eval.loggers import EvaluationTracker

from rainbow_padding.console import say
from rainbow_padding.errors import UserError, explain, in_brief
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, require_writable

Samples = Mapping[str, list[dict[str, Any]]]


def open_tracker(output_path: str | Path | None, /, **hub_options: Any) -> EvaluationTracker:
    """Tries the folder and the hub's options before the work that they would lose."""
    if output_path:
        require_writable(_folder(Path(output_path)), "--output_path")
    if hub_options:
        hub_options.setdefault("token", get_token())
    try:
        return EvaluationTracker(output_path=output_path and str(output_path), **hub_options)
    except Exception as error:  # it may ask the hub who the user is
        raise UserError(f"--hf_hub_log_args: {in_brief(error)}") from None


def write(tracker: EvaluationTracker, results: dict[str, Any], samples: Samples) -> None:
    """Each file appears whole or not at all, and the results last. Any failure is an error."""
    if tracker.output_path:
        path, local = Path(tracker.output_path), copy.copy(tracker)
        local.api, folder = None, _folder(path)
        with (
            _failing_as(f"saved under {folder}"),
            TemporaryDirectory(PARTIAL_SUFFIX, ".", folder) as scratch,
        ):
            local.output_path = Path(scratch, path.relative_to(folder))
            _track(local, results, samples)
            for file in (*Path(scratch).rglob("*.jsonl"), *Path(scratch).rglob("*.json")):
                with atomic(target := folder / file.relative_to(scratch)) as place:
                    file.replace(place)
        say(f"Wrote {target}.")
    if tracker.push_results_to_hub or tracker.push_samples_to_hub:
        with _failing_as("sent to the hub"), TemporaryDirectory() as scratch:
            remote = copy.copy(tracker)
            remote.output_path = scratch
            _track(remote, results, samples)
            remote.recreate_metadata_card()


def beside_results(tracker: EvaluationTracker, name: str) -> Path:
    """A path in the folder that `write` has put the results in."""
    path = Path(tracker.output_path)
    model = "" if path.suffix == ".json" else tracker.general_config_tracker.model_name_sanitized
    return _folder(path) / (model or "") / name


def _folder(output_path: Path) -> Path:
    return output_path.parent if output_path.suffix == ".json" else output_path


def _track(tracker: EvaluationTracker, results: dict[str, Any], samples: Samples) -> None:
    tracker.save_results_aggregated(dict(results), samples)
    for name, rows in samples.items():
        tracker.save_results_samples(name, [dict(row) for row in rows])


@contextmanager
def _failing_as(done: str) -> Iterator[None]:
    """The tracker warns from within its `except` blocks, where a filter on its log can raise the error again."""

    def raise_again(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Could not save"):
            raise sys.exception() or RuntimeError(record.getMessage())
        return False

    logger = logging.getLogger(EvaluationTracker.__module__)
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(raise_again)
    try:
        yield
    except Exception as error:
        raise UserError(
            f"The results could not be {done}. {explain(error) or in_brief(error)}\n"
            "The answers are kept, so the same command will not compute them again."
        ) from None
    finally:
        logger.removeFilter(raise_again)
        logger.setLevel(level)
