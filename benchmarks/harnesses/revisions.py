"""The bundled suites in this checkout, beside those of an earlier revision on its own plugin."""

from __future__ import annotations

import shutil
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.harnesses.running import Run, WrongRun, check, folder_with, launch, ours
from benchmarks.harnesses.turns import Figures, Options, alternate
from benchmarks.harnesses.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
# One test in this many is run, which keeps the suites in proportion.
STRIDE = 8

_PACKAGE = "pytest_distparallel"
_SUITES = f"{_PACKAGE}/suites"
_NOT_FAILURES = ("skipped", "xfailed", "xpassed")
# Ids on the command line would change the order of the tests and of the conftest.py files.
_SELECTING = """
def pytest_collection_modifyitems(items):
    chosen = {chosen!r}
    items[:] = [item for item in items if item.nodeid in chosen]
"""


def is_revision(name: str) -> bool:
    command = ["git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, check=False).returncode == 0


def lay_out(folder: Path, revision: str | None) -> None:
    """As the wheel does. `python -m` looks in its folder first, so an installed copy loses."""
    if revision is None:
        for name in (_PACKAGE, "suites"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
    else:
        export = ["git", "archive", revision, _PACKAGE, "suites"]
        archive = subprocess.run(export, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-xf", "-"], cwd=folder, input=archive, check=True)
    (folder / "suites").rename(folder / _SUITES)


def _test_ids(folder: Path) -> list[str]:
    """This also leaves the bytecode cached, for both sides alike."""
    run = launch(ours("--collect-only", _SUITES), folder)
    if run.status:
        raise WrongRun(f"the suites could not be collected:\n{run.output[-4000:]}")
    return [line for line in run.output.splitlines() if line.startswith(_SUITES) and "::" in line]


def _check_sources(run: Run) -> None:
    """An editable install supplies any module that the folder lacks."""
    for source in run.records[0].sources:
        if not Path(source).is_relative_to(run.folder):
            raise WrongRun(f"the run in {run.folder} imported {source}")


def suites(options: Options) -> Figures:
    """Seconds for the bundled tests that both this checkout and the --against revision have."""
    harness = ours(_SUITES)
    # Which tests skip or are known to fail depends on the machine, so the first turn says.
    unusual: dict[str, str] | None = None

    def turn(folder: Path) -> float:
        nonlocal unusual
        run = launch(harness, folder)
        if unusual is None:
            found = (pair for record in run.records for pair in record.outcomes.items())
            unusual = {test: outcome for test, outcome in found if outcome in _NOT_FAILURES}
        check(run, harness, Workload({}, len(chosen), unusual))
        _check_sources(run)
        return run.seconds

    with folder_with({}) as now, folder_with({}) as earlier:
        lay_out(now, None)
        lay_out(earlier, options.against)
        known = set(_test_ids(earlier))
        shared = [test for test in _test_ids(now) if test in known]
        stride = 1 if options.whole_suites else STRIDE
        chosen = shared[:: max(1, round(stride / options.scale))]
        print(f"  ({len(chosen)} of the {len(shared)} tests shared with {options.against})")
        for folder in (now, earlier):
            (folder / "conftest.py").write_text(_SELECTING.format(chosen=set(chosen)))
        turns = {"ours": partial(turn, now), "earlier revision": partial(turn, earlier)}
        return alternate(turns, options.rounds)
