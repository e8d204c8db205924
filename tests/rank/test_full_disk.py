"""Tests that write no file of their own are not harmed by a full disk."""

import os
import shutil
import subprocess
import sys

import pytest

ON_A_TINY_DISK = (
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    *('mount -t tmpfs -o size=256k tiny "$TMPDIR" && exec "$@"', "sh"),
)
TESTS = """
    import os, signal, pytest, torch.distributed as dist

    def test_fills_the_disk(world):
        with pytest.raises(OSError), open(f"{os.environ['TMPDIR']}/{world.rank}", "wb", 0) as file:
            while True:
                file.write(bytes(4096))

    def test_communicates(world):
        for _ in range(20):
            dist.barrier()

    def test_crashes(world):
        dist.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_communicates_on_new_ranks(world):
        dist.barrier()
"""


@pytest.mark.parametrize("files_in_memory", [True, False])
def test_a_full_disk_ends_no_rank(project, files_in_memory):
    disk = project.folder / "disk"
    disk.mkdir()
    trial = ["env", f"TMPDIR={disk}", *ON_A_TINY_DISK, "true"]
    if not shutil.which("unshare") or subprocess.run(trial, check=False).returncode:
        pytest.skip("this system does not let us mount a file system of our own")
    project.write(
        test_it=TESTS,
        conftest="" if files_in_memory else "import os; vars(os).pop('memfd_create', 0)",
    )
    run = project.run(
        *("--dist-device=cpu", "--dist-world-size=2"),
        env={"TMPDIR": str(disk)},
        launcher=(*ON_A_TINY_DISK, sys.executable),
    )
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "passed"]
    crash = run.cases["test_crashes"].text
    assert "rank 1 died: SIGKILL" in crash
    # conda-forge builds Python for a C library that has no such files.
    has_journal = files_in_memory and hasattr(os, "memfd_create")
    assert ("its last call was barrier #1" in crash) == has_journal
