"""The extension builds itself once, and says in one line why if it cannot."""

import os
import signal
import sys

import pytest
from inner_run import PATIENCE, wait_for
from needs import needs_sim

from pytest_distparallel.sim.building import Unavailable, check_torch

SIM = ("--dist-device=sim", "--dist-world-size=2")
BUILDING = "distparallel: building the simulated device"


@pytest.fixture
def cache(project):
    project.write(test_it="def test_it(world): pass")
    return {"TORCH_EXTENSIONS_DIR": str(project.folder / "a cache")}


def assert_refused(run, cause):
    assert run.status == pytest.ExitCode.USAGE_ERROR
    (line,) = [line for line in run.output.splitlines() if line and BUILDING not in line]
    assert line.startswith("ERROR: --dist-device=sim: ") and cause in line


def end_a_build(project, cache, how):
    run = project.start(*SIM, env=cache)
    wait_for(lambda: list(project.folder.glob("a cache/*/*/*/build.ninja")))
    run.process.send_signal(how)
    return run.finish(linger=PATIENCE)


@needs_sim
def test_ctrl_c_ends_a_build_without_a_traceback(project, cache):
    run = end_a_build(project, cache, signal.SIGINT)
    assert run.status == pytest.ExitCode.INTERRUPTED and "Traceback" not in run.output


@needs_sim
def test_one_build_serves_runs_that_start_together_after_one_was_killed(project, cache):
    end_a_build(project, cache, signal.SIGKILL)
    assert not list(project.folder.glob("a cache/**/*.so"))
    project.write(getopt="raise SystemExit('the builder imported a file of the project')")

    runs = [project.start(*SIM, *more, env=cache) for more in [(), ("-p", "xdist", "-n2", "-q")]]
    assert [run.finish(patience=3 * PATIENCE).status for run in runs] == [0, 0]
    assert sum(run.output.count(BUILDING) for run in runs) == 1
    (log,) = project.folder.glob("a cache/*/torch-*/build.log")
    assert "-Wall -Wextra" in log.read_text() and "warning" not in log.read_text()
    assert not [path for path in log.parent.iterdir() if path.is_dir()]

    later = project.run(*SIM, env=cache | {"CXX": "absent"})
    assert later.status == 0 and BUILDING not in later.output

    # A file that is cut short is built again, which now cannot be done.
    (library,) = log.parent.glob("*.so")
    os.truncate(library, library.stat().st_size // 5)
    assert_refused(project.run(*SIM, env=cache | {"CXX": "absent"}), "needs a C++20 compiler")


@needs_sim
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CXX": "absent"}, "needs a C++20 compiler, and there is no absent"),
        ({"PATH": os.path.dirname(sys.executable), "CXX": ""}, "there is no c++"),
        ({"CXX": "false"}, "the build failed"),
        ({"TORCH_EXTENSIONS_DIR": os.devnull}, "set TORCH_EXTENSIONS_DIR"),
        ({"TORCH_EXTENSIONS_DIR": "long" * 100}, "set TORCH_EXTENSIONS_DIR"),
    ],
)
def test_a_build_that_cannot_work_is_a_usage_error(project, cache, variables, cause):
    assert_refused(project.run(*SIM, env=cache | variables), cause)


def test_an_older_torch_is_a_usage_error(project, cache):
    project.write(older="import torch; torch.__version__ = '2.8.0'")
    assert_refused(project.run(*SIM, "-p", "older", env=cache), "2.13 or later, and this is 2.8.0")


@pytest.mark.parametrize("version", ["1.13.1", "2.2.0", "2.12.1"])
def test_an_older_torch_is_refused(version):
    with pytest.raises(Unavailable, match=version):
        check_torch(version, has_gloo=True)


@pytest.mark.parametrize("version", ["2.13.0+cpu", "2.17.0.dev1", "2.130.0", "3.0.0a0+git1f"])
def test_a_newer_torch_is_held_only_to_having_gloo(version):
    check_torch(version, has_gloo=True)
    with pytest.raises(Unavailable, match="gloo"):
        check_torch(version, has_gloo=False)


def test_the_backend_without_its_device_points_to_the_option(project, cache):
    run = project.run("--dist-backend=simccl", env=cache)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "name its device with --dist-device" in run.output


def test_other_devices_need_no_compiler_and_auto_is_never_simulated(project, cache):
    run = project.run("--dist-world-size=1", env=cache | {"CXX": "absent"})
    assert run.status == 0 and "simulated" not in run.output
    assert not (project.folder / "a cache").exists()
