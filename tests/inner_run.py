"""Runs pytest in a process of its own, as a user would, and checks that it leaves none behind."""

import atexit
import contextlib
import re
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from fork_server import MARK, ForkServer
from needs import needs_sim
from shell import KEPT_NAMES, kept_variables

# Python, the loader, or torch and its libraries may read these as they start.
START_UP_PREFIXES = (
    *("PYTHON", "LANG", "LC_", "TZ", "LD_", "MALLOC_", "COVERAGE_"),
    *("TORCH", "PYTORCH", "CUDA", "OMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_"),
)
# Read only once they are needed: a fork finds its own temporary folder, and builds for itself.
READ_LATER = {"TMPDIR", "CXX", "TORCH_EXTENSIONS_DIR"}
# Most runs have no need of a second hash order, which costs an import of torch.
ONE_TEMPLATE = {"PYTHONHASHSEED": "1"}
TWO_TEMPLATES = {"PYTHONHASHSEED": None}
# Generous: it only turns a hang into a failure.
PATIENCE = 240
START_METHODS = [
    "fork",
    *(pytest.param(m, marks=pytest.mark.slow) for m in ("forkserver", "spawn")),
]
each_start_method = pytest.mark.parametrize("method", START_METHODS)
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
# For scenarios that replace their ranks many times: under spawn, each time imports torch again.
COSTLY_START_METHODS = [
    *START_METHODS[:2],
    pytest.param("spawn", marks=EXHAUSTIVE),
]
each_costly_start_method = pytest.mark.parametrize("method", COSTLY_START_METHODS)


def on_cpu_and_sim(also_under):
    """A fixture's parameters: each device with forked ranks, and CPU under a slower method."""
    return [
        pytest.param(("cpu", "fork"), id="cpu-fork"),
        pytest.param(("sim", "fork"), id="sim-fork", marks=needs_sim),
        pytest.param(("cpu", also_under), id=f"cpu-{also_under}", marks=EXHAUSTIVE),
    ]


@dataclass
class Case:
    outcome: str
    message: str
    text: str
    output: str
    seconds: float


@cache
def fork_server():
    server = ForkServer(
        ["pytest", "torch", "torch.distributed.tensor", "torch._dynamo"],
        kept_variables() | ONE_TEMPLATE,
    )
    atexit.register(server.close)
    return server


def can_be_forked(command, env, popen_options):
    """Whether a fork of the server would be like the process that Popen starts."""
    if sys.platform != "linux" or popen_options or command[:3] != [sys.executable, "-m", "pytest"]:
        return False
    inherited = fork_server().env
    # A run with no hash seed could have drawn the server's.
    changed = {name for name, _ in (ONE_TEMPLATE | env).items() ^ inherited.items()}
    return not any(n in KEPT_NAMES or n.startswith(START_UP_PREFIXES) for n in changed - READ_LATER)


class Run:
    """A fork that has torch already, unless it could differ or `new_interpreter` is asked for."""

    def __init__(self, command, folder, env, new_interpreter=False, **options):
        self.mark = uuid.uuid4().hex
        self.log = folder / f"{self.mark}.log"
        self.junit = folder / f"{self.mark}.xml"
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200", MARK: self.mark}
        env = kept_variables() | ONE_TEMPLATE | variables | (env or {})
        env = {name: value for name, value in env.items() if value is not None}
        command = [*command, f"--junitxml={self.junit}", "-o", "junit_logging=all"]
        with self.log.open("w") as log:
            if not new_interpreter and can_be_forked(command, env, options):
                self.process = fork_server().start(command, folder, env, log)
            else:
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
                self.process = subprocess.Popen(
                    command, cwd=folder, env=env, start_new_session=True, **options
                )

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def finish(self, linger=10, patience=PATIENCE):
        try:
            self.status = self.process.wait(patience)
            deadline = time.monotonic() + linger
            while self.survivors() and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            orphans = self.survivors()
            for orphan in orphans:
                with contextlib.suppress(psutil.Error):
                    orphan.kill()
            print(self.output[-100_000:])
        assert not orphans, f"processes were left behind: {orphans}"
        assert "INTERNALERROR" not in self.output
        return self

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @cached_property
    def cases(self):
        """Each JUnit case, by test name."""
        cases = {}
        for case in ElementTree.parse(self.junit).iter("testcase"):
            problems = [c for c in case if c.tag in ("failure", "error", "skipped")]
            outcome = "+".join(dict.fromkeys(map(_outcome, problems))) or "passed"
            name = case.get("name")
            if name is not None:
                assert name not in cases, f"{name} is in the JUnit file twice"
                cases[name] = Case(
                    outcome,
                    "\n".join(problem.get("message") for problem in problems),
                    "\n".join(problem.text or "" for problem in problems),
                    "".join(c.text or "" for c in case if c.tag.startswith("system-")),
                    float(case.get("time")),
                )
        return cases

    @property
    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}


def _outcome(element):
    if element.get("type") == "pytest.xfail":
        return "xfailed"
    return {"failure": "failed"}.get(element.tag, element.tag)


@dataclass
class Project:
    folder: Path

    def write(self, **files):
        for name, source in files.items():
            (self.folder / f"{name}.py").write_text(textwrap.dedent(source))

    def copy(self, *names):
        """Take files from tests/scenarios."""
        for name in names:
            source = Path(__file__).parent / "scenarios" / f"{name}.py"
            (self.folder / f"test_{name}.py").write_text(source.read_text())

    def start(self, *arguments, env=None, launcher=(sys.executable,), **options):
        """Only this plugin is loaded; name others with -p."""
        command = [*launcher, "-m", "pytest", "-p", "distparallel", *arguments]
        return Run(command, self.folder, env, **options)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).finish()


def marked_lines(scenario, test):
    """The lines of a scenario's test that end in "# at fault" or "# waits"."""
    lines = (Path(__file__).parent / "scenarios" / f"{scenario}.py").read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith(f"def {test}("))
    for number, line in enumerate(lines[start + 1 :], start + 2):
        if line and not line.startswith(" "):
            return
        if line.endswith(("# at fault", "# waits")):
            yield f"test_{scenario}.py:{number}"


def ranks_in(text):
    spans = [[int(end) for end in span.split("-")] for span in re.findall(r"[\d-]+", text)]
    return {rank for span in spans for rank in range(span[0], span[-1] + 1)}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
