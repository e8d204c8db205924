"""`distparallel run`: runs any command, and watches its distributed processes."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from distparallel_autoload import SIMULATED_TYPE, WATCHER
from pytest_distparallel.comms.trace_files import TraceFolder
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import Fault
from pytest_distparallel.protocol.watching import Report, Terms
from pytest_distparallel.sim import plugin as sim
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.watch.watcher import LAUNCHER_GRACE, Watcher, listen, stop_listening
from pytest_distparallel.wording import count, simulation_notice

# The fields of `Options` that mean something here, with their help where it is not pytest's.
OPTIONS = {
    "device": "sim:cuda or sim:xpu, to give the command simulated GPUs",
    "world_size": "the number of simulated GPUs (default 8, or one for each local rank)",
    "timeout": "the command's deadline (default none)",
    "trace": "write a Chrome trace of each world's calls and waits",
    **dict.fromkeys(("memory", "checks", "allow", "stall", "idle_threads"), ""),
}
_PASSED_ON = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
)
_POLL = 0.1
_WITNESS_PATIENCE = 0.1
_NOTHING_SEEN = (
    "no process group was seen, so nothing was checked. A process is watched if it calls "
    f"init_process_group, inherits {WATCHER}, and has pytest-distparallel installed, "
    "unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0"
)


def prepare(options: Options, command: Sequence[str]) -> tuple[Terms, dict[str, str]]:
    """With the command's variables. Raises ValueError for options that cannot be honoured."""
    variables = _simulation(options)
    trace = TraceFolder(Path(options.trace)).stem_for("run") if options.trace else None
    checks = options.checks or ("all" if variables else "default")
    name = os.path.basename(command[0])
    idle, deadline = options.idle_threads, options.timeout
    terms = Terms(name, checks, options.allow, idle, options.stall, deadline, trace, os.getpid())
    return terms, variables


def run(command: Sequence[str], terms: Terms, variables: dict[str, str]) -> int:
    listener = listen()
    try:
        watcher = Watcher(listener, Narrator(os.getcwd()), _say)
        watcher.begin(terms)
        environment = os.environ | variables | {WATCHER: listener.getsockname()}
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            _say(f"cannot run {shlex.quote(command[0])}: {error.strerror}")
            return 127 if error.errno == errno.ENOENT else 126
        with _passing_signals_to(process):
            told = _watch(watcher, process, terms.deadline)
        settled = watcher.settle(has_failed=process.returncode != 0)
    finally:
        stop_listening(listener)
    for report in settled.reports:
        if report not in told:
            _say(report.text)
    if watcher.is_watching:
        _say("some processes outlive the command, and are no longer watched")
    if variables:
        _say(simulation_notice(f"{sim.NAME}:{variables[SIMULATED_TYPE]}"))
    # As a shell gives it.
    status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    if terms.checks == "off":
        return status
    _say(summary(settled.sizes, settled.reports if status else settled.faults))
    return 1 if settled.faults else status or int(not settled.sizes)


def summary(sizes: Sequence[int], reports: Sequence[Report]) -> str:
    found = "; ".join(dict.fromkeys(report.headline for report in reports))
    if not sizes:
        return found or _NOTHING_SEEN
    ranks = f"up to {max(sizes)} ranks" if len(set(sizes)) > 1 else count(sizes[0], "rank")
    return f"watched {count(len(sizes), 'world')} of {ranks}: {found or 'no finding'}"


def _watch(
    watcher: Watcher, process: subprocess.Popen[bytes], deadline: float | None
) -> list[Report]:
    """Returns the reports that have been shown."""
    told: list[Report] = []
    while process.poll() is None:
        watcher.wait(_POLL)
        watcher.act()
        # That of a hang waits for the launcher's own complaints, so as to come last.
        for report in watcher.reports:
            if report.fault == Fault.FAILED and report not in told:
                told.append(report)
                _say(report.text)
        if deadline and watcher.now > deadline + LAUNCHER_GRACE and watcher.ended_at is None:
            title = f"timeout: the command did not finish within {deadline:g} s"
            watcher.give_up(Report(title, title, fault=Fault.HUNG.value), process.pid)
        if watcher.ended_at is not None and watcher.now - watcher.ended_at > LAUNCHER_GRACE:
            watcher.end_the_tests_worlds()
            watcher.end_launchers()
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2 * LAUNCHER_GRACE)
            watcher.end_launchers(signal.SIGKILL)
            process.kill()
    return told


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"distparallel: {text}", file=sys.stderr, flush=True)


def _simulation(options: Options) -> dict[str, str]:
    """The variables that give the command a simulated device, which is built now if need be."""
    name, posed = options.device or "", [name for name in sim.NAMES if name != sim.NAME]
    if name not in posed:
        # Any other device is the command's to choose, and naming it is harmless.
        is_sim = name.partition(":")[0] == sim.NAME
        given = {"device": is_sim, "memory": options.memory, "world-size": options.world_size}
        for option in filter(given.get, given):
            raise ValueError(
                f"--dist-{option}: the command chooses its own devices and processes, unless "
                f"they are simulated with --dist-device={' or '.join(posed)}"
            )
        return {}
    device_type = name.partition(":")[2]
    # In a process of its own, so that this one need not hold torch.
    trial = f"from pytest_distparallel.sim.loading import try_out; try_out({device_type!r})"
    environment = os.environ | {SIMULATED_TYPE: ""}
    done = subprocess.run([sys.executable, "-c", trial], env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        cause = done.stdout.decode(errors="replace").strip() or "it could not be loaded"
        raise ValueError(f"--dist-device={name}: {cause}")
    sizes = {sim.COUNT_VARIABLE: options.world_size, sim.MEMORY_VARIABLE: options.memory}
    return {SIMULATED_TYPE: device_type} | {key: str(n) for key, n in sizes.items() if n}


@contextlib.contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Each arrives once, whether it was sent to us alone or, like Ctrl-C, to the process group.

    The command stays in our group, and so keeps the terminal. Only a third member can tell the two
    apart: it dies of a signal that was sent to all.
    """

    def new_witness() -> subprocess.Popen[bytes]:
        return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE)

    def pass_on(number: int, _frame: object) -> None:
        try:
            witnesses[-1].wait(_WITNESS_PATIENCE)
        except subprocess.TimeoutExpired:
            process.send_signal(number)
        else:
            witnesses.append(new_witness())

    witnesses = [new_witness()]
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for witness in witnesses:
            witness.communicate()
