"""How large and how deep a report or a known-failures file may be."""

from __future__ import annotations

MIB = 2**20
# 100,000 failures, each with the longest message and details, make a report of about 900 MiB
# and a baseline of about 70 MiB.
REPORT_BYTES = 2048 * MIB
KNOWN_FAILURES_BYTES = 256 * MIB
# Our own files have at most four levels.
DEPTH = 32
# Converting digits to an integer takes quadratic time.
DIGITS = 100

TOO_DEEP = f"is nested too deeply: the limit is {DEPTH} levels"


def too_large(limit: int) -> str:
    return f"is too large: the limit is {limit / MIB:,g} MiB"


def is_too_deep(document: object) -> bool:
    """A parser's own limit varies with Python's version, and `repr` can give out before it."""
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)
