"""Logs, --setup-show, tee-sys and warnings reach the user, labelled by rank."""

import re

import pytest
from inner_run import Project, on_cpu_and_sim

TESTS = """
    import logging, os, warnings, pytest, torch.distributed as dist

    log = logging.getLogger("lib")

    @pytest.fixture(scope="module")
    def model(world):
        log.info("building")
        yield
        log.info("dropping")

    def test_ordinary():
        log.info("from pytest")

    def test_ranks(world, model):
        log.debug("for the file")
        log.info("two lines, 100%%\\nof rank %d", world.rank)
        print("printed")
        warnings.warn("on all")
        if world.rank == 1:
            warnings.warn("on one")

    def test_crash(world):
        dist.barrier()
        if world.rank == 1:
            log.error("last words")
            os.abort()
"""


@pytest.fixture(scope="module", params=on_cpu_and_sim(also_under="spawn"))
def run(request, tmp_path_factory):
    device, method = request.param
    project = Project(tmp_path_factory.mktemp("live"))
    project.write(test_it=TESTS)
    return project.run(
        *(f"--dist-device={device}", f"--dist-start-method={method}", "--dist-world-size=2"),
        *("--log-cli-level=INFO", "--log-cli-format=live %(message)s"),
        *("--log-file=log.txt", "--log-file-level=DEBUG", "--log-file-format=%(name)s %(message)s"),
        *("--setup-show", "--capture=tee-sys", "--show-capture=no"),
    )


def test_the_live_log_comes_under_its_test(run):
    shown = run.output.partition("::test_ranks")[2].partition("::test_crash")[0]
    for rank in (0, 1):
        assert f"[rank {rank}] live two lines, 100%\n[rank {rank}] of rank {rank}\n" in shown
    assert shown.index("live log setup") < shown.index("live building")
    assert shown.count("live log call") == 1
    assert "for the file" not in shown
    assert "[rank 1] live last words" in run.output


def test_the_log_file_has_each_record_once(run):
    lines = (run.log.parent / "log.txt").read_text().splitlines()
    ours = [line for line in lines if "lib " in line]
    texts = ("building", "for the file", "two lines, 100%")
    expected = [f"[rank {rank}] lib {text}" for rank in (0, 1) for text in texts]
    assert ours[0] == "lib from pytest"
    assert sorted(ours[1:]) == sorted(
        [*expected, "[rank 1] lib last words", "[rank 0] lib dropping"]
    )


def test_tee_sys_shows_and_keeps(run):
    assert "\n[rank 1] printed\n" in run.output
    assert "[rank 1] printed" in run.cases["test_ranks"].output


def test_setup_show(run):
    assert re.search(r"^\[rank 1\] +SETUP +M model \(fixtures used: world\)$", run.output, re.M)
    assert re.search(r"^\[rank 0\] +TEARDOWN M model$", run.output, re.M)


def test_warnings_name_their_ranks(run):
    assert "UserWarning: on all [ranks 0, 1]" in run.output
    assert "UserWarning: on one [rank 1]" in run.output


def test_setup_plan_runs_nothing(project, two_ranks):
    project.write(test_it=TESTS)
    run = project.run(*two_ranks, "--setup-plan", "--log-cli-level=INFO")
    assert re.search(r"^\[rank 1\] +SETUP +M model", run.output, re.M)
    assert re.search(r"^\[rank 1\] +test_it.py::test_ranks \(fixtures used", run.output, re.M)
    assert ("building" in run.output, run.status) == (False, 0)
