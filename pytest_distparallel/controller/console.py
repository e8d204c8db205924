"""The controller's terminal, as ranks use it: live output and logs, and debuggers' prompts."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.protocol.messages import OUTPUT_LIMIT, Logged, Output
from pytest_distparallel.wording import label_lines

_LONGEST_PARTIAL_LINE = 1 << 16


class Console:
    """Holds ranks' output until a report takes it, shows it at once under -s, or does both."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._capture: Any = config.pluginmanager.get_plugin("capturemanager")
        method = config.getoption("capture", "no")
        self.streaming, self._captures = method in ("no", "tee-sys"), method != "no"
        self._held: dict[tuple[int, int, str], str] = {}
        # The start of a line that is to be shown when it is complete.
        self._unshown: dict[tuple[int, int, str], str] = {}
        self._is_worker = hasattr(config, "workerinput")
        self._line_is_open = True

    def hear(self, pool: int, rank: int, output: Output) -> None:
        key = pool, rank, output.stream
        if self._captures:
            self._held[key] = (self._held.get(key, "") + output.text)[-4 * OUTPUT_LIMIT :]
        if self.streaming:
            text = self._unshown.pop(key, "") + output.text
            end = len(text) if len(text) > _LONGEST_PARTIAL_LINE else text.rfind("\n") + 1
            self.show(rank, output.stream, text[:end])
            self._unshown[key] = text[end:]

    def log(self, rank: int, logged: Logged) -> None:
        text = label_lines(rank, logged.text).removesuffix("\n")
        private_pytest.write_log(self._config, logged.log, logged.phase, text)
        self._line_is_open &= logged.log != private_pytest.TERMINAL

    def take(self) -> dict[str, str]:
        """All that is held, labelled by rank, for each stream that has any."""
        for (_, rank, stream), text in sorted(self._unshown.items()):
            self.show(rank, stream, text)
        taken: dict[str, str] = {}
        for (_, rank, stream), text in sorted(self._held.items()):
            taken[stream] = taken.get(stream, "") + label_lines(rank, text)
        self._held.clear()
        self._unshown.clear()
        self._line_is_open = True
        return taken

    def interject(self, text: str) -> None:
        """Speak while a test runs. Of an xdist worker's streams only stderr is shown."""
        self._write("stderr" if self._is_worker else "stdout", f"\ndistparallel: {text}\n")

    def show(self, rank: int, stream: str, text: str) -> None:
        if text:
            # pytest leaves its own line open for the test's result.
            start, self._line_is_open = "\n" * self._line_is_open, False
            self._write(stream, start + label_lines(rank, text))

    def _write(self, stream: str, text: str) -> None:
        # Ranks also work inside an ordinary test's phases, which pytest captures.
        with private_pytest.uncaptured(self._config):
            file = getattr(sys, stream)
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()

    def ask(self, pool: int, rank: int) -> str:
        """Show what a rank's debugger has written, and read the user's answer."""
        unseen = self._unshown if self.streaming else self._held
        shown, _, prompt = unseen.pop((pool, rank, "stdout"), "").rpartition("\n")
        if self._capture:
            self._capture.suspend_global_capture(in_=True)
        try:
            self.show(rank, "stderr", unseen.pop((pool, rank, "stderr"), ""))
            self.show(rank, "stdout", shown)
            with contextlib.suppress(EOFError, OSError):
                return input(f"[rank {rank}] {prompt}") + "\n"
            return ""
        finally:
            if self._capture:
                self._capture.resume_global_capture()
                self._capture.suspend_global_capture()
