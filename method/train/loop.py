"""Do what every training loop does around its losses: accumulate, clip, update, log, save and stop."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from rainbow_padding.console import progress, say
from rainbow_padding.errors import require
from rainbow_padding.method.randomness import Stream, keyed_bits
from rainbow_padding.method.train.metrics import MetricsLog, Tally, wandb_run
from rainbow_padding.method.train.optimizer import Optimizer, learning_rate
from rainbow_padding.method.train.run_folder import Run, read_state
from rainbow_padding.models.devices import seeded

OBJECTIVE_PREFIX = "objective/"


class Trainer:
    """A trainer updates a run's weights, from the step that it resumes at. A method's loop uses it like this:

    for step in trainer.steps():
        for micro_batch in ...:
            trainer.backward(loss, tally)
        trainer.finish_step()

    All that a method draws at random must be keyed by the step, so that a resumed run draws the same.
    """

    def __init__(
        self, run: Run, model: nn.Module, write_model: Callable[[Path], None], muon: Collection[str] = ()
    ) -> None:
        self.run = run
        self.model = model
        self.optimizer = Optimizer(model, run.training, muon)
        self.write_model = write_model
        self.finished_steps = run.resume.step
        self.objective_state: Mapping[str, Tensor] = {}
        """A resumed method needs these tensors, which it cannot derive from the step."""
        self.should_validate = False
        """This is true if a validation is due after the step that has just finished."""
        self._losses: list[Tensor] = []
        self._tallies: list[Tally] = []
        self._log: MetricsLog | None = None
        self._signal = 0
        self._is_between_updates = True
        if run.resume.checkpoint:
            state = read_state(run.resume.checkpoint)
            keys = [key for key in state if key.startswith(OBJECTIVE_PREFIX)]
            self.objective_state = {key.removeprefix(OBJECTIVE_PREFIX): state.pop(key) for key in keys}
            self.optimizer.load_state(state)
            say(f"Resuming {run.resume.run} from step {self.finished_steps}.")

    @contextmanager
    def running(self) -> Iterator["Trainer"]:
        """Open the logs. In this block, SIGTERM and Ctrl-C give up the step in progress and save the one before."""
        run = self.run
        settings = run.training
        with ExitStack() as stack:
            if run.processes.rank == 0:
                options = {"name": run.folder.name, "id": run.record["id"], "config": run.record["settings"]}
                tracking = wandb_run(settings.wandb_project, settings.wandb_entity, resume="allow", **options)
                self._log = MetricsLog(run.folder, stack.enter_context(tracking))
            self._advance = stack.enter_context(progress("Training", run.total_steps, self.finished_steps))
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            try:
                yield self
            finally:
                if self._signal and self._is_between_updates:
                    self._save_on_stop()
                    # This takes the place of any error about a process that left first.
                    raise SystemExit(128 + self._signal)
        self.model.eval()

    def steps(self) -> Iterator[int]:
        """Yield the number of each step that is left, counted from 0."""
        for step in range(self.finished_steps, self.run.total_steps):
            self._began = time.perf_counter()
            self.model.train()
            seed = int(keyed_bits(self.run.training.seed, Stream.DROPOUT, step + 1, self.run.processes.rank))
            with seeded(seed, next(self.model.parameters()).device):  # only dropout uses the global generator
                yield step

    def backward(self, loss: Tensor, tally: Tally) -> None:
        """Add a micro-batch's gradient. The losses of all micro-batches of all processes sum to the step's."""
        loss.backward()
        self._losses.append(loss.detach())
        self._tallies.append(tally)

    def finish_step(
        self, metrics: Mapping[str, Any] | None = None, objective_state: Mapping[str, Tensor] | None = None
    ) -> None:
        """Update the weights, then log and save if that is due.

        Gradients are summed over the processes here and only here, so processes may have unequal work or none.
        """
        run = self.run
        settings = run.training
        step = self.finished_steps + 1
        run.processes.all_reduce_sum(self.optimizer.gradients())
        loss = sum(run.processes.gather(float(sum(self._losses))))
        # A signal waits from here until the step is saved. `means` waits for all processes, so all update or none.
        self._is_between_updates = False
        means = run.means(self._tallies)
        self._losses.clear()
        self._tallies.clear()
        grad_norm = self.optimizer.clip(settings.max_grad_norm)
        _require_finite(math.isfinite(loss), "The loss", step)
        _require_finite(math.isfinite(grad_norm), "The gradient", step)
        rate = learning_rate(settings, step - 1, run.total_steps)
        self.optimizer.step(rate)
        self.finished_steps = step
        self.objective_state = objective_state or {}

        row = {"step": step, "loss": loss, **means, **(metrics or {})}
        row |= {"learning_rate": rate, "grad_norm": grad_norm, "seconds": time.perf_counter() - self._began}
        self.should_validate = self._is_due(settings.eval_steps)
        if self._log and (self.should_validate or self._is_due(settings.log_steps)):
            self._log.write(row)
        if self._is_due(settings.save_steps):
            run.processes.on_first(self._save)
        self._is_between_updates = True
        if self._signal:
            raise SystemExit(128 + self._signal)
        headline = "reward" if "reward" in row else "loss"
        self._summary = f"{headline} {row[headline]:.3f}"
        self._advance(note=self._summary)

    def log_validation(self, scores: Mapping[str, Any]) -> None:
        """Add scores to the last step's row. The step is saved by then, so a failed validation costs nothing."""
        numbers = [f"{name} {value:.3f}" for name, value in scores.items() if isinstance(value, float)]
        say(f"Step {self.finished_steps}: {', '.join([self._summary, *numbers])}")
        if self._log:
            self._log.add_to_last_row(scores)

    def _is_due(self, interval: int) -> bool:
        """Say whether the last finished step ends an interval, or the run. An interval of 0 is never due."""
        step = self.finished_steps
        return interval > 0 and (step % interval == 0 or step == self.run.total_steps)

    def _save(self) -> None:
        is_finite = all(weight.isfinite().all() for weight in self.optimizer.weights.values())
        _require_finite(is_finite, "A weight", self.finished_steps)
        state = {OBJECTIVE_PREFIX + name: tensor for name, tensor in self.objective_state.items()}
        state |= self.optimizer.state()
        self.run.save(self.finished_steps, state, self.write_model)

    def _save_on_stop(self) -> None:
        """Any process may be stuck waiting for the others. All hold the same state, so the quickest saves it."""
        run = self.run
        step = self.finished_steps
        with FileLock(run.folder / ".stop.lock"):
            if step > run.resume.step and not run.checkpoint_at(step).exists():
                self._save()
        when = f"after step {step}, which is saved" if step else "in the first step"
        can_resume = step < run.total_steps and "resume_dir" in run.record["settings"]
        say(f"Stopped {when}." + (f" Continue with --resume_dir {run.folder}" if can_resume else ""))

    def _on_signal(self, number: int, _frame: object) -> None:
        is_first = not self._signal  # a second Ctrl-C must not break off the saving
        self._signal = number
        # A process that was waiting for another sees the signal only while it unwinds from losing that one.
        is_unwinding = isinstance(sys.exception(), RuntimeError | GeneratorExit)
        if is_first and self._is_between_updates and not is_unwinding:
            raise SystemExit(128 + number)


def _require_finite(is_finite: bool, what: str, step: int) -> None:
    require(
        is_finite,
        f"{what} is not finite at step {step}, so training stopped. Saved checkpoints are unharmed. "
        "Start again with a lower --learning_rate.",
    )
