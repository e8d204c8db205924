"""While the pytest process waits for ranks, no alarm goes off in it."""

import signal
from unittest import mock

from pytest_distparallel.integrations.timeout import TimeoutGuard


def test_an_alarm_is_held_and_set_again_whatever_clock_the_test_has():
    before = signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        with mock.patch("time.monotonic") as clock, TimeoutGuard(()).paused() as seconds:
            assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
        assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= seconds <= 1000
        assert not clock.called
    finally:
        signal.setitimer(signal.ITIMER_REAL, *before)
