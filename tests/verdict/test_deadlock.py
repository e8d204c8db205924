"""The deadlock proof, on stream orders that only real accelerators produce."""

from collections import Counter

import pytest

from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.lanes import transfer_lane
from pytest_distparallel.protocol.messages import Position
from pytest_distparallel.verdict.deadlock import stuck_operations


def synchronizing(*groups, queued_at_once=True):
    """A rank that has issued one all_reduce on each group in turn, and now waits for them all."""
    seen, operations = Counter(), []
    for index, group in enumerate(groups):
        seen[group] += 1
        fields = (group, (0, 1), group, seen[group], "same", "", None)
        operations.append(Operation(10 * index, "all_reduce", *fields))
    return Position(
        clock=0,
        phase="call",
        blocked=True,
        waits=[[operation.issued for operation in operations]],
        tally=Tally({group: ((0, 1), calls, 0) for group, calls in seen.items()}),
        operations=operations,
        queued=[(op.issued, op.issued + (1 if queued_at_once else 99)) for op in operations],
    )


def test_opposite_orders_on_two_groups_block_both_streams():
    stuck = stuck_operations({0: synchronizing("a", "b"), 1: synchronizing("b", "a")})
    assert {rank: operation.group for rank, operation in stuck.items()} == {0: "a", 1: "b"}


def test_the_same_order_is_only_slow():
    assert not stuck_operations({0: synchronizing("a", "b", "a"), 1: synchronizing("a", "b", "a")})


def test_opposite_orders_are_fine_if_both_are_issued_before_either_is_waited_for():
    first, second = (synchronizing(*order, queued_at_once=False) for order in ("ab", "ba"))
    assert not stuck_operations({0: first, 1: second})


def test_one_rank_that_can_finish_its_wait_may_yet_free_the_other():
    assert not stuck_operations({0: synchronizing("a", "b"), 1: synchronizing("a")})


def transferring(rank, *calls, batched=False, queue="group"):
    """One of two ranks, which has issued a send and a receive in some order and waits for both."""
    operations = []
    for index, name in enumerate(calls):
        ends = (rank, 1 - rank) if name == "send" else (1 - rank, rank)
        fields = ("group", ends, transfer_lane("group", 0, *ends), 1, "4", "", None, 1 - rank)
        operations.append(Operation(index, name, *fields, 0, queue, 0 if batched else index))
    tally = Tally({operation.lane: (operation.members, 1, 0) for operation in operations})
    return Position(0, "call", True, [[1]], tally=tally, operations=operations)


def test_a_send_holds_up_the_receive_behind_it_in_its_queue():
    stuck = stuck_operations({rank: transferring(rank, "send", "recv") for rank in (0, 1)})
    assert [operation.name for operation in stuck.values()] == ["send", "send"]


@pytest.mark.parametrize("options", [{"batched": True}, {"queue": None}])
def test_transfers_that_run_together_do_not_hold_one_another_up(options):
    assert not stuck_operations({r: transferring(r, "send", "recv", **options) for r in (0, 1)})


def test_transfers_in_matching_order_get_through_their_queues():
    first, second = transferring(0, "send", "recv"), transferring(1, "recv", "send")
    assert not stuck_operations({0: first, 1: second})
