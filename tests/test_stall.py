"""The deadlock proof, on stream orders that only real accelerators produce."""

from collections import Counter

from pytest_distparallel.controller.stall import stuck_operations
from pytest_distparallel.messages import Operation, Position, Tally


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
