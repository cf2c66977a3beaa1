"""The one training loop. A method supplies an `Objective`; accumulation, logging and checkpoints are here."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rainbow_padding.console import progress, say
from rainbow_padding.errors import require
from rainbow_padding.method.randomness import Stream, keyed_bits
from rainbow_padding.method.train.metrics import MetricsLog, Tally, as_floats, means, wandb_run
from rainbow_padding.method.train.optimizer import Optimizer, learning_rate
from rainbow_padding.method.train.run_folder import Run, read_state
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models.devices import seeded

OBJECTIVE_STATE = "objective/"


class Objective:
    """What is minimised. Everything that it draws at random must be keyed by the step."""

    total_steps: int
    headline = "loss"
    """The metric that is shown while training."""

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        """This process's micro-batches of `step` (from 0). Summed over all processes, they are the step's loss."""
        raise NotImplementedError

    def report(self, step: int) -> Mapping[str, Any]:
        """What to log besides the tallies, once `losses(step)` has run. Every process calls this."""
        return {}

    def validate(self, step: int) -> Mapping[str, Any]:
        """Metrics on held-out data. Every process calls this."""
        return {}

    def state(self) -> Mapping[str, Tensor]:
        """What a resumed run needs and cannot derive from the step."""
        return {}

    def load_state(self, state: Mapping[str, Tensor]) -> None: ...


def train(
    model: nn.Module,
    objective: Objective,
    optimizer: Optimizer,
    settings: TrainingSettings,
    run: Run,
    write_model: Callable[[Path], None],
) -> None:
    """Train from the run's resume point to the last step, or until a signal asks for a checkpoint and an exit."""
    start, total = run.resume.step, objective.total_steps
    if run.resume.checkpoint:
        _restore(read_state(run.resume.checkpoint), objective, optimizer)
        say(f"Resuming {run.resume.run} from step {start}.")
    with _signals() as signals, _log(run, settings) as log, progress("Training", total, start) as advance:
        for step in range(start + 1, total + 1):
            row, stop = _take_step(model, objective, optimizer, settings, run, step, signals)
            is_last = step == total
            validates = settings.eval_steps and not stop and (step % settings.eval_steps == 0 or is_last)
            if log and (validates or step % settings.log_steps == 0 or is_last):
                log.write(row)
            if step % settings.save_steps == 0 or is_last or stop:
                is_finite = all(weight.isfinite().all() for weight in optimizer.weights.values())
                require(is_finite, _diverged("A weight", step))
                extra = {OBJECTIVE_STATE + name: tensor for name, tensor in objective.state().items()}
                run.save(step, optimizer.state() | extra, write_model, settings.keep_checkpoints)
            if validates:  # last, so that a failure here costs neither the row nor the checkpoint
                model.eval()
                with torch.no_grad():
                    scores = objective.validate(step)
                say(f"Step {step}: {_summary({objective.headline: row[objective.headline], **scores})}")
                if log and scores:
                    log.add_to_last_row(scores)
            advance(note=f"{objective.headline} {row[objective.headline]:.3f}")
            if is_last:  # a caller with more runs to go must stop too
                stop = stop or max(signals, default=0)
            if stop:
                can_resume = not is_last and "resume_dir" in run.record["settings"]
                how = f" Continue with --resume_dir {run.folder}" if can_resume else ""
                say(f"Stopped after step {step}, which is saved.{how}")
                raise SystemExit(128 + stop)
    model.eval()


def _take_step(
    model: nn.Module,
    objective: Objective,
    optimizer: Optimizer,
    settings: TrainingSettings,
    run: Run,
    step: int,
    signals: list[int],
) -> tuple[dict[str, Any], int]:
    """Returns the step's metrics, and the signal that any process has received, or 0.

    Gradients are summed once, after the last micro-batch, so processes may have unequal work or none.
    """
    began, processes = time.perf_counter(), run.processes
    model.train()
    losses, tallies = [], []
    seed = int(keyed_bits(settings.seed, Stream.DROPOUT, step, processes.rank))
    with seeded(seed, next(model.parameters()).device):  # dropout alone draws from the global generator
        for loss, tally in objective.losses(step - 1):
            loss.backward()
            losses.append(loss.detach())
            tallies.append(tally)
    processes.all_reduce_sum(optimizer.gradients())
    mine = float(sum(losses)), [as_floats(tally) for tally in tallies], max(signals, default=0)
    all_losses, all_tallies, all_signals = zip(*processes.gather(mine), strict=True)
    total_loss, norm = sum(all_losses), optimizer.clip(settings.max_grad_norm)
    require(math.isfinite(total_loss), _diverged("The loss", step))
    require(math.isfinite(norm), _diverged("The gradient", step))
    rate = learning_rate(settings, step - 1, objective.total_steps)
    optimizer.step(rate)
    row = {"step": step, "loss": total_loss, **means(tally for some in all_tallies for tally in some)}
    row |= objective.report(step - 1)
    row |= {"learning_rate": rate, "grad_norm": norm, "seconds": time.perf_counter() - began}
    return row, max(all_signals)


def _restore(state: Mapping[str, Tensor], objective: Objective, optimizer: Optimizer) -> None:
    own = {key for key in state if key.startswith(OBJECTIVE_STATE)}
    objective.load_state({key.removeprefix(OBJECTIVE_STATE): state[key] for key in own})
    optimizer.load_state({key: tensor for key, tensor in state.items() if key not in own})


def _diverged(what: str, step: int) -> str:
    return (
        f"{what} is not finite at step {step}, so training stopped. Saved checkpoints are unharmed. "
        "Start again with a lower --learning_rate."
    )


def _summary(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in metrics.items() if isinstance(value, float))


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C instead of dying, so that the step in progress can end and be saved."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, before)
        yield received


@contextmanager
def _log(run: Run, settings: TrainingSettings) -> Iterator[MetricsLog | None]:
    if run.processes.rank:
        yield None
        return
    options = {
        "name": run.folder.name,
        "id": run.record["id"],
        "resume": "allow",
        "config": run.record["settings"],
    }
    with wandb_run(settings.wandb_project, settings.wandb_entity, **options) as tracker:
        if tracker:
            tracker.define_metric("*", step_metric="step")
        yield MetricsLog(run.folder, tracker)
