"""`distparallel run`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from inner_run import PATIENCE, wait_for
from needs import needs_sim
from shell import kept_variables
from watched_runs import LOOPBACK, lines_of

RUN = [os.path.join(os.path.dirname(sys.executable), "distparallel"), "run"]
# Forks start sooner than a launcher's processes.
FORKS = """
import multiprocessing, sys, test_script as script

fork, name, size = multiprocessing.get_context("fork"), sys.argv[1], 2
ranks = [fork.Process(target=script.work, args=(r, "/STORE", name)) for r in range(size)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(name, size=2):
    options = f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *options, "test_script.py", name]


def alone(name):
    return [sys.executable, "test_script.py", name]


def as_rank(rank=0, size=1, port=None):
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    return dict(zip(names, map(str, (rank, size, "127.0.0.1", port or free_port())), strict=True))


class Command:
    def __init__(self, folder, words, env, text):
        name = len(list(folder.glob("*.out")))
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                words,
                cwd=folder,
                env=kept_variables() | LOOPBACK | (env or {}),
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.process.stdin.write(text.encode())
        self.process.stdin.close()

    out = property(lambda self: self._out.read_text())
    err = property(lambda self: self._err.read_text())

    def finish(self):
        self.status = self.process.wait(PATIENCE)
        print(self.out, self.err)
        return self


@pytest.fixture
def start(project):
    project.copy("script")
    project.write(forks=FORKS.replace("/STORE", str(project.folder / "store")))
    commands = []

    def start(*words, env=None, text=""):
        commands.append(Command(project.folder, words, env, text))
        return commands[-1]

    yield start
    left = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(project.folder) and process.pid != os.getpid():
                left.append(process)
    _, left = psutil.wait_procs(left, timeout=10)
    for process in left:
        process.kill()
    assert not left


@pytest.mark.slow
def test_a_deadlock_ends_the_command_and_is_its_last_word(start):
    run = start(*RUN, "--", *torchrun("deadlock")).finish()
    assert run.status == 1
    report = run.err.partition("distparallel: deadlock: no rank can proceed\n")[2]
    assert all(line in report for line in lines_of("deadlock"))
    assert report.endswith("watched 1 world of 2 ranks: deadlock: no rank can proceed\n")


@pytest.mark.slow
def test_input_output_traceback_and_status_are_as_unwatched(start):
    plain = start(*alone("bad_call"), env=as_rank(), text="this").finish()
    run = start(*RUN, *alone("bad_call"), env=as_rank(), text="this").finish()
    assert (plain.status, plain.out) == (run.status, run.out) == (1, "read this\n")
    assert "in all_gather" in plain.err
    assert run.err == plain.err + "distparallel: watched 1 world of 1 rank: no finding\n"


def test_a_breach_is_told_when_it_happens(start, project):
    run = start(*RUN, "--dist-trace=t", sys.executable, "forks.py", "other_format_among_many")
    wait_for(lambda: "[number-format]" in run.err or run.process.poll() is not None)
    assert run.process.poll() is None
    (project.folder / "stop").touch()
    assert run.finish().status == 1
    assert all(run.err.count(line) == 1 for line in lines_of("other_format"))
    assert len(list(project.folder.glob("t/run-*-world1.json"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "is_found"),
    [("pass", True), ("sys.exit(0)", True), ("raise SystemExit(3)", False)],
)
def test_an_unmatched_call_counts_if_the_script_ends_well(start, project, ending, is_found):
    project.write(
        ends=f"""
        import os, sys, test_script as script

        child = os.fork()
        script.work(int(child > 0), "{project.folder}/store", "unmatched_after_a_caught_exit")
        if child:
            os.waitpid(child, 0)
        {ending}
        """
    )
    run = start(*RUN, sys.executable, "ends.py").finish()
    assert (run.status, "[unmatched-call]" in run.err) == (1 if is_found else 3, is_found)


def test_each_interrupt_arrives_once(start, project):
    run = start(*RUN, "--", *alone("counts_interrupts"), env=as_rank())
    wait_for(lambda: "ready" in run.out)
    children = psutil.Process(run.process.pid).children
    for sent, send in enumerate((os.kill, os.killpg, os.kill), 1):
        before = children()
        send(run.process.pid, signal.SIGINT)
        wait_for(lambda: run.out.count("interrupted") >= sent)  # noqa: B023
        # The process that tells the two ways apart is replaced.
        wait_for(lambda: send is os.kill or set(children()) - set(before))  # noqa: B023
    (project.folder / "stop").touch()
    assert (run.finish().status, run.out.count("interrupted")) == (7, 3)


@pytest.mark.slow
def test_a_world_that_is_larger_than_the_machine(start):
    port = free_port()
    elsewhere = start(*alone("slow_peer"), env=as_rank(1, 2, port))
    run = start(*RUN, "--", *alone("slow_peer"), env=as_rank(0, 2, port)).finish()
    assert run.status == elsewhere.finish().status == 0
    assert "only rank 0 of a world of 2 reported from this machine" in run.err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["true"], 1, "no process group was seen, so nothing was checked"),
        (["sh", "-c", "exit 9"], 9, "no process group was seen"),
        (["sh", "-c", "kill $$"], 143, "no process group was seen"),
        (["--dist-checks=off", "true"], 0, ""),
        (["--dist-timeout=0.1", "sleep", "600"], 1, "did not finish within 0.1 s"),
        (["--", "no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["--"], 2, "give a command"),
        (["--dist-allow=tag", "true"], 2, "did you mean tags?"),
        (["--dist-stall=soon", "true"], 2, "--dist-stall=soon: not a duration"),
        (["--dist-device=sim", "true"], 2, "--dist-device=sim:cuda or sim:xpu"),
        (["--dist-memory=1GB", "true"], 2, "--dist-memory: the command chooses"),
        (["--dist-isolate", "true"], 2, "unrecognized arguments: --dist-isolate"),
    ],
)
def test_status(start, words, status, message):
    run = start(*RUN, *words).finish()
    assert run.status == status
    assert message in run.err
    assert "Traceback" not in run.err


@needs_sim
@pytest.mark.slow
def test_a_script_for_gpus_runs_on_simulated_ones(start):
    run = start(*RUN, "--dist-device=sim:cuda", "--", *torchrun("on_devices")).finish()
    assert run.status == 0
    assert all(f"bias [1.0, 1.0] on {rank}" in run.out for rank in range(2))
    assert "sim:cuda is a simulated device" in run.err
    assert run.err.endswith("watched 1 world of 2 ranks: no finding\n")


@needs_sim
@pytest.mark.slow
def test_the_rules_of_simulated_devices_apply(start):
    run = start(*RUN, "--dist-device=sim:cuda", "--", *torchrun("faults_on_devices")).finish()
    assert run.status == 1
    for words in ("[stream-race]", "[other-device]", "deadlock", *lines_of("faults_on_devices")):
        assert words in run.err
