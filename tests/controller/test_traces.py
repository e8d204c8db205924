"""--dist-trace shows every rank's calls and waits, whatever becomes of the test."""

import json
import signal

import pytest
from inner_run import Project, wait_for

from pytest_distparallel.comms.trace_files import file_name

TESTS = """
    import ctypes, threading, time, pytest, torch, torch.distributed as dist

    def test_slow_rank(world):
        time.sleep(1 * world.rank)
        dist.all_reduce(torch.ones(8))
        work = dist.broadcast(torch.ones(2), 0, async_op=True)
        work.wait()
        thread = threading.Thread(target=dist.barrier, name="saver")
        thread.start(), thread.join()

    def test_crash(world):
        dist.barrier()
        ctypes.string_at(0) if world.rank else dist.barrier()

    def test_hang(world):
        dist.recv(torch.ones(1), 1 - world.rank)

    @pytest.mark.parametrize("name", ["../a", "../A", '"\\\\u00e9" </script>' * 40])
    def test_names(world, name): pass

    def test_ordinary(): pass

    @pytest.mark.world(checks="off")
    def test_unseen(): dist.barrier()

    def test_ddp(world):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        time.sleep(1 * world.rank)
        model(torch.ones(2)).sum().backward()
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("traced"))
    project.write(test_it=TESTS)
    options = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.1"
    run = project.run(*options, "--dist-trace=out/traces")
    assert "2 failed, 7 passed" in run.output
    loaded = [json.loads(file.read_text()) for file in (project.folder / "out/traces").iterdir()]
    return {t["otherData"]["test"].partition("::")[2]: t["traceEvents"] for t in loaded}


def slices(events, rank):
    return [event for event in events if event["ph"] == "X" and event["pid"] == rank]


def test_each_distributed_test_has_a_file_with_a_row_for_each_rank(traces):
    assert len(traces) == 7
    for events in traces.values():
        rows = [event["args"]["name"] for event in events if event["name"] == "process_name"]
        assert [row.partition(" (")[0] for row in rows] == ["rank 0", "rank 1"]


def test_the_slow_rank_is_the_one_that_does_not_wait(traces):
    fast, slow = (slices(traces["test_slow_rank"], rank) for rank in (0, 1))
    names = ["all_reduce", "broadcast", "wait for broadcast", "barrier"]
    assert [event["name"] for event in fast] == [event["name"] for event in slow] == names
    facts = {"group": "the default group", "bytes": 32, "caller": "test_it.py:6"}
    assert facts.items() <= fast[0]["args"].items()
    assert fast[0]["ts"] < slow[0]["ts"] < fast[0]["ts"] + fast[0]["dur"]
    assert fast[0]["args"]["waited_ms"] == fast[0]["dur"] / 1000
    assert len({event["tid"] for event in fast}) == 2


def test_the_wait_inside_ddp_is_shown(traces):
    fast, slow = (slices(traces["test_ddp"], rank)[-2:] for rank in (0, 1))
    assert [event["name"] for event in fast] == ["all_reduce", "wait for all_reduce"]
    assert fast[1]["args"]["module"] == "DDP(Linear)"
    assert fast[1]["ts"] < slow[0]["ts"] < fast[1]["ts"] + fast[1]["dur"]


def test_a_crash_and_a_hang_leave_their_traces(traces):
    assert [event["name"] for event in slices(traces["test_crash"], 1)] == ["barrier"]
    for rank in (0, 1):
        (wait,) = slices(traces["test_hang"], rank)
        assert wait["args"]["unfinished"] and wait["args"]["peer"] == 1 - rank


def test_a_trace_is_written_at_a_standstill_and_again_on_ctrl_c(project):
    project.write(
        test_it="""
            import time, torch.distributed as dist

            def test_it(world):
                time.sleep(600) if world.rank else dist.barrier()
        """
    )
    file = project.folder / f"{file_name('test_it.py::test_it')}.json"
    run = project.start("--dist-device=cpu", "--dist-world-size=2", "--dist-trace=.")
    try:
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        at_the_standstill = file.read_text()
        file.unlink()
    finally:
        run.process.send_signal(signal.SIGINT)
        run.finish()
    assert run.status == pytest.ExitCode.INTERRUPTED
    for text in (at_the_standstill, file.read_text()):
        (wait,) = slices(json.loads(text)["traceEvents"], 0)
        assert wait["name"] == "barrier" and wait["args"]["unfinished"]


def test_file_names_are_short_plain_and_distinct():
    names = [file_name(test) for test in ("a/b", "a-b", "A-b", "../\udcff", "x" * 999)]
    assert len({name.lower() for name in names}) == 5
    assert all(len(name) < 200 and "/" not in name and name[0] != "." for name in names)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dist-trace=test_it.py"], "test_it.py: File exists"),
        (["--dist-trace=out", "--dist-checks=off"], "--dist-checks=off leaves unseen"),
    ],
)
def test_a_trace_that_cannot_be_made_is_a_usage_error(project, options, cause):
    project.write(test_it=TESTS)
    run = project.run("--dist-device=cpu", *options)
    assert run.status == 4
    assert cause in run.output
