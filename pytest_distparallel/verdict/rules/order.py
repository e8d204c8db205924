"""Orders of calls that gloo gets through, and that can hang NCCL.

The calls become a graph of what NCCL may make each wait for, and a cycle in it is the finding.
Calls made in a future's callback are left out.
"""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterator

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import CALLBACK, Operation
from pytest_distparallel.protocol.history import History
from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.verdict.rules.evidence import Evidence, called
from pytest_distparallel.verdict.rules.portability import tags

_MOST_RANKS = 4

# ("end", lane, number): paired calls are complete. ("start", rank, batch): a batch can run.
# ("reach", rank, id): a thread has got as far as a call.
Event = tuple[str, object, int]


def cycles(evidence: Evidence) -> Iterator[Breach]:
    """Plays the calls as NCCL may run them, and finds those that would wait for one another."""
    # With either, NCCL would not pair the calls as they were paired here.
    if evidence.open_receives or any(tags(evidence)):
        return
    model = _Model(evidence.allow)
    for rank, history in sorted(evidence.histories.items()):
        model.add(rank, history)
    try:
        graphlib.TopologicalSorter(model.needs).prepare()
    except graphlib.CycleError as error:
        yield _breach_of(model.steps(error.args[1][:-1]))


class _Model:
    """A batch starts when these are complete: the last batch of its group, the calls that its
    thread has waited for, and, for a collective, the thread's last collective in any group.
    """

    def __init__(self, allow: Collection[str]) -> None:
        # Only one cycle is found, so one that is allowed must not be there to hide another.
        self._has_transfers = "ungrouped-sends" not in allow
        self._has_one_order = "group-order" not in allow
        self.needs: dict[Event, list[Event]] = {}
        self._calls: dict[tuple[object, Event], Operation] = {}

    def add(self, rank: int, history: History) -> None:
        calls = {
            call.issued: call
            for call in history.operations
            if call.is_portable and call.thread != CALLBACK and len(call.members) > 1
            if call.peer is None or self._has_transfers
        }
        # A wait that ended at a call's own count came after that call.
        timeline = [(call.issued, False, call.thread, call.issued) for call in calls.values()]
        timeline += [(at, True, thread, issued) for thread, at, issued in history.waits]
        behind: dict[str, list[Event]] = {}
        batches: dict[tuple[str, str], list[Operation]] = {}
        collectives: dict[str, Operation] = {}
        for _, is_wait, thread, issued in sorted(timeline):
            if (call := calls.get(issued)) is None:
                continue
            if is_wait:
                behind.setdefault(thread, []).append(_end(call))
                continue
            start, reach = ("start", rank, call.batch), ("reach", rank, issued)
            self._calls[rank, _end(call)] = call
            self.needs.setdefault(_end(call), []).append(start)
            # On gloo nothing says whether NCCL would give lone transfers a queue of their own.
            batch = batches.setdefault((thread, call.queue or lanes.group_of(call.lane)), [])
            if start not in self.needs:
                self.needs[reach], behind[thread] = behind.get(thread, []), [reach]
                self.needs[start] = [*map(_end, batch), reach]
                if call.peer is None and thread in collectives and self._has_one_order:
                    self.needs[start].append(_end(collectives[thread]))
                batch.clear()
            batch.append(call)
            if call.peer is None:
                collectives[thread] = call

    def steps(self, cycle: list[Event]) -> list[tuple[int, Operation, Operation]]:
        """Each rank on a cycle, with a call of its and the later one that this holds up."""
        found = []
        for place, (kind, rank, _) in enumerate(cycle):
            if kind == "start" and isinstance(rank, int):
                around = cycle[place:] + cycle[:place]
                first = next(event for event in reversed(around) if event[0] == "end")
                found.append((rank, self._calls[rank, first], self._calls[rank, around[1]]))
        return sorted(found, key=lambda step: (step[0], step[1].issued))


def _end(call: Operation) -> Event:
    return "end", call.lane, call.number


def _breach_of(steps: list[tuple[int, Operation, Operation]]) -> Breach:
    by_rank: dict[int, list[Operation]] = {}
    for rank, first, then in steps:
        calls = by_rank.setdefault(rank, [])
        calls += [call for call in (first, then) if call not in calls]
    shown = {
        rank: (called(calls[0]), called(calls[-1], "and then"))
        for rank, calls in list(by_rank.items())[:_MOST_RANKS]
    }
    more = f"The ring has {len(by_rank)} ranks. " * (len(by_rank) > _MOST_RANKS)
    if all(call.peer is None for calls in by_rank.values() for call in calls):
        advice = (
            "On a GPU each rank's first kernel can keep its second from starting: "
            "use one order on every rank."
        )
        title = "ranks issue the collectives of two groups in opposite orders"
        return Breach("group-order", title, shown, more + advice)
    advice = (
        "NCCL runs a group's calls in order, and a transfer ends only when both sides run it: "
        "put the sends and receives in one batch_isend_irecv, or pair them in one order."
    )
    return Breach(
        "ungrouped-sends", "transfers rely on a send being buffered", shown, more + advice
    )
