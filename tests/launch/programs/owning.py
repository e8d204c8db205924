"""Its collection leaves what only one process can own."""

import atexit
import gzip
import os
import subprocess

from saving import OUT, Saver, save

from conftest import GATHERED

RANK = os.environ.get("RANK", "0")
SERVER = subprocess.Popen(["sleep", "1000"])
atexit.register(SERVER.wait)
atexit.register(SERVER.terminate)
RESULTS = []
atexit.register(lambda: save(f"results{RANK}", repr(RESULTS)))
APPENDED = open(OUT / "appended", "a")  # noqa: SIM115
COMPRESSED = gzip.open(OUT / f"rows{RANK}.gz", "wt")  # noqa: SIM115
SAVER = Saver(f"del{RANK}")


def test_server_is_up(world):
    assert SERVER.poll() is None


def test_files_from_import(world):
    APPENDED.write("row\n")
    COMPRESSED.write("row\n")


def test_results(world):
    RESULTS.append(world.rank)
    GATHERED.append(world.rank)
