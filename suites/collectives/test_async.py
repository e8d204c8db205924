"""What the handle of an asynchronous collective promises."""

import torch

from pytest_distparallel.suites.collectives.forms import COLLECTIVES, all_reduce
from pytest_distparallel.suites.collectives.sweep import check, check_equal, optional, start, sweep
from pytest_distparallel.suites.collectives.trial import Case, Trial


def trial_of(world, form, serial=0):
    return Trial(world, Case(form, (1021,), async_op=True), None, range(world.size), serial)


def test_collectives_in_flight_may_be_waited_for_in_any_order(world):
    forms = [form for form in COLLECTIVES if form.required] * 2
    trials = [trial_of(world, form, serial) for serial, form in enumerate(forms)]
    for work in reversed([start(trial) for trial in trials]):
        work.wait()
    check(*trials)


def test_an_average_can_be_used_at_once(world):
    """A division queued on another stream would land after the read, at least sometimes."""
    cases = [Case(all_reduce, (65_537,), op="AVG", async_op=n % 2 == 1) for n in range(8)]
    sweep(world, cases)


def test_work_is_completed_after_a_wait_and_a_device_synchronize(world):
    trial = trial_of(world, all_reduce)
    work = start(trial)
    work.wait()
    torch.get_device_module(world.device).synchronize()
    check_equal({"is_completed": work.is_completed()}, {"is_completed": True})
    check(trial)


def test_the_future_holds_the_result(world):
    """DistributedDataParallel's communication hooks wait in this way."""
    trial = trial_of(world, all_reduce)
    work = start(trial)
    with optional(world):
        future = work.get_future()
    (result,) = future.wait()
    check(trial)
    check_equal(trial.reduced().mismatch(result.cpu()), None)
