"""Each planted context-parallel bug turns a suite test red, with a message that points at it."""

import pytest
from planted_context_bugs import BUGS

from pytest_distparallel import WrongResult

pytestmark = pytest.mark.world(4)


@pytest.mark.parametrize("name", BUGS)
def test_bug_is_caught(world, monkeypatch, name):
    bug = BUGS[name]

    bug.plant(monkeypatch)

    with pytest.raises(WrongResult, match=f"(?s){bug.message}"):
        bug.caught_by(world, world.mesh(cp=-1).get_group())
