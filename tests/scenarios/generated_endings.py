"""Runs the cases in cases.json, which tests/endings.py describes. Each is a class of two tests."""

import atexit
import ctypes
import json
import os
import random
import time
from pathlib import Path

import pytest
import torch.distributed as dist

GROUPS = {"all": [0, 1, 2], "low": [0, 1], "high": [1, 2]}
# Only for cases in which a rank hangs.
DEADLINE = 5


@pytest.fixture(scope="session")
def groups(world):
    return {"all": None, "low": dist.new_group([0, 1]), "high": dist.new_group([1, 2])}


def marker(kind, condition=True):
    raises = None if kind.startswith("any") else NotImplementedError
    return pytest.mark.xfail(condition, reason=kind, raises=raises, strict=kind.endswith("strict"))


def end(ending):
    match ending:
        case "fail":
            raise ValueError("planted")
        case "named":
            raise NotImplementedError("planted")
        case "mimic":
            raise RuntimeError("planted: Connection reset by peer")
        case "skip" | "xfail":
            getattr(pytest, ending)("planted")
        case "crash":
            ctypes.string_at(0)
        case "exit":
            os._exit(0)
        case "hang":
            time.sleep(1000)


def let_peers_out(folder, call, group):
    """A death just after a call can break it for a peer that is not yet out of it."""
    (folder / f"{call}-{dist.get_rank()}").touch()
    while len(list(folder.glob(f"{call}-*"))) < len(GROUPS[group]):
        time.sleep(0.002)


def class_for(seed, case):
    scripts = case["scripts"]
    hangs = any(script["ending"] == "hang" for script in scripts)

    def reach(phase, rank):
        # The longest is longer than the grace that ranks get once a test has failed.
        delays = [0] * 30 + [0.1] * 5 + [1.4] * (not hangs)
        time.sleep(random.Random(f"{seed} {rank} {phase}").choice(delays))
        if scripts[rank]["phase"] == phase:
            end(scripts[rank]["ending"])

    @pytest.mark.world(3)
    class Case:
        late = (marker(case["late"]),) if case["late"] else ()

        @pytest.fixture(scope="class")
        @classmethod
        def wider(cls, world):
            yield
            match scripts[world.rank]["wider"]:
                case "barrier":
                    dist.barrier()
                case "raises":
                    raise AssertionError(f"leak on {world.rank}")
                case "crashes":
                    os.abort()

        @pytest.fixture
        def own(self, world, groups, request, dist_tmp_path):
            let_peers_out(dist_tmp_path, "groups", "all")
            if scripts[world.rank]["wider"]:
                request.getfixturevalue("wider")
            if scripts[world.rank]["crashes_at_exit"]:
                atexit.register(ctypes.string_at, 0)
            reach("setup", world.rank)
            yield
            reach("teardown", world.rank)

        @pytest.mark.world(
            3,
            isolate=case["isolate"] or any(script["crashes_at_exit"] for script in scripts),
            timeout=DEADLINE if hangs else None,
        )
        def test_case(self, world, groups, own, dist_tmp_path):
            barriers = scripts[world.rank]["barriers"]
            for index, group in enumerate(barriers):
                dist.barrier(groups[group])
                let_peers_out(dist_tmp_path, f"{group}{barriers[:index].count(group)}", group)
            reach("call", world.rank)

        def test_next(self, world):
            dist.barrier()

    for rank, script in enumerate(scripts):
        if script["marker"]:
            marker(script["marker"], f"os.environ['RANK'] == '{rank}'")(Case.test_case)
    return Case


for seed, case in json.loads(Path(__file__).with_name("cases.json").read_text()).items():
    globals()[f"Test{seed}"] = class_for(seed, case)
