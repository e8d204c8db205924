"""Each planted bug turns a bundled suite test red, with a message that points at it."""

import inspect

import pytest
import torch
from planted_bugs import BUGS, wrap

from pytest_distparallel import WrongResult
from pytest_distparallel.suites.gpt.model import GPTConfig

pytestmark = pytest.mark.world(4)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BUGS)
def test_bug_is_caught(world, monkeypatch, name, dtype_name):
    bug, dtype = BUGS[name], getattr(torch, dtype_name)
    group = world.mesh(tp=-1).get_group()
    offered = {"world": world, "group": group, "dtype": dtype, "dtype_name": dtype_name}
    wanted = inspect.signature(bug.caught_by).parameters
    wrap(monkeypatch, GPTConfig, "fitting", lambda fit, **given: fit(**{"dtype": dtype, **given}))

    bug.plant(monkeypatch)

    with pytest.raises(WrongResult, match=f"(?s){bug.message}"):
        bug.caught_by(**{key: value for key, value in offered.items() if key in wanted})
