"""breakpoint() and --pdb give a working prompt on any rank, with deadlines paused."""

import os
import pty
import select
import sys
import time

import pytest
from inner_run import PATIENCE, each_start_method
from needs import needs_sim

TESTS = """
    import torch.distributed as dist

    def test_breakpoint(world):
        secret = 41 + world.rank
        if world.rank == 1:
            breakpoint()
        dist.barrier()

    def test_failure(world):
        secret = 98 + world.rank
        assert world.rank != 1
        dist.barrier()

    def test_last(world):
        dist.barrier()
"""


class Terminal:
    def __init__(self, project, *arguments):
        project.write(test_it=TESTS)
        self.master, slave = pty.openpty()
        options = ["--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.1", *arguments]
        self.run = project.start(*options, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)

    def expect(self, text):
        seen = ""
        while text not in seen:
            assert select.select([self.master], [], [], PATIENCE)[0], seen
            seen += os.read(self.master, 1).decode(errors="replace")
        return seen

    def type(self, line):
        shown = self.expect("[rank 1] (Pdb) ")
        os.write(self.master, f"{line}\n".encode())
        return shown

    def finish(self):
        self.expect(" passed")
        return self.run.finish()


@pytest.fixture
def terminal(project):
    opened = []
    yield lambda *arguments: opened.append(Terminal(project, *arguments)) or opened[-1]
    for each in opened:
        each.run.process.kill()
        each.run.process.wait()
        os.close(each.master)


@each_start_method
def test_breakpoint_outlasts_the_deadline(terminal, method):
    session = terminal("-k", "not failure", "--dist-timeout=4", f"--dist-start-method={method}")
    # Before Python 3.13, pdb stops on the line after the call.
    line = 7 if sys.version_info >= (3, 13) else 8
    assert f"test_it.py({line})test_breakpoint()" in session.type("p secret")
    session.expect("[rank 1] 42")
    time.sleep(4.5)
    session.type("continue")
    assert session.finish().outcomes == {"test_breakpoint": "passed", "test_last": "passed"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=needs_sim)])
def test_torchs_own_breakpoint(terminal, project, device):
    project.write(
        torchs="""
            import torch.distributed as dist

            def test_it(world):
                secret = 41 + world.rank
                dist.breakpoint(rank=1)
        """
    )
    session = terminal("torchs.py", f"--dist-device={device}")
    assert "Type 'up'" in session.type("up")
    session.type("p secret")
    session.expect("[rank 1] 42")
    session.type("continue")
    assert session.finish().outcomes == {"test_it": "passed"}


def test_pdb_stops_on_the_rank_that_failed(terminal):
    session = terminal("-k", "not breakpoint", "--pdb")
    assert "assert 1 != 1" in session.type("p secret")
    session.expect("[rank 1] 99")
    session.type("continue")
    assert session.finish().outcomes == {"test_failure": "failed", "test_last": "passed"}


def test_quitting_ends_the_run_and_every_rank(terminal):
    session = terminal()
    session.type("quit")
    session.expect("no tests ran")
    assert session.run.finish().status == pytest.ExitCode.INTERRUPTED
