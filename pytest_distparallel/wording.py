"""Small pieces of English that messages share."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# Stored reports are read by these.
DEADLOCK = "deadlock: no rank can proceed"
TIMEOUT = "timeout: the test did not finish"
_LONGEST_TEXT = 100


def fold(by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """Each distinct value, with the ranks that have it."""
    folded: dict[T, list[int]] = {}
    for rank, value in sorted(by_rank.items()):
        folded.setdefault(value, []).append(rank)
    return folded


def name_ranks(ranks: Iterable[int]) -> str:
    """Gives "rank 1", "ranks 0, 2, 3" or "ranks 0-3, 6"."""
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) > 1 else ''} {list_numbers(distinct)}"


def list_numbers(numbers: Iterable[int], as_index: bool = False) -> str:
    """Between brackets, "1, 2" would read as two dimensions, so an index gets "1-2"."""
    shortest_range, comma = (2, ",") if as_index else (3, ", ")
    ordered = sorted(set(numbers))
    parts = []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) >= shortest_range else run
    return comma.join(parts)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def excerpts(texts: Mapping[int, str]) -> dict[int, str]:
    """Of long texts, the part around their first difference."""
    if max(map(len, texts.values())) <= _LONGEST_TEXT:
        return dict(texts)
    columns = enumerate(itertools.zip_longest(*texts.values()))
    start = max(next(i for i, letters in columns if len(set(letters)) > 1) - _LONGEST_TEXT // 2, 0)
    end = start + _LONGEST_TEXT
    return {
        rank: "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
        for rank, text in texts.items()
    }


def label_lines(rank: int, text: str) -> str:
    return "".join(f"[rank {rank}] {line}\n" for line in text.removesuffix("\n").split("\n"))


def simulation_notice(device: str) -> str:
    return f"{device} is a simulated device: no result here is from real hardware"


def describe_exit(status: int | None) -> str:
    if status is None:
        return "its host was lost"
    if status >= 0:
        return f"exit status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    if status == -signal.SIGKILL:
        return f"{name} (killed from outside, perhaps for lack of memory)"
    return f"{name} ({(signal.strsignal(-status) or 'unknown').lower()})"
