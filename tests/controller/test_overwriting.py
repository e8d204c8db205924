"""Several processes of a run end with the same hooks and handlers, and no version is lost."""

import re
from pathlib import Path

import pytest

CONFTEST = """
    import atexit, os, pathlib, shutil

    GATHERED = []

    def pytest_runtestloop():
        pathlib.Path("status").write_text("still running")
        os.makedirs("scratch", exist_ok=True)

    def pytest_sessionfinish(session):
        pathlib.Path("gathered").write_text(repr(GATHERED))
        if not hasattr(session.config, "workerinput"):
            pathlib.Path("status").write_text("done")
            shutil.rmtree("scratch")

    @atexit.register
    def add_up():
        if "RANK" not in os.environ:
            rows = pathlib.Path("rows")
            rows.write_text(f"{len(rows.read_text().split())} rows")
"""
TESTS = """
    import os, pytest
    from conftest import GATHERED

    LOG = open(f"log{os.environ.get('RANK')}", "w")

    @pytest.mark.parametrize("name", ["first", "second"])
    def test_it(world, name):
        assert os.path.isdir("scratch")
        GATHERED.append(name)
        LOG.write(name)
        with open("rows", "a") as rows:
            print(name, file=rows)
"""


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write(conftest=CONFTEST, test_it=TESTS)
    options = "--dist-device=cpu", "--dist-world-size=1", "--dist-isolate"
    return module_project.run(*options, env={"TMPDIR": str(module_project.folder)})


def test_xdists_guard_keeps_a_replaced_rank_from_clearing_up(run, module_project):
    assert run.status == 0 and not (module_project.folder / "scratch").exists()


def test_what_only_the_pytest_process_writes_at_its_end_stands(run, module_project):
    assert (module_project.folder / "status").read_text() == "done"
    assert (module_project.folder / "rows").read_text() == "2 rows"


def test_a_version_that_is_written_over_is_kept_and_told_of(run, module_project):
    told = re.findall(r"distparallel: (\S+) was written again .* is in (\S+)", run.output)
    versions = {
        Path(file).name: [path.read_text() for path in (*Path(folder).iterdir(), Path(file))]
        for file, folder in told
    }
    assert versions == {"gathered": ["['first']", "['second']"], "log0": ["first", "second"]}
