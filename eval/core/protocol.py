"""How a task was asked and graded, as results record it."""

from abc import abstractmethod
from typing import TypedDict

from rainbow_padding.data.tasks.settings import BUILT_IN
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.eval.settings import D2_TASKS
from rainbow_padding.extensions import identity
from rainbow_padding.files import digest


class TaskProtocol(TypedDict):
    """A protocol is what stands behind a task's name. Scores under different protocols do not compare."""

    prompt: str
    grader: str | None
    shots: int
    fewshot_as_multiturn: bool
    """This is true if each example has its own turns of the chat."""
    chat_template: bool


class ForeignTask(Task):
    """A task of another harness has its own protocol, and may have a metric that is no accuracy."""

    has_accuracy: bool
    """If this is false, a grade's `correct` is None."""

    @property
    @abstractmethod
    def protocol(self) -> TaskProtocol: ...


def has_accuracy(task: Task) -> bool:
    return not isinstance(task, ForeignTask) or task.has_accuracy


def zero_shot(prompt: str, grader: str | None) -> TaskProtocol:
    return TaskProtocol(prompt=prompt, grader=grader, shots=0, fewshot_as_multiturn=False, chat_template=True)


def protocol_of(task: Task) -> TaskProtocol:
    """Return how a task is asked and graded in evaluation."""
    if isinstance(task, ForeignTask):
        return task.protocol
    name = task.settings.task
    source = f"rainbow-padding {name}" if name in BUILT_IN else identity(name).removesuffix(":")
    if wording := task.settings.wording(training=False):
        return zero_shot(f"own wording {digest(wording, 8)}", source)
    if task.settings.bare_prompt:
        return zero_shot("bare question", source)
    return zero_shot(f"d2-style {name}" if name in D2_TASKS else source, source)


def describe_prompt(protocol: TaskProtocol) -> str:
    shots = f"{protocol['shots']}-shot"
    if not protocol["chat_template"]:
        return f"{shots}, no chat template"
    turns = "a turn for each example" if protocol["fewshot_as_multiturn"] else "one user turn"
    return f"{shots}, {turns}, chat template"


def describe_protocol(protocol: TaskProtocol) -> str:
    grader = protocol["grader"] or "none"
    return f"Prompt: {protocol['prompt']}, {describe_prompt(protocol)}. Grader: {grader}."
