import json
import signal

import pytest
from inner_run import wait_for
from watched_runs import ADOPT, LOOPBACK, lines_of

DEADLOCK = "deadlock: no rank can proceed"
FINDINGS = {
    "finding[race]": ("[read-before-wait]", "race"),
    "finding[other_format]": ("[number-format]", "other_format"),
    "finding[never_waited]": ("[never-waited]", "never_waited"),
    "finding[unmatched]": ("[unmatched-call]", "unmatched"),
    "finding[deadlock]": (DEADLOCK, "deadlock"),
    "finding[old_request]": (DEADLOCK, "old_request"),
    "in_a_pool[race]": ("[read-before-wait]", "race"),
    "in_a_pool[race again]": ("[read-before-wait]", "race"),
    "in_a_pool[unmatched]": ("[unmatched-call]", "unmatched"),
    "deadlock_in_a_later_world": (DEADLOCK, "deadlock"),
    "deadlock_beside_another_world": (DEADLOCK, "deadlock"),
    "deadlock_after_a_worker_has_forked": (DEADLOCK, "deadlock"),
    "deadlock_in_the_forks_of_a_rank": (DEADLOCK, "deadlock"),
    "as_rank_0[deadlock]": (DEADLOCK, "deadlock"),
    "race_is_not_the_expected_failure": ("[read-before-wait]", "race"),
    "race_with_a_cleared_environment": ("[read-before-wait]", "race"),
    "explained": ("rank 1  finished after 1 collective", "skips_a_call"),
    "finding[other_size]": ("[call-mismatch]", "other_size"),
}


@pytest.fixture(scope="module")
def run(module_project):
    module_project.copy("script", "launchers", "watched")
    options = "--dist-checks=all", "--dist-report=report.json"
    return module_project.run("test_watched.py", *ADOPT, *options, env=LOOPBACK)


def test_only_what_should_fail_does(run):
    expected = {f"test_{name}": "failed" for name in FINDINGS} | {"test_expected_race": "xfailed"}
    assert {name: each for name, each in run.outcomes.items() if each != "passed"} == expected


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_has_its_lines(run, name):
    (words, function), case = FINDINGS[name], run.cases[f"test_{name}"]
    assert words in case.text
    assert all(line in case.text for line in lines_of(function))
    assert case.message.startswith("assert [") == name.startswith("explained")


def test_tests_that_start_no_process_are_not_counted(run):
    assert f"0 tests adopted, {len(run.outcomes) - 2} watched (-v lists them)" in run.output
    assert run.output.count("distparallel: ") == 3


def test_the_report_tells_a_hang_from_a_failure(run, module_project):
    tests = json.loads((module_project.folder / "report.json").read_text())["tests"]
    outcomes = {test["id"].partition("::test_")[2]: test["outcome"] for test in tests}
    assert (outcomes["finding[deadlock]"], outcomes["finding[race]"]) == ("hung", "failed")


def test_allowed_rules_the_deadline_and_xdist(project):
    project.copy("script", "launchers", "watched")
    project.write(
        test_more="""
        import pytest
        from test_watched import exit_codes, start, store

        @pytest.mark.parametrize("name", ["race", "unmatched", "sleeps", "deadlock"])
        def test_it(name, store):
            exit_codes(start(store, name))
        """
    )
    options = "--dist-allow=read-before-wait,unmatched-call", "--dist-timeout=6", "-p", "xdist"
    run = project.run("test_more.py", *ADOPT, *options, "-n2", env=LOOPBACK)
    assert run.outcomes["test_it[race]"] == run.outcomes["test_it[unmatched]"] == "passed"
    assert run.cases["test_it[deadlock]"].message == DEADLOCK
    assert "within 6 s" in run.cases["test_it[sleeps]"].message
    assert lines_of("sleeps")[0] in run.cases["test_it[sleeps]"].text
    assert "0 tests adopted, 4 watched" in run.output


def test_other_tests_and_their_processes_are_spared(project):
    project.copy("script", "launchers", "watched")
    project.write(
        test_it="""
        import multiprocessing, pathlib, time, pytest, test_script as script
        from test_watched import exit_codes, start, store

        SERVED, LEFT = multiprocessing.get_context("forkserver"), []
        SERVED.set_forkserver_preload(["torch"])

        def deadlocks_late(rank, store, name):
            script.work(rank, store, "correct")
            work = script.dist.irecv(script.torch.ones(1), 1 - rank)
            pathlib.Path(f"begun{rank}").touch()
            while not pathlib.Path("stop").exists():
                time.sleep(0.01)
            work.wait()

        def test_leaves_a_world(store):
            LEFT.extend([store.parent, start(store, "", deadlocks_late)])
            while len(list(store.parent.glob("begun*"))) < 2:
                time.sleep(0.01)

        def test_bystander():
            (LEFT[0] / "stop").touch()
            assert exit_codes(LEFT[1]) == [-9, -9]

        def test_deadlock(store):
            LEFT.append(SERVED.Process(target=time.sleep, args=[600], daemon=True))
            LEFT[2].start()
            for rank in (0, 1):
                SERVED.Process(target=script.work, args=(rank, store, "deadlock")).start()
            time.sleep(600)

        def test_the_server_lives():
            assert LEFT[2].is_alive()
        """
    )
    run = project.run("test_it.py", *ADOPT, env=LOOPBACK)
    assert [name for name, each in run.outcomes.items() if each != "passed"] == ["test_deadlock"]
    assert f"test_it.py::test_leaves_a_world left running, {DEADLOCK}" in run.output


@pytest.mark.parametrize("options", [[], ["--dist-adopt", "--dist-checks=off"]])
def test_nothing_is_watched_unless_asked(project, options):
    project.write(
        test_it="""
        import os, pytest

        def test_ordinary():
            assert "DISTPARALLEL_WATCHER" not in os.environ

        @pytest.mark.world(1, checks="off")
        def test_on_a_rank():
            assert "DISTPARALLEL_WATCHER" not in os.environ
        """
    )
    assert project.run("--dist-device=cpu", *options).status == 0


@pytest.mark.slow
def test_a_ranks_scripts_need_no_flag_and_are_shown_at_its_deadline(project):
    project.copy("script")
    project.write(
        test_it="""
        import multiprocessing, os, subprocess, sys, pytest, test_script as script

        @pytest.mark.world(2, init_process_group=False)
        def test_race():
            subprocess.run([sys.executable, script.__file__, "race"], check=True)

        @pytest.mark.world(2, init_process_group=False, timeout=5)
        def test_sleeps():
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=script.under_a_launcher, args=["sleeps"], daemon=True)
            child.start()
            child.join()
        """
    )
    run = project.run("--dist-device=cpu")
    assert run.cases["test_race"].message.endswith("[read-before-wait]")
    assert run.cases["test_sleeps"].message.startswith("timeout")
    assert f"{lines_of('sleeps')[0]}\n" in run.cases["test_sleeps"].text


def test_processes_outlive_a_pytest_that_is_killed(project):
    project.copy("script", "launchers", "watched")
    project.write(
        test_it="""
        from test_watched import exit_codes, start

        def test_it(tmp_path):
            exit_codes(start(tmp_path / "store", "outlives"))
        """
    )
    folder = project.folder
    (folder / "tmp").mkdir()
    run = project.start("test_it.py", *ADOPT, env=LOOPBACK | {"TMPDIR": str(folder / "tmp")})
    wait_for(lambda: len(list(folder.glob("begun*"))) == 2)
    run.process.send_signal(signal.SIGKILL)
    wait_for(lambda: not any("watch.service" in str(p.cmdline()) for p in run.survivors()))
    (folder / "stop").touch()
    run.finish(linger=100)
    assert len(list(folder.glob("done*"))) == 2
    assert not list(folder.glob("tmp/distparallel-*"))
