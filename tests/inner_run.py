"""Runs pytest in a subprocess, as a user would, and checks that it leaves no process behind."""

import contextlib
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from needs import needs_sim
from shell import kept_variables

MARK = "INNER_RUN"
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
        pytest.param(("cpu", also_under), id=f"cpu-{also_under}", marks=pytest.mark.slow),
    ]


@dataclass
class Case:
    outcome: str
    message: str
    text: str
    output: str
    seconds: float


class Run:
    def __init__(self, command, folder, env, **options):
        self.mark = uuid.uuid4().hex
        self.log = folder / f"{self.mark}.log"
        self.junit = folder / f"{self.mark}.xml"
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200", MARK: self.mark}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--junitxml={self.junit}", "-o", "junit_logging=all"],
                cwd=folder,
                env=kept_variables() | variables | (env or {}),
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options,
                start_new_session=True,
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
        assert not orphans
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


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
