"""What a fork would share is put right in the rank, or makes `auto` spawn."""

# ruff: noqa: SIM115

import asyncio
import contextlib
import gc
import logging
import mmap
import multiprocessing
import os
import socket
import sqlite3
import sys
import tempfile
from collections import Counter

import pytest

from pytest_distparallel.controller.early_reads import find_early_read
from pytest_distparallel.host.import_watch import ImportWatch
from pytest_distparallel.host.sharing import shared_by_fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere `auto` never forks")
CPU = "--dist-device=cpu"


@contextlib.contextmanager
def pipe(_path):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):
        yield


@contextlib.contextmanager
def connection(_path):
    first, second = socket.socketpair()
    with first, second:
        yield


def database(path):
    connected = sqlite3.connect(path)
    connected.execute("create table cases (x)")
    return contextlib.closing(connected)


def hazards_of(opener, path, during_collection=True):
    path.touch()
    gc.collect()
    before = Counter(shared_by_fork(set()))
    watch = ImportWatch()
    watch.stop()
    with opener(path):
        if not during_collection:
            watch.imports_begin()
        return "; ".join(Counter(shared_by_fork(watch.files_from_imports())) - before)


SHARED = {
    "written": (lambda path: open(path, "w"), "data, which collection opened"),
    "appended and read": (lambda path: open(path, "a+"), "data, which is open for reading and"),
    "nameless": (lambda _: tempfile.TemporaryFile(), "a temporary file"),
    "database": (database, "data, which is open for reading and writing"),
    "pipe": (pipe, "a pipe"),
    "connected": (connection, "a socket"),
    "listening": (lambda _: socket.create_server(("127.0.0.1", 0)), "a socket"),
    "event loop": (lambda _: contextlib.closing(asyncio.new_event_loop()), "a socket"),
    "mapped": (lambda _: mmap.mmap(-1, 16), "writable memory"),
    "lock": (lambda _: multiprocessing.get_context("fork").Lock(), "writable memory"),
}
HARMLESS = {
    "read": open,
    "appended": lambda path: open(path, "a"),
    "folder": lambda path: os.scandir(path.parent),
    "log": lambda path: contextlib.closing(logging.FileHandler(path, "w")),
    "null": lambda _: open(os.devnull, "r+"),
    "copy of stderr": lambda _: open(os.dup(2), "w"),
    "mapped privately": lambda _: mmap.mmap(-1, 16, access=mmap.ACCESS_COPY),
}


@pytest.mark.parametrize("kind", SHARED)
def test_a_hazard(kind, tmp_path):
    opener, words = SHARED[kind]
    assert words in hazards_of(opener, tmp_path / "data")


@pytest.mark.parametrize("kind", HARMLESS)
def test_no_hazard(kind, tmp_path):
    assert not hazards_of(HARMLESS[kind], tmp_path / "data")


def test_of_what_plugins_open_only_a_database_counts(tmp_path):
    for kind in ("written", "nameless", "pipe", "connected"):
        assert not hazards_of(SHARED[kind][0], tmp_path / "data", during_collection=False)
    assert hazards_of(database, tmp_path / "data", during_collection=False)


def test_every_forked_rank_reads_on_from_where_collection_stopped(project):
    project.write(
        test_it="""
            import logging, os, pathlib, pytest, tqdm

            pathlib.Path("folder").mkdir()
            pathlib.Path("folder/entry").touch()
            pathlib.Path("rows").write_text("header,rows")
            FOLDER, ROWS = os.scandir("folder"), open("rows", "rb", buffering=0)
            ROWS.read(7)
            os.unlink("rows")
            logging.getLogger().addHandler(logging.FileHandler("own.log", "w"))
            list(tqdm.trange(1))

            def read():
                assert ROWS.read() == b"rows"
                assert [entry.name for entry in FOLDER] == ["entry"]

            def test_first_ranks(world):
                read()

            def test_pytest_process():
                read()

            def test_later_ranks(world):
                read()
        """
    )
    run = project.run(
        *(CPU, "--dist-world-size=2", "--dist-isolate", "--log-file=run.log", "--debug=debug.log"),
        *("-p", "pytest_cov", "--cov=.", "--cov-context=test"),
        new_interpreter=True,
    )
    assert list(run.outcomes.values()) == ["passed"] * 3
    assert "spawned" not in run.output


def test_a_temporary_file_from_conftest_is_each_ranks_own(project):
    project.write(
        conftest="import tempfile; SCRATCH = tempfile.TemporaryFile(buffering=0)",
        test_it="""
            from conftest import SCRATCH

            def test_ordinary():
                SCRATCH.write(b"theirs")

            def test_it(world):
                assert SCRATCH.tell() == 0
        """,
    )
    run = project.run(CPU, "--dist-world-size=1")
    assert run.status == 0
    assert "spawned because forked ranks would share a temporary file" in run.output


@pytest.mark.parametrize(
    "order",
    [{"PYTEST_ADDOPTS": "-p reader"}, {"PYTEST_PLUGINS": "reader"}],
    ids=["before ours", "after ours"],
)
def test_a_plugin_that_reads_rank_as_it_loads(project, order):
    project.write(
        reader="import os\nRANK = os.environ.get('RANK')",
        test_it="import reader\ndef test_it(world): assert reader.RANK == '0'",
    )
    run = project.run(CPU, "--dist-world-size=1", env=order, new_interpreter=True)
    assert run.status == 0
    assert "fork servers because reader.py:2 reads RANK" in run.output


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("RANK = early_helper.rank()", 3),
        ("def pytest_addoption(parser): parser.addoption('--x', default=early_helper.rank())", 3),
        ("def pytest_runtest_call(): early_helper.rank()", None),
    ],
    ids=["through a helper", "for an option", "only in tests"],
)
def test_an_earlier_plugin_counts_only_if_it_has_read(pytester, source, line):
    pytester.syspathinsert()
    pytester.makepyfile(
        early_helper="import os\ndef rank():\n  return os.getenv('LOCAL_RANK')",
        early_plugin=f"import early_helper\n{source}",
    )
    config = pytester.parseconfig("-p", "early_plugin")
    read = find_early_read(config, ["early_helper", "early_plugin"])
    assert read == (line and ("LOCAL_RANK", str(pytester.path / "early_helper.py"), line))


def test_a_lock_on_an_appended_file_excludes_other_ranks_and_pytests_output_is_no_hazard(project):
    project.write(
        test_it="""
            import fcntl, pytest, torch.distributed as dist
            LOG = open("log", "a")

            def test_it(world):
                if world.rank == 0:
                    fcntl.flock(LOG, fcntl.LOCK_EX)
                dist.barrier()
                if world.rank == 1:
                    with pytest.raises(BlockingIOError):
                        fcntl.flock(LOG, fcntl.LOCK_EX | fcntl.LOCK_NB)
        """
    )
    with (project.folder / "output").open("w+") as output:
        run = project.run(CPU, "--dist-world-size=2", stdout=output)
    assert run.outcomes == {"test_it": "passed"}
    assert "start method fork" in (project.folder / "output").read_text()
