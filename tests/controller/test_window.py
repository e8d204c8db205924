"""Ranks run ahead of the reports, and nothing that a user sees depends on it."""

import re
import textwrap

import pytest
from inner_run import wait_for

TWO = ("--dist-device=cpu", "--dist-world-size=2")
PLUGINS = ("-p", "timeout", "-p", "xdist", "-p", "rerunfailures")
TESTS = """
import os, pathlib, signal, subprocess, sys, time, warnings
import pytest, torch, torch.distributed as dist
from conftest import PYTEST

@pytest.mark.parametrize("number", range(7))
def test_it(world, number, record_property):
    if world.rank == 0:
        with open("began", "a") as file:
            file.write(str(number))
    print("output of", number)
    warnings.warn(f"warning of {{number}}")
    record_property("number", number)
    dist.all_reduce(torch.ones(1))
    if number == 3:
{third}
"""
EARLY_READ = "x = torch.ones(1); work = dist.all_reduce(x, async_op=True); x.sum(); work.wait()"
# It has no hook, which would make the window one. The first report waits for the fourth test.
LAGGING = """
import os, pathlib, signal, time, pytest
from pytest_distparallel.controller.reports import Replay
from pytest_distparallel.verdict import window

PYTEST = os.getpid()
window.LONGEST_WINDOW = window.SLOW_TEST = 600
report = Replay.setup_and_call

def late_report(self, replaced):
    deadline = time.monotonic() + {patience}
    while self._item.name == "test_it[0]" and time.monotonic() < deadline:
        if "3" in pathlib.Path("began").read_text():
            pathlib.Path("lagged").touch()
            {then}
            break
        time.sleep(0.01)
    report(self, replaced)

Replay.setup_and_call = late_report
"""


def write(project, third="pass", then="pass", patience=60, hooks=""):
    conftest = LAGGING.format(patience=patience, then=then) + textwrap.dedent(hooks)
    project.write(conftest=conftest, test_it=TESTS.format(third=textwrap.indent(third, " " * 8)))


def began(project):
    return (project.folder / "began").read_text()


def has_lagged(project):
    return (project.folder / "lagged").exists()


def test_the_reports_are_those_of_a_run_of_one_test_at_a_time(project):
    def reports(*options):
        run = project.run(*TWO, *PLUGINS, "--timeout=200", "-v", "-rA", *options)
        assert run.status == 0
        return re.sub(r"\w+\.xml|in [\d.]+s.*|=+", "", run.output)

    write(project, third="import logging; logging.warning('logged')")
    in_a_window = reports()
    assert has_lagged(project) and in_a_window.count("output of") == 14
    write(project, "import logging; logging.warning('logged')", patience=0)
    assert reports("--pdb") == in_a_window


@pytest.mark.parametrize(
    ("third", "text"),
    [
        ("assert world.rank", "assert 0"),
        ("world.rank and os.abort()", "SIGABRT"),
        ("world.rank and dist.barrier()", "barrier"),
        ("time.sleep(60 * world.rank)", "timeout"),
        (EARLY_READ, "read-before-wait"),
        ("world.rank and os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)", "host"),
    ],
    ids=["assertion", "crash", "deadlock", "deadline", "rule", "host is killed"],
)
def test_a_failure_stops_the_run_at_its_test(project, third, text):
    write(project, third)
    run = project.run(*TWO, "-x", "--dist-timeout=3")
    assert has_lagged(project) and began(project) == "0123"
    assert list(run.outcomes.values()) == ["passed"] * 3 + ["failed"]
    assert text in run.cases["test_it[3]"].text
    for number, case in enumerate(list(run.cases.values())[:3]):
        assert case.output.count("output of") == case.output.count(f"output of {number}") == 2


def test_a_deadline_holds_while_the_pytest_process_is_held_up(project):
    third = "time.sleep(4); pathlib.Path('late').touch()"
    then = "while not os.path.exists('late'): time.sleep(0.3)"
    write(project, third, then, hooks="window.SLOW_TEST = 3")
    run = project.run(*TWO, "-x", "--dist-timeout=3")
    assert has_lagged(project) and began(project) == "0123"
    assert list(run.outcomes.values()) == ["passed"] * 3 + ["failed"]
    assert "did not finish within 3 s" in run.cases["test_it[3]"].text


def test_long_ids_and_much_output_block_neither_the_host_nor_the_pytest_process(project):
    project.write(
        conftest="""
            import time
            from pytest_distparallel.controller.window import Window

            top_up = Window.top_up
            Window.top_up = lambda self: (time.sleep(0.01), top_up(self))
        """,
        test_it="""
            import pytest

            @pytest.mark.parametrize("n", range(100), ids=lambda n: f"{n:020000}")
            def test_it(world, n):
                print("x" * 100_000)
        """,
    )
    assert "100 passed" in project.run(*TWO, "-q").output


def test_the_death_of_an_idle_rank_is_charged_to_the_next_test(project):
    project.write(
        test_it="""
            import os, pathlib, psutil, pytest

            @pytest.mark.world(1)
            def test_alone(world):
                pathlib.Path("pid").write_text(str(os.getpid()))

            @pytest.mark.parametrize("number", range(9))
            def test_it(world, number):
                if (number, world.rank) == (2, 0):
                    idle = psutil.Process(int(pathlib.Path("pid").read_text()))
                    idle.kill()
                    idle.wait()
        """,
        conftest="from pytest_distparallel.verdict import window; window.SLOW_TEST = 600",
    )
    run = project.run(*TWO, "-x")
    assert list(run.outcomes.values()) == ["passed"] * 4 + ["error"]


def test_a_folder_is_named_alike_whether_or_not_its_test_was_sent_in_vain(project):
    project.write(
        test_it="""
            import pytest

            @pytest.mark.parametrize("number", range(7))
            def test_it(dist_tmp_path, world, number):
                print("folder:", dist_tmp_path.name)
                if number == 1:
                    pytest.skip()
        """
    )
    runs = (project.run(*TWO, "-rP", *options) for options in ([], ["--pdb"]))
    in_a_window, one_by_one = (re.findall("folder: .*", run.output) for run in runs)
    assert in_a_window == one_by_one and len(set(one_by_one)) == 6


def test_a_rerun_comes_before_the_next_test(project):
    write(project, "assert pathlib.Path('began').read_text().count('3') == 2")
    run = project.run(*TWO, *PLUGINS, "--reruns=1")
    assert run.status == 0 and has_lagged(project) and began(project) == "01233456"


def test_a_rank_can_stop_the_session_with_a_pass(project):
    write(project, "sys.modules['conftest'].SESSION.shouldstop = 'enough'", hooks=KEEP_SESSION)
    run = project.run(*TWO)
    assert began(project) == "0123" and "4 passed" in run.output and "enough" in run.output


KEEP_SESSION = """
def pytest_sessionstart(session):
    global SESSION
    SESSION = session
"""


def test_ctrl_c_acts_at_the_test_that_the_ranks_are_in(project):
    write(project, "time.sleep(200)", then="os.kill(PYTEST, signal.SIGINT)")
    run = project.run(*TWO)
    assert run.status == pytest.ExitCode.INTERRUPTED and began(project) == "0123"
    assert "3 passed" in run.output and "had begun" not in run.output


def test_ctrl_c_loses_no_failure_that_came_before_it(project):
    wait = "while not os.path.exists('over'): time.sleep(0.01)"
    indent = "\n" + " " * 12
    then = indent.join([wait, "time.sleep(0.5); os.kill(PYTEST, signal.SIGINT)"])
    write(project, "assert False", then, hooks=NOTE_A_FAILURE)
    run = project.run(*TWO)
    assert run.status == pytest.ExitCode.INTERRUPTED and began(project) == "0123"
    assert "1 failed, 3 passed" in run.output


NOTE_A_FAILURE = """
@pytest.fixture(autouse=True)
def note_the_end(number):
    yield
    if number == 3:
        pathlib.Path("over").touch()
"""


@pytest.mark.parametrize(
    "then",
    [
        "os.kill(PYTEST, signal.SIGINT); os.kill(PYTEST, signal.SIGINT)",
        "self._item.session.shouldstop = 'a thread says so'",
        "pytest.exit('a signal handler says so')",
    ],
    ids=["second Ctrl-C", "shouldstop", "exit"],
)
def test_a_run_that_ends_at_once_names_the_tests_that_had_begun(project, then):
    write(project, "time.sleep(200)", then=then)
    run = project.run(*TWO)
    assert run.status == pytest.ExitCode.INTERRUPTED and began(project) == "0123"
    assert "the ranks had begun 3 tests from test_it.py::test_it[1] on" in run.output


def test_progress_is_shown_while_a_test_runs(project):
    write(project, "while not os.path.exists('seen'): time.sleep(0.01)")
    run = project.start(*TWO, "-v", "-s")
    wait_for(lambda: "output of 3" in run.output)
    shown = re.findall(r"test_it\[\d\]|output of \d|PASSED", run.output)
    (project.folder / "seen").touch()
    assert run.finish().status == 0 and has_lagged(project)
    each = [[f"test_it[{n}]", *[f"output of {n}"] * 2, "PASSED"] for n in range(4)]
    assert shown[:14] == [word for words in each for word in words][:14]


@pytest.mark.slow
def test_a_script_is_watched_as_part_of_the_test_that_starts_it(project):
    project.write(
        script=f"""
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        {EARLY_READ}
        dist.destroy_process_group()
        """
    )
    write(project, "subprocess.run([sys.executable, 'script.py'], check=True)")
    run = project.run(*TWO, "-x")
    assert list(run.outcomes.values()) == ["passed"] * 3 + ["failed"]
    assert has_lagged(project) and began(project) == "0123"
    assert "read-before-wait" in run.cases["test_it[3]"].text


def test_other_ranks_end_a_module_before_the_next_module_begins(project):
    fixture = """
        import pytest

        @pytest.fixture(scope="module", autouse=True)
        def wide(world):
            yield
            if world.rank == 0:
                open("order", "a").write(f"end{world.size} ")
    """
    test = """
        @pytest.mark.world({size})
        def test_{name}(world):
            if world.rank == 0:
                open("order", "a").write("{name} ")
    """
    first = fixture + test.format(size=1, name="a") + test.format(size=2, name="b")
    project.write(test_1=first, test_2=fixture + test.format(size=2, name="c"))
    assert project.run(*TWO).status == 0
    assert (project.folder / "order").read_text() == "a b end2 end1 c end2 "


@pytest.mark.parametrize(
    "hook",
    [
        """
        def pytest_runtest_logfinish():
            pytest.exit("enough")
        """,
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(item):
            if item.name != "test_it[0]":
                item.add_marker(pytest.mark.skip)
            return (yield)
        """,
        """
        def pytest_runtestloop(session):
            first, second, *_ = session.items
            session.config.hook.pytest_runtest_protocol(item=first, nextitem=second)
            return True
        """,
    ],
    ids=["stops the run", "marks the next test", "has a loop of its own"],
)
def test_the_window_is_one_where_a_hook_could_keep_the_next_test_from_running(project, hook):
    write(project, patience=0.3, hooks=hook)
    project.run(*TWO)
    assert began(project) == "0"


@pytest.mark.parametrize("option", ["--pdb", "--session-timeout=500"])
def test_and_under_a_debugger_or_a_limit_on_the_session(project, option):
    write(project, patience=0.3)
    assert project.run(*TWO, *PLUGINS, option).status == 0 and not has_lagged(project)
