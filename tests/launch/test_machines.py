"""Several machines under torchrun, played by two network namespaces joined by a cable."""

import contextlib
import shutil
import subprocess
import sys
import uuid

import pytest
from inner_run import Project, wait_for

from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.protocol.messages import Hello

FIRST, SECOND = "10.0.0.1", "10.0.0.2"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Machines:
    def __init__(self, folder):
        self.names = [f"distparallel-{uuid.uuid4().hex[:8]}" for _ in range(2)]
        self.projects = [Project(folder / name) for name in ("first", "second")]
        self.runs = []
        for project in self.projects:
            project.folder.mkdir()

    def connect(self):
        first, second = self.names
        ip(f"netns add {first}")
        ip(f"netns add {second}")
        ip(f"link add cable netns {first} type veth peer name cable netns {second}")
        for name, address in zip(self.names, (FIRST, SECOND), strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")

    def write(self, **files):
        for project in self.projects:
            project.write(**files)

    def start(self, *arguments, per_machine=1):
        for index, (name, project) in enumerate(zip(self.names, self.projects, strict=True)):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--nproc-per-node={per_machine}", f"--node-rank={index}"]
            torchrun += [f"--master-addr={FIRST}", "--master-port=29500"]
            launcher = ["ip", "netns", "exec", name, *torchrun]
            options = {"launcher": launcher, "env": {"GLOO_SOCKET_IFNAME": "cable"}}
            self.runs.append(project.start("--dist-device=cpu", *arguments, **options))
        return self.runs

    def run(self, *arguments, **options):
        return [run.finish() for run in self.start(*arguments, **options)]

    def remove(self):
        for run in self.runs:
            for process in run.survivors():
                with contextlib.suppress(Exception):
                    process.kill()
            run.process.wait()
        for name in self.names:
            with contextlib.suppress(subprocess.CalledProcessError):
                ip(f"netns delete {name}")


@pytest.fixture
def machines(tmp_path):
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2, to make network namespaces")
    machines = Machines(tmp_path)
    try:
        try:
            machines.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        yield machines
    finally:
        machines.remove()


def test_the_gpt_suites_pass_across_machines(machines):
    suites = [f"pytest_distparallel.suites.{s}.test_gpt" for s in ("tensor_parallel", "pipeline")]
    first, second = machines.run("--pyargs", *suites, "-k", "loss_and_gradients", per_machine=2)
    assert (first.status, second.status) == (0, 0)
    assert set(first.outcomes.values()) == {"passed"}
    assert "world size 4 on 2 machines" in first.output
    assert "start method fork" in first.output
    assert first.output.count("test session starts") == 1
    assert "test session starts" not in second.output
    assert not second.junit.exists()


def test_faults_on_the_far_machine_and_a_stranger_at_the_door(machines):
    forged = encode(Hello("guess", 1, 1, ["test_it.py::test_forged"]))
    machines.write(
        # Knocks at the controller's port just before the real host does.
        conftest=f"""
            import socket
            connect = socket.create_connection

            def knock_first(address, **options):
                for words in (b"GET / HTTP/1.0\\n", {forged!r}):
                    with connect(address) as stranger:
                        stranger.sendall(words)
                        assert stranger.recv(1) == b""
                knock_first.silent = connect(address)
                open("knocked", "w").close()
                return connect(address, **options)

            socket.create_connection = knock_first
        """,
        test_it="""
            import os, pytest, torch, torch.distributed as dist

            def test_crash(world):
                if world.rank == 1:
                    os.abort()
                dist.barrier()

            def test_deadlock(world):
                dist.recv(torch.ones(1), 1 - world.rank)

            def test_after(world):
                dist.barrier()
                assert (world.local_rank, os.environ["GROUP_RANK"]) == (0, str(world.rank))

            @pytest.mark.world(nodes=2)
            def test_nodes(world, dist_node_tmp_path):
                (dist_node_tmp_path / "own").touch(exist_ok=False)
                assert (world.node, os.environ["GROUP_WORLD_SIZE"]) == (world.rank, "2")

            @pytest.mark.world(nodes=1)
            def test_one_node():
                pass
        """,
    )
    first, second = machines.run()
    assert (machines.projects[1].folder / "knocked").exists()
    assert "rank 1 died: SIGABRT" in first.cases["test_crash"].text
    assert "deadlock: no rank can proceed" in first.cases["test_deadlock"].text
    assert first.outcomes["test_after"] == first.outcomes["test_nodes"] == "passed"
    assert "needs 1 node, and its 2 ranks are on 2 machines" in first.cases["test_one_node"].message
    assert (first.status, second.status) == (1, 1)


def test_machines_that_collected_different_tests(machines):
    machines.write(test_it="def test_it(world): pass")
    machines.projects[1].write(test_extra="def test_extra(world): pass")
    first, second = machines.run()
    assert "machine 1 (rank 1) alone has 1 test, such as test_extra.py::test_extra" in first.output
    assert "the run ended with status 4" in second.output
    assert first.status and second.status


@pytest.mark.slow
def test_machines_are_not_laid_out_as_other_nodes(machines):
    machines.write(test_it="def test_it(world): pass")
    first, second = machines.run("--dist-nodes=1")
    assert "--dist-nodes=1: the ranks are on 2 machines" in first.output
    assert "the run ended with status 4" in second.output


def test_a_lost_machine_ends_the_run_with_the_results_so_far(machines):
    machines.write(
        test_it="""
            import time

            def test_before(world):
                pass

            def test_during(world):
                open("running", "w").close()
                time.sleep(1000)

            def test_never(world):
                pass
        """
    )
    first, second = machines.start()
    wait_for((machines.projects[1].folder / "running").exists)
    ip(f"-n {machines.names[1]} link set cable down")
    assert first.finish().outcomes == {"test_before": "passed", "test_during": "failed"}
    assert "lost a host on machine 1" in first.output
    wait_for(lambda: "lost contact with torchrun's first process" in second.output)
    assert first.status == 1
