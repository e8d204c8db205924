"""Builds the extension on first use, once for each torch and Python, and keeps it in a cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODULE = "distparallel_sim"
SOURCES = Path(__file__).with_name("csrc")
# Older headers lack parts of the C++ interface that the extension uses. Any newer torch is tried.
OLDEST_TORCH = (2, 13)
# Small operators spend much of their time in our code, and torch's headers dominate the build's.
# NDEBUG is as in torch's releases, whose classes have other members without it.
FLAGS = ("-O1", "-g0", "-DNDEBUG", "-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO")


class Unavailable(Exception):
    """Says in one line why the device cannot be had."""


def check_torch(version: str, has_gloo: bool) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise Unavailable(f"it needs torch {oldest} or later, and this is {version}")
    if not has_gloo:
        raise Unavailable("it needs a torch that was built with torch.distributed and gloo")


def built(announce: Callable[[str], None]) -> Path:
    """The extension's file. One process builds it while any others wait."""
    import torch

    folder = _cache() / f"torch-{torch.__version__}-{_fingerprint(torch.version.git_version)}"
    library = folder / f"{MODULE}.so"
    try:
        if _is_whole(library):
            return library
        variables = _tool_variables()
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel ends this lock with its holder. torch's own would outlive a killed build.
        with (folder / "lock").open("wb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                announce("waiting for another run that is building the simulated device")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(library):
                announce(f"building the simulated device, once, in about a minute: {folder}")
                _build(library, variables)
    except OSError as error:
        raise Unavailable(f"cannot build it ({error}); set TORCH_EXTENSIONS_DIR") from None
    return library


def _is_whole(library: Path) -> bool:
    """Loading a file that was cut short, as by restoring a CI cache, would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library)
    except FileNotFoundError:
        return False


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _cache() -> Path:
    """Beside torch's other extensions, without the time that importing its builder takes."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions")
    return root.absolute() / MODULE


def _fingerprint(torch_commit: str) -> str:
    digest = hashlib.sha256(f"{torch_commit} {sysconfig.get_config_var('SOABI')} {FLAGS}".encode())
    for file in sorted([*SOURCES.glob("*/*.cpp"), *SOURCES.glob("*/*.h")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _tool_variables() -> dict[str, str]:
    # The ninja package's program is beside the interpreter, which need not be on the PATH.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    compiler = os.environ.get("CXX", "").strip() or "c++"
    if not shutil.which(compiler.split()[0], path=path):
        raise Unavailable(
            f"building it needs a C++20 compiler, and there is no {compiler}: "
            "install g++ or clang++, or name one in CXX"
        )
    if not shutil.which("ninja", path=path):
        raise Unavailable("building it needs ninja: pip install ninja")
    # The builder imports torch too, and must not ask for the device that it is building.
    return {**os.environ, "PATH": path, "CXX": compiler, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def _build(library: Path, variables: dict[str, str]) -> None:
    log = library.with_name("build.log")
    # What a build that was killed has left. Whoever holds the lock is the only builder.
    for leftover in library.parent.glob("scratch-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    # In a process of its own, since torch's builder loads what it has built.
    with (
        tempfile.TemporaryDirectory(
            prefix="scratch-", dir=library.parent, ignore_cleanup_errors=True
        ) as scratch,
        log.open("wb") as output,
    ):
        # With -m, the user's folder would shadow the standard library.
        command = [sys.executable, __file__, scratch]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with subprocess.Popen(command, env=variables, start_new_session=True, **streams) as builder:
            status = builder.wait()
        if status != 0:
            lines = log.read_text(errors="replace").splitlines() or [""]
            cause = next((line for line in lines if "error: " in line), lines[-1])
            raise Unavailable(f"the build failed ({cause.strip()[-200:]}); see {log}")
        os.replace(Path(scratch, library.name), library)
        library.with_suffix(".sha256").write_bytes(_digest(library))


def _compile(scratch: Path) -> None:
    from torch.utils import cpp_extension

    # Most of the time goes into torch's headers, so there are only two units.
    shutil.copytree(SOURCES, scratch, dirs_exist_ok=True)
    units = []
    for folders in (("device", "races"), ("backend",)):
        files = [file for folder in folders for file in sorted((scratch / folder).glob("*.cpp"))]
        units.append(scratch / f"{folders[0]}.cpp")
        units[-1].write_text("".join(f'#include "{f.parent.name}/{f.name}"\n' for f in files))
    cpp_extension.load(
        MODULE,
        list(map(str, units)),
        extra_cflags=[*FLAGS, "-Wall", "-Wextra"],
        build_directory=str(scratch),
        verbose=True,
    )


def _end_with_parent() -> None:
    """However pytest ends, our input closes. ninja passes the signal on to the compilers."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _compile(Path(sys.argv[1]))
