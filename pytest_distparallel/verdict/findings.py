"""What a rule finds, in words that are yet to be laid out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.rules.names import Rule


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

    @property
    def headline(self) -> str:
        return f"{self.title} [{self.rule}]"
