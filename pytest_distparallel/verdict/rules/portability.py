"""What gloo forgives in a single call or pair of calls, and NCCL does not.

On an accelerator, calls on CPU tensors are held only to the rules on shapes and strides, since gloo
carries them on a cluster too. The lists of `all_to_all` are not compared between ranks for their
memory format.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Parcel
from pytest_distparallel.verdict.findings import Activity, Breach
from pytest_distparallel.verdict.rule_names import Rule
from pytest_distparallel.verdict.rules.agreement import breach_of_part, parts_of
from pytest_distparallel.verdict.rules.evidence import Evidence, breach_by, called, ends_of

_ONE_SHAPE = "Elements pair up by their place in memory, whatever the shape: use one shape."
_ONE_FORMAT = "NCCL moves the bytes as they lie, so values change places: use one memory format."
_REFUSED = "a call that NCCL refuses"
_FLAWS: dict[str, tuple[Rule, str, str]] = {
    "strided": (
        "strides",
        "a call was given a tensor that is not contiguous",
        "NCCL refuses it or ignores its strides: pass tensor.contiguous(), and copy "
        "the result back.",
    ),
    "formats": ("memory-format", "a call's tensors differ in memory format", _ONE_FORMAT),
    "unwritten": (
        "memory-format",
        "a call was given an output that is not contiguous",
        "This torch's NCCL backend reduces into a copy, and never writes it: pass a plain one.",
    ),
    "dtype": (
        "refused-call",
        _REFUSED,
        "It has no such dtype: convert the tensor, or move a view of it as uint8.",
    ),
    "bitwise": (
        "refused-call",
        _REFUSED,
        "It has no bitwise reductions: use MIN or MAX on one flag an element.",
    ),
}


def any_source(evidence: Evidence) -> Iterator[Breach]:
    for rank, call in evidence.open_receives:
        if call.is_portable:
            advice = "NCCL has no such receive, and raises: name the source."
            yield Breach("any-source", "a receive from any source", {rank: (called(call),)}, advice)


def tags(evidence: Evidence) -> Iterator[Breach]:
    """Pairs transfers as NCCL does: by their order between two ranks."""
    lines: dict[tuple[object, ...], dict[str, list[Operation]]] = {}
    unsure = {(lanes.group_of(call.lane), rank) for rank, call in evidence.open_receives}
    for history in evidence.histories.values():
        for call in history.operations:
            group = lanes.group_of(call.lane)
            if (
                call.is_portable
                and call.peer is not None
                and (group, call.members[1]) not in unsure
            ):
                ends = lines.setdefault((group, *call.members), {"send": [], "recv": []})
                ends[call.name].append(call)
    for ends in lines.values():
        for send, receive in zip(ends["send"], ends["recv"], strict=False):
            if send.tag != receive.tag:
                yield breach_by(
                    "tags",
                    "transfers rely on their tags",
                    ends_of(send, receive),
                    "NCCL ignores tags, and would pair these two: receive in the order of sending.",
                )


def larger_receives(evidence: Evidence) -> Iterator[Breach]:
    for send, receive in evidence.transfers:
        if send.is_portable and receive.is_portable and send.nbytes < receive.nbytes:
            yield breach_by(
                "receive-size",
                "ranks disagree on the size of a transfer",
                ends_of(send, receive),
                "gloo leaves the rest of the buffer as it was, and NCCL needs equal sizes: "
                "send the size first.",
            )


def shapes(evidence: Evidence) -> Iterator[Breach]:
    for send, receive in evidence.transfers:
        if send.is_strict and any(map(_differ_in_shape, send.sends, receive.receives)):
            title = "ranks disagree on the shape of a transfer"
            yield breach_by("shapes", title, ends_of(send, receive), _ONE_SHAPE)
        elif _differ_in_order(send, receive):
            steps = {
                rank: (Activity(f"gave shape {call.shapes[0][1]} to {call.name}", call.site),)
                for rank, call in ends_of(send, receive).items()
            }
            title = "ranks disagree on the memory format of a transfer"
            yield Breach("memory-format", title, steps, _ONE_FORMAT, ends_of(send, receive))
    for calls in evidence.collectives:
        first = calls[min(calls)]
        if not first.is_strict:
            continue
        if shown := _differing_shapes(calls):
            steps = {
                rank: (Activity(f"gave shape {shape} to {call.name}", call.site),)
                for rank, shape in shown.items()
                if (call := calls[rank])
            }
            title = f"ranks disagree on the shape in collective #{first.number} of {first.group}"
            yield Breach("shapes", title, steps, _ONE_SHAPE, calls)
        else:
            for part in parts_of(calls):
                if _differ_in_shape(*part[2:]):
                    yield breach_of_part("shapes", "shapes", calls, part, _ONE_SHAPE)


def _differ_in_shape(sent: Parcel, expected: Parcel) -> bool:
    # Bytes of one shape may hold numbers of another, and other formats break another rule.
    differs = sent[0] == expected[0] and sent[2] == expected[2] and [*sent[1]] != [*expected[1]]
    # One number has no order to get wrong, and torch's pipelines receive a scalar in shape [1].
    return differs and math.prod(sent[1]) > 1


def _differ_in_order(send: Operation, receive: Operation) -> bool:
    sent, expected = ([(p[0], *p[1]) for p in parts] for parts in (send.sends, receive.receives))
    shown = [[shape for _, shape in call.shapes] for call in (send, receive)]
    return sent == expected and all(shown) and shown[0] != shown[1]


def _differing_shapes(calls: Mapping[int, Operation]) -> dict[int, str]:
    is_strided = any(call.flaw and call.flaw.kind == "strided" for call in calls.values())
    if is_strided or len({call.signature for call in calls.values()}) > 1:
        return {}
    by_size: dict[int, dict[int, list[str]]] = {}
    for rank, call in calls.items():
        for size, shape in call.shapes:
            by_size.setdefault(size, {}).setdefault(rank, []).append(shape)
    for size, by_rank in by_size.items():
        shown = {rank: " and ".join(found) for rank, found in by_rank.items()}
        if size > 1 and len(set(shown.values())) > 1:
            return shown
    return {}


def flaws(evidence: Evidence) -> Iterator[Breach]:
    for rank, calls in evidence.calls.items():
        for call in calls:
            if call.flaw:
                rule, title, advice = _FLAWS[call.flaw.kind]
                step = Activity(f"gave {call.flaw.given} to {call.name}", call.site)
                yield Breach(rule, title, {rank: (step,)}, advice)
