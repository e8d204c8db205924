"""Reading a DebugMode trace for its structure, since its text changes with torch's version."""

from __future__ import annotations

import re
from dataclasses import dataclass

_CALL = re.compile(r"( *)(\[.*|[^ (]*)")


@dataclass(frozen=True)
class Call:
    name: str
    line: str
    callers: tuple[str, ...]
    """The names of the calls that it is nested in, outermost first."""


def parse(trace: str) -> list[Call]:
    calls: list[Call] = []
    open_calls: list[tuple[int, str]] = []
    for line in trace.splitlines():
        indent, name = _CALL.findall(line)[0]
        open_calls = [call for call in open_calls if call[0] < len(indent)]
        calls.append(Call(name, line.strip(), tuple(caller for _, caller in open_calls)))
        open_calls.append((len(indent), name))
    return calls


def named(trace: str, fragment: str) -> list[Call]:
    return [call for call in parse(trace) if fragment in call.name]
