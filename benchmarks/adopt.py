"""Times a file of DTensorTestBase tests under their own harness, and under --dist-adopt.

Fails if any outcome differs, or if the full file is not at least 15 times faster.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

FULL_SIZE = 20
TARGET = 15

HEADER = """
import unittest

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.common_distributed import skip_if_lt_x_gpu
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms


class TestDTensor(DTensorTestBase):
    world_size = 4
    device_type = "cpu"
    backend = "gloo"

    def check(self, function, placement, error=0):
        whole = torch.randn(8, 8)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [placement])
        self.assertEqual(function(sharded).full_tensor(), function(whole) + error)
"""
FUNCTIONS = ("x + x", "x @ x", "x.sum(0)", "x.softmax(1)", "x.t().relu()", "x.view(-1, 8, 1)")
PLACEMENTS = ("Shard(0)", "Shard(1)", "Replicate()")
# Some tests do not pass, so that equal outcomes mean something: decorator, error, outcome.
UNUSUAL = {
    6: ("@skip_if_lt_x_gpu(8)", 0, "skipped"),
    12: ("@unittest.expectedFailure", 1, "xfailed"),
    18: ("", 1, "failed"),
}


def write_tests(file: Path, count: int) -> dict[str, str]:
    """Returns the outcome that each test should have."""
    source, outcomes = HEADER, {}
    for number in range(count):
        decorator, error, outcome = UNUSUAL.get(number, ("", 0, "passed"))
        turn, index = divmod(number, len(FUNCTIONS))
        function, placement = FUNCTIONS[index], PLACEMENTS[turn % len(PLACEMENTS)]
        source += f"""
    {decorator}
    @with_comms
    def test_{number:02}(self):
        self.check(lambda x: {function}, {placement}, {error})
"""
        outcomes[f"test_{number:02}"] = outcome
    file.write_text(source)
    return outcomes


def outcome_of(case: ElementTree.Element) -> str:
    for element in case:
        if element.tag == "skipped":
            return "xfailed" if element.get("type") == "pytest.xfail" else "skipped"
        if element.tag in ("failure", "error"):
            return "failed"
    return "passed"


def run_pytest(folder: Path, label: str, *options: str) -> tuple[float, dict[str, str], str]:
    """The wall time of the whole process, each test's outcome, and the output."""
    junit = folder / f"{label}.xml"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GLOO_SOCKET_IFNAME": loopback}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", f"--junitxml={junit}", *options],
        cwd=folder,
        # Our ranks get one thread each, so the harness's processes do too.
        env=os.environ | variables | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    seconds = time.perf_counter() - started
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    return seconds, {case.get("name", ""): outcome_of(case) for case in cases}, done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=FULL_SIZE, help="how many (default 20)")
    count = parser.parse_args().tests
    if count < 1:
        parser.error("--tests must be at least 1")
    runs = {"adopted": ("-p", "distparallel", "--dist-adopt", "--dist-device=cpu"), "own": ()}
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        expected = write_tests(Path(folder, "test_dtensor.py"), count)
        for label, options in runs.items():
            seconds[label], outcomes, output = run_pytest(Path(folder), label, *options)
            print(f"{label:8} {seconds[label]:6.1f} s   {output.splitlines()[-1].strip('= ')}")
            if outcomes != expected:
                print(f"{output}\nexpected {expected}\nbut got {outcomes}")
                return 1
    ratio = seconds["own"] / seconds["adopted"]
    print(f"all {count} outcomes are equal; {ratio:.1f} times faster on {os.cpu_count()} cores")
    if count >= FULL_SIZE and ratio < TARGET:
        print(f"the target is {TARGET} times")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
