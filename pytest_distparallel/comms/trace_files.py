"""--dist-trace: the files that traces are written to."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

_LONGEST_NAME = 150


def file_name(test: str) -> str:
    """Readable, safe on any file system, and another for each test."""
    plain = re.sub(r"[^\w.=+-]+", "-", test, flags=re.ASCII).strip("-.")[-_LONGEST_NAME:]
    return f"{plain}-{zlib.crc32(test.encode(errors='backslashreplace')):08x}"


class TraceFolder:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError if the folder cannot be made."""
        self._folder = folder
        self._launches: Counter[str] = Counter()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--dist-trace={folder}: {error.strerror}") from None

    def stem_for(self, test: str) -> str:
        """How the names begin of the traces of a test's watched worlds."""
        return str(self._folder / file_name(test))

    def path_for(self, test: str, is_launch: bool) -> Path:
        """A test that launches workers has a trace for each launch. Any other, of its last run."""
        self._launches[test] += is_launch
        number = f"-{self._launches[test]}" * (self._launches[test] > 1)
        return self._folder / f"{file_name(test)}{number}.json"


def write_trace(path: Path, trace: dict[str, Any]) -> str | None:
    """Returns why it could not."""
    try:
        path.write_text(json.dumps(trace, separators=(",", ":")), encoding="utf-8")
    except OSError as error:
        return f"the trace could not be written to {path}: {error.strerror}"
    return None
