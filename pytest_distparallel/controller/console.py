"""The controller's terminal, as ranks use it: output under -s, and debuggers' prompts."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

import pytest

from pytest_distparallel.wire.messages import OUTPUT_LIMIT, Output
from pytest_distparallel.wording import label_lines

_LONGEST_PARTIAL_LINE = 1 << 16


class Console:
    """Holds ranks' output until a report takes it, or shows it at once under -s."""

    def __init__(self, config: pytest.Config) -> None:
        self._capture: Any = config.pluginmanager.get_plugin("capturemanager")
        self.streaming = config.getoption("capture", "no") == "no"
        self._held: dict[tuple[int, int, str], str] = {}
        self._is_worker = hasattr(config, "workerinput")
        self._line_is_open = True
        self._paused = 0.0

    def now(self) -> float:
        """A clock that stands still while the user is at a prompt."""
        return time.monotonic() - self._paused

    def hear(self, pool: int, rank: int, output: Output) -> None:
        key = pool, rank, output.stream
        text = self._held.pop(key, "") + output.text
        if self.streaming:
            end = len(text) if len(text) > _LONGEST_PARTIAL_LINE else text.rfind("\n") + 1
            self._show(rank, output.stream, text[:end])
            text = text[end:]
        if text:
            self._held[key] = text[-4 * OUTPUT_LIMIT :]

    def take(self) -> dict[str, str]:
        """All that is held, labelled by rank, for each stream that has any."""
        taken: dict[str, str] = {}
        for (_, rank, stream), text in sorted(self._held.items()):
            if self.streaming:
                self._show(rank, stream, text)
            else:
                taken[stream] = taken.get(stream, "") + label_lines(rank, text)
        self._held.clear()
        self._line_is_open = True
        return taken

    def interject(self, text: str) -> None:
        """Speak while a test runs. Of an xdist worker's streams only stderr is shown."""
        self._write("stderr" if self._is_worker else "stdout", f"\ndistparallel: {text}\n")

    def _show(self, rank: int, stream: str, text: str) -> None:
        if text:
            # pytest leaves its own line open for the test's result.
            start, self._line_is_open = "\n" * self._line_is_open, False
            self._write(stream, start + label_lines(rank, text))

    def _write(self, stream: str, text: str) -> None:
        file = getattr(sys, stream)
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()

    def ask(self, pool: int, rank: int) -> str:
        """Show what a rank's debugger has written, and read the user's answer."""
        started = time.monotonic()
        shown, _, prompt = self._held.pop((pool, rank, "stdout"), "").rpartition("\n")
        if self._capture:
            self._capture.suspend_global_capture(in_=True)
        try:
            self._show(rank, "stderr", self._held.pop((pool, rank, "stderr"), ""))
            self._show(rank, "stdout", shown)
            with contextlib.suppress(EOFError, OSError):
                return input(f"[rank {rank}] {prompt}") + "\n"
            return ""
        finally:
            if self._capture:
                self._capture.resume_global_capture()
                self._capture.suspend_global_capture()
            self._paused += time.monotonic() - started
