"""What ranks do outside a test's body is heard: in fixtures, between tests and as they exit."""

import re

import pytest
from inner_run import Project, each_costly_start_method
from needs import needs_sim

TWO = ("--dist-device=cpu", "--dist-world-size=2")


@pytest.fixture(scope="module")
def retirements(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("retirements"))
    project.copy("retirements")
    return project.run(*TWO, "-v", "-rE", "--dist-stall=0.1")


def teardown_error(run, group):
    found = re.search(
        rf"ERROR at teardown of {group}\.test_it _+\n(.*?)\n[_=]{{9}}", run.output, re.S
    )
    return found[1] if found else ""


@pytest.mark.parametrize(
    "group",
    [
        "RankThatWaits",
        "RanksThatAllWait",
        "RankThatIsSlow",
        "FailureOnItsWayOut",
        "RankThatWaitsInItsTeardown",
        "Isolated",
        "OwnFixtureOfA.*?",
    ],
)
def test_retired_ranks_tear_down_and_are_heard(retirements, group):
    assert re.search(
        "rank 1 failed in teardown.*leaked", teardown_error(retirements, f"Test{group}"), re.S
    )


def test_a_teardown_that_needs_peers_who_are_out_of_step_is_a_warning(retirements):
    assert not teardown_error(retirements, "TestOnlyItsPeersAreMissing")
    assert "ranks 0, 1 could not finish tearing down fixtures" in retirements.output
    assert "10 passed, 8 xfailed, 1 xpassed, 2 warnings, 8 errors" in retirements.output


def test_every_teardown_problem_is_reported(retirements):
    text = teardown_error(retirements, "TestSeveralAtOnce")
    for problem in ("AssertionError: leaked", "also leaked", "OSError: in the pytest process"):
        assert problem in text


def test_the_reason_for_each_replacement_can_be_seen(project, retirements):
    listed = retirements.output.partition(" ranks replaced ")[2]
    assert "the test failed as expected\n  test_retirements.py::TestRankThatWaits" in listed
    project.write(
        test_it="""
            import torch.distributed as dist

            def test_uneven(world):
                dist.new_group([0])
        """
    )
    output = project.run(*TWO, "-rP", "-p", "xdist", "-n1").output
    assert re.search(" Ranks replaced -+\nthe ranks differ in how many groups", output)


CRASHES = {
    "died while shutting down: SIGABRT": """
        import atexit, os

        def test_it(world):
            atexit.register(os.abort)

        def test_ordinary_and_last():
            pass
    """,
    "rank 1 died between tests (SIGKILL": """
        import os, pathlib, psutil, pytest, time

        def test_it(world):
            pathlib.Path(f"pid{world.rank}").write_text(str(os.getpid()))

        @pytest.mark.xfail
        def test_ordinary_and_last():
            rank = psutil.Process(int(pathlib.Path("pid1").read_text()))
            rank.kill()
            while rank.is_running():
                time.sleep(0.01)
    """,
}


@pytest.mark.parametrize("options", [["-p", "rerunfailures", "--reruns=1"], ["-p", "xdist", "-n1"]])
@pytest.mark.parametrize("message", CRASHES)
def test_a_crash_outside_any_test_fails_the_run(project, message, options):
    project.write(test_it=CRASHES[message])
    run = project.run(*TWO, *options)
    assert message in run.output
    assert run.status == 1


LATE_EXCEPTIONS = """
    import threading, time, warnings, pytest

    @pytest.fixture(scope="module")
    def warns_at_its_end():
        yield
        warnings.warn("from a teardown")

    def test_thread(world, warns_at_its_end):
        def fail():
            time.sleep(0.5)
            raise OSError("from a thread")

        threading.Thread(target=fail).start()

    def test_cycle(world):
        class Lost:
            def __del__(self):
                raise OSError("from a finalizer")

        lost = Lost()
        lost.itself = lost
"""


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest itself drops them before 8.4")
@each_costly_start_method
@pytest.mark.parametrize(("options", "status"), [([], 0), (["-Werror"], 1)])
def test_late_exceptions_are_warnings_as_in_pytest(project, method, options, status):
    project.write(test_it=LATE_EXCEPTIONS)
    run = project.run(*TWO, *options, f"--dist-start-method={method}")
    for source in ("thread", "finalizer", "teardown"):
        assert re.search(f"(OSError|UserWarning): from a {source}", run.output)
    assert run.status == status


def test_setup_only_reports_what_goes_wrong_in_fixtures(project):
    project.write(
        test_it="""
            import os, pytest, torch, torch.distributed as dist

            @pytest.fixture(params=["crashes", "deadlocks", "fails_to_end", "works"])
            def fixture(request, world):
                if request.param == "crashes":
                    os.abort()
                if request.param == "deadlocks":
                    dist.recv(torch.ones(1), 1 - world.rank)
                yield
                assert request.param != "fails_to_end"

            def test_it(fixture):
                pass
        """
    )
    run = project.run(*TWO, "--setup-only", "--dist-stall=0.1")
    assert list(run.outcomes.values()) == ["error", "error", "error", "passed"]


def test_exiting_with_status_0_hides_no_teardown_error(project):
    project.write(
        test_it="""
            import pytest

            @pytest.fixture(scope="session")
            def leak():
                yield
                raise OSError("leaked")

            def test_it(world, leak):
                pytest.exit("done", returncode=0)
        """
    )
    run = project.run(*TWO)
    assert "OSError: leaked" in run.output
    assert run.status == 1


@needs_sim
def test_no_wait_is_announced_for_a_rank_that_is_stuck_on_its_device(project):
    project.write(
        test_it="""
            import pytest, torch, torch.distributed as dist

            @pytest.fixture(scope="module")
            def lasting():
                yield

            def test_it(world, lasting):
                assert world.rank == 0
                dist.all_reduce(total := torch.ones(1, device=world.device))
                total.item()
        """
    )
    run = project.run("--dist-device=sim", "--dist-world-size=2")
    assert run.outcomes == {"test_it": "failed"}
    assert "rank 0 could not finish tearing down" in run.output
    assert "waiting for" not in run.output
