"""Each planted expert-parallel bug turns a suite test red, with a message that points at it."""

import pytest
import torch
from planted_expert_bugs import BUGS

from pytest_distparallel import WrongResult

pytestmark = pytest.mark.world(4)


@pytest.mark.parametrize("name", BUGS)
def test_bug_is_caught(world, monkeypatch, name):
    """In float32 alone: bfloat16 takes far longer, and hides the 2% that one norm is off by."""
    bug = BUGS[name]

    bug.plant(monkeypatch)

    with pytest.raises(WrongResult, match=f"(?s){bug.message}"):
        bug.caught_by(world=world, dtype=torch.float32)
