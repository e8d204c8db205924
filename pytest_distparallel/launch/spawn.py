"""Fresh interpreters."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import astuple

from pytest_distparallel.compat import of_start_up
from pytest_distparallel.devices import FORK_SAFE_VARIABLES
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe
from pytest_distparallel.rank.link import Descriptors


def pid_of(process: subprocess.Popen[bytes]) -> int:
    # We reap by id, so Popen must neither reap the process nor warn that it is still running.
    process.returncode = 0
    return process.pid


def python_command(module: str, import_path: Sequence[str], *arguments: object) -> list[str]:
    """The command that calls `module.main(*arguments)` with our flags and this import path."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, import_path))!r}; "
        f"from {module} import main; main(*{arguments!r})"
    )
    return [sys.executable, *of_start_up.interpreter_flags(), "-c", code]


def spawn_rank(recipe: SpawnRecipe, spec: RankSpec, theirs: Descriptors, server: int = -1) -> int:
    """With the socket `server`, the rank leaves a fork server behind."""
    descriptors = astuple(theirs)
    # The orders wait in the file that will later take the rank's stack dumps.
    with open(theirs.dump, "ab", closefd=False) as orders:
        orders.write(encode(recipe) + encode(spec))
    variables = {**spec.default_variables, **recipe.environment}
    if spec.hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(spec.hash_seed)
    if spec.method == "forkserver":
        variables = FORK_SAFE_VARIABLES | variables
    module = "pytest_distparallel.launch.new_interpreter"
    rank = subprocess.Popen(
        python_command(module, recipe.import_path, descriptors, os.getpid(), server),
        cwd=recipe.directory,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=theirs.stdout,
        stderr=theirs.stderr,
        pass_fds=[descriptor for descriptor in (*descriptors, server) if descriptor >= 0],
        start_new_session=True,
    )
    return pid_of(rank)
