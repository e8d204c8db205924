"""What a rule finds, and the words for a call, which are yet to be laid out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import CALLBACK, Module, Operation
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.rule_names import Rule


@dataclass(frozen=True)
class Activity:
    """What one rank is doing, in the third person, and at which line."""

    doing: str
    site: Frame | None = None


@dataclass(frozen=True)
class Breach:
    rule: Rule
    title: str
    # What each rank at fault did, a line for each step.
    steps: Mapping[int, Sequence[Activity]]
    advice: str
    # The calls, if they are paired with one another.
    paired: Mapping[int, Operation] = field(default_factory=dict)
    # The two lines of a race, the one at fault last. Races at other lines are other mistakes.
    places: tuple[Frame | None, ...] = ()

    @property
    def headline(self) -> str:
        return f"{self.title} [{self.rule}]"


def called_from(frames: Iterable[Frame]) -> list[Activity]:
    """The rows under a step that show its way through a library."""
    return [Activity(f"  from {frame.function}", frame) for frame in frames]


def name_module(module: Module) -> str:
    path = ".".join(filter(None, (module.within, module.name)))
    return f"{module.wrapper}({path or 'the root module'})"


def describe(operation: Operation, with_thread: bool = True) -> str:
    text = _describe_call(operation)
    if operation.module:
        text += f", for {name_module(operation.module)}"
    if with_thread and operation.thread:
        is_callback = operation.thread == CALLBACK
        text += f", in {CALLBACK}" if is_callback else f', on thread "{operation.thread}"'
    return text


def _describe_call(operation: Operation) -> str:
    if operation.lane == lanes.STORE:
        return f"{operation.name} for the key {operation.data!r}"
    if operation.lane == lanes.FUTURE:
        return "a future that no call stands behind"
    if operation.lane.startswith("new split "):
        return f"{operation.name}, a split that needs all of {operation.group}"
    if lanes.is_creation(operation.lane):
        return f"{operation.name} for {operation.group}"
    if operation.peer is None:
        text = f"{operation.name} #{operation.number} of {operation.group}"
    else:
        peer = "any rank" if operation.peer == lanes.ANY_SOURCE else f"rank {operation.peer}"
        direction = "to" if operation.name == "send" else "from"
        tag = f" with tag {operation.tag}" if operation.tag else ""
        text = f"{operation.name} #{operation.number} {direction} {peer}{tag} in {operation.group}"
    return f"{text}, {operation.data.removeprefix(', ')}" if operation.data else text
