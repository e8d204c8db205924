"""A distributed test runs on its ranks, or fails."""

import pytest

TWO = ("--dist-device=cpu", "--dist-world-size=2")
FAILS_ON_RANK_ONE = """
    import os, pytest

    @pytest.mark.xfail(raises=pytest.fail.Exception)
    @pytest.mark.world(2)
    def test_marked():
        assert os.environ.get("RANK") != "1"

    def test_unmarked():
        assert os.environ.get("RANK") != "1"
"""


def test_a_collection_error_under_xdist_keeps_no_test_from_its_ranks(project):
    project.write(test_it=FAILS_ON_RANK_ONE, test_broken="import nowhere")
    run = project.run(*TWO, "-p", "xdist", "-n1")
    assert run.cases["test_marked"].text.count("rank 1 failed") == 1


@pytest.mark.parametrize(("options", "other"), [([], "passed"), (["--dist-all"], "failed")])
def test_a_test_that_another_plugin_runs_in_one_process_fails(project, options, other):
    project.write(
        test_it=FAILS_ON_RANK_ONE,
        conftest="""
            from _pytest.runner import runtestprotocol

            def pytest_runtestloop(session):
                for item in session.items:
                    runtestprotocol(item)
                return True
        """,
    )
    run = project.run(*TWO, *options)
    assert run.outcomes == {"test_marked": "failed", "test_unmarked": other}
    assert "was about to run in the pytest process" in run.cases["test_marked"].text
