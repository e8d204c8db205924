"""Temporary folders that every rank finds under the same name, with no communication."""

from __future__ import annotations

from collections import Counter
from pathlib import Path


class SharedFolders:
    """The `dist_tmp_path_factory` fixture on a rank."""

    def __init__(self, node: int, run: int) -> None:
        """`run` is a number that all ranks of this run have, and no earlier run had."""
        # pytest clears out --basetemp only on the first machine.
        self._node_suffix = f"-node{node}-{run:08x}"
        self.begin("")

    def begin(self, folder: str) -> None:
        """Counting starts again with each test, so that one rank's extra call ends with it."""
        self._folder = folder
        self._made: Counter[str] = Counter()

    @property
    def of_the_test(self) -> Path:
        # Made only on demand: pathlib calls functions that a wider fixture may have mocked.
        return Path(self._folder)

    @property
    def of_the_node(self) -> Path:
        return Path(self._folder + self._node_suffix)

    def mktemp(self, basename: str) -> Path:
        """A new folder. The nth call with a name in a test gives the same one on every rank."""
        __tracebackhide__ = True
        if Path(basename).name != basename:
            raise ValueError(f"mktemp({basename!r}): give a plain name, with no folder in it")
        folder = Path(f"{self._folder}-folders", f"{basename}-{self._made[basename]}")
        self._made[basename] += 1
        folder.mkdir(parents=True, exist_ok=True)
        return folder
