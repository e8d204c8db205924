"""The scaling sweep, run for real on two ranks with tiny models."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from shell import kept_variables

ROOT = Path(__file__).parent.parent
CRASH_WHEN_OFFLOADING_SHARDS = """
import os, signal
from pytest_distparallel.suites.hybrid.training import Trainer

step = Trainer.step

def crashing_step(self, batch):
    if self.recipe.layout.tp > 1 and self.recipe.offload and self.mesh.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    step(self, batch)

Trainer.step = crashing_step
"""


def sweep(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.scaling", f"--out={folder}", *arguments],
        cwd=ROOT,
        env=kept_variables() | {"PYTHONPATH": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The model that is too large comes first, so that every other point runs after a failure."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the memory limit on CPU")
    pytest.importorskip("matplotlib")
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "crash.py").write_text(CRASH_WHEN_OFFLOADING_SHARDS)
    process = sweep(
        folder,
        *("--sizes", "1x20000", "2x8"),
        *("--context=6", "--warmup=1", "--steps=3", "--memory-limit=0.5"),
        *("--dist-world-size=2", "--dist-device=cpu", "--dist-import=crash"),
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process, folder, json.loads((folder / "scaling.json").read_text())


def name_of(result):
    return "{dp}x{tp}x{pp} {layers}x{width}".format(**result) + " offload" * result["offload"]


def test_failures_are_recorded_and_the_sweep_goes_on(run):
    *_, document = run
    results = {name_of(result): result for result in document["results"]}

    assert {name: result["outcome"] for name, result in results.items()} == {
        "2x1x1 1x20000": "out_of_memory",
        "2x1x1 1x20000 offload": "out_of_memory",
        "1x2x1 1x20000": "out_of_memory",
        "1x2x1 1x20000 offload": "out_of_memory",
        "1x1x2 1x20000": "skipped",
        "1x1x2 1x20000 offload": "skipped",
        "2x1x1 2x8": "ok",
        "2x1x1 2x8 offload": "ok",
        "1x2x1 2x8": "ok",
        "1x2x1 2x8 offload": "crashed",
        "1x1x2 2x8": "ok",
        "1x1x2 2x8 offload": "ok",
    }
    assert document["complete"]
    crashed = results["1x2x1 2x8 offload"]
    assert "rank 1" in crashed["message"] and "SIGKILL" in crashed["message"]
    assert crashed["step_seconds"] is None


def test_figures_come_from_the_timed_steps(run):
    *_, document = run
    finished = [result for result in document["results"] if result["outcome"] == "ok"]

    assert finished
    for result in finished:
        assert len(result["each_step_seconds"]) == 3
        assert result["step_seconds"] == statistics.median(result["each_step_seconds"])
        assert result["tokens_per_second"] == pytest.approx(4 * 6 / result["step_seconds"])
        assert result["peak_memory_bytes"] > 0
        assert len(result["losses"]) == 4
        assert result["losses"][-1] < result["losses"][0]


def test_parameter_count_is_exact_under_every_layout(run):
    *_, document = run
    for result in document["results"]:
        width, vocabulary, context = result["width"], 31, 6
        layer = 12 * width**2 + 13 * width
        ends = (vocabulary + context) * width + 2 * width + (width + 1) * vocabulary
        assert result["parameters"] == result["layers"] * layer + ends


def test_progress_and_plot(run):
    process, folder, _ = run

    lines = [line for line in process.stdout.splitlines() if line.startswith("[")]
    assert [line.split()[0] for line in lines] == [f"[{n}/12]" for n in range(1, 13)]
    assert "out of memory" in lines[0] and "tokens/s" in lines[-1]
    assert (folder / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--layouts=2x2", "as in 2x1x2"),
        ("--sizes=0x8", "as in 4x128"),
        ("--memory-limit=nan", "GiB above 0"),
        ("--step=3", "unknown argument --step=3"),
    ],
)
def test_bad_argument_is_named(tmp_path, argument, message):
    process = sweep(tmp_path, argument)

    assert process.returncode == 2
    assert message in process.stderr
    assert not list(tmp_path.iterdir())
