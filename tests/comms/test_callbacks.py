"""Work in flight whose callback could act is no deadlock, and other work hides none."""

import pytest


@pytest.fixture(scope="module")
def cases(module_project):
    module_project.copy("callbacks")
    options = ("--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.05", "--dist-timeout=60")
    return module_project.run(*options).cases


def test_a_callback_gets_its_chance(cases):
    assert [c.outcome for name, c in cases.items() if "_right_" in name] == ["passed"] * 4


def test_a_deadlock_beside_a_future_is_still_proved(cases):
    stuck = [case.text for name, case in cases.items() if "_stuck_" in name]
    assert len(stuck) == 3
    for text in stuck:
        assert text.startswith("deadlock: no rank can proceed")
        assert "rank 0  waits in recv #1 from rank 1" in text
