"""A disk that is full when ranks start is named."""

import errno
import shutil
import tempfile
from types import SimpleNamespace

import pytest

from pytest_distparallel.launch import processes


@pytest.mark.parametrize(("free", "is_named"), [(0, True), (4096, False)])
def test_an_error_that_does_not_say_why(monkeypatch, free, is_named):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(tempfile, "tempdir", "/scratch")
    text = processes.explain_full_disk(
        FileNotFoundError(errno.ENOENT, "No usable temporary directory")
    )
    assert ("the disk that holds /scratch is full" in text) == is_named


def test_no_room_for_a_ranks_files(project):
    project.write(
        test_it="""
            import errno, os, tempfile
            CONTROLLER, make = os.getpid(), tempfile.TemporaryFile

            def make_only_in_the_controller(*arguments, **keywords):
                if os.getpid() != CONTROLLER:
                    raise OSError(errno.ENOSPC, "no room", "/scratch/file")
                return make(*arguments, **keywords)

            # As on systems that keep no files in memory.
            vars(os).pop("memfd_create", None)
            tempfile.TemporaryFile = make_only_in_the_controller

            def test_it(world):
                pass
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1", "--dist-start-method=fork")
    assert "the disk that holds /scratch is full" in run.cases["test_it"].text
