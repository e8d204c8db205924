"""The benchmark of harnesses, run for real on a few tests."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from shell import kept_variables

ROOT = Path(__file__).parent.parent


def python(*arguments):
    command, env = [sys.executable, *arguments], kept_variables()
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


def test_a_run_that_lacks_a_plugin_gives_no_figure():
    program = """
from benchmarks.harnesses.running import Harness, pytest_with
from benchmarks.harnesses.turns import Rival, take_turns
from benchmarks.harnesses.workloads import Workload

harness = Harness(pytest_with().loading("xdist").command, plugins=["xdist", "timeout"])
take_turns({"it": Rival(harness, Workload({"test_it.py": "def test_it(): pass"}, 1))}, 1)
"""
    errors = python("-c", program).stderr
    assert "timeout was not loaded" in errors and "xdist was not loaded" not in errors


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="a main thread is known by its id")
def test_ratios_come_with_both_figures(tmp_path):
    options = "--only", "with_plugins", "cpu_time", "--scale=0.02", f"--out={tmp_path}"
    run = python("-m", "benchmarks.harnesses", *options)
    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads((tmp_path / "harnesses.json").read_text())
    theirs, ours = (results["with_plugins"][name] for name in ("torchrun", "ours"))
    row = rf"with_plugins +{theirs / ours:.2f} x  = +{theirs:.2f} / +{ours:.2f}"
    assert re.search(row, run.stdout)
    assert {"ours, pytest process", "ours, host and templates"} < set(results["cpu_time"])
    assert results["cpu_time"]["ours, 4 ranks' main threads"] > 0
    assert (tmp_path / "harnesses.png").is_file()
