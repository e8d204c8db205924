"""The rules' names, with which findings end and which `--dist-allow` takes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Literal, get_args

Rule = Literal[
    "call-mismatch",
    "unmatched-call",
    "number-format",
    "all-to-all-splits",
    "group-members",
    "fsdp-modules",
    "framework-mismatch",
    "read-before-wait",
    "changed-in-flight",
    "stream-race",
    "early-free",
    "host-race",
    "other-device",
    "never-waited",
    "thread-order",
    "tags",
    "any-source",
    "receive-size",
    "ungrouped-sends",
    "group-order",
    "shapes",
    "strides",
    "memory-format",
    "refused-call",
]
RULES: tuple[Rule, ...] = get_args(Rule)


def parse_rules(texts: Iterable[str]) -> frozenset[str]:
    """Each text has one name, or several with commas. A finding's brackets may be left on."""
    names = [name.strip(" []").lower() for text in texts for name in text.split(",")]
    for name in names:
        if name not in RULES:
            close = difflib.get_close_matches(name, RULES, 1)
            advice = f"did you mean {close[0]}?" if close else f"give one of {', '.join(RULES)}"
            raise ValueError(f"no rule is named {name!r}; {advice}")
    return frozenset(names)
