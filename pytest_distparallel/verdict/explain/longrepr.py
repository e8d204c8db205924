"""A failure's text, built in pytest's serialised form so that colours and --tb styles survive."""

from __future__ import annotations

from typing import Any

from pytest_distparallel.protocol.messages import PhaseResult
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.records import Results, crash_of, message_of
from pytest_distparallel.wording import name_ranks


def _chain(result: PhaseResult) -> list[Any]:
    longrepr = result.longrepr
    return longrepr["chain"] or [(longrepr["reprtraceback"], longrepr["reprcrash"], None)]


def _route(result: PhaseResult) -> object:
    """Equal for failures that came about in the same way, whatever the values involved."""
    if not isinstance(result.longrepr, dict):
        return result.when, str(result.longrepr)
    entries = [entry["data"] for link in _chain(result) for entry in link[0]["reprentries"]]
    places = [entry.get("reprfileloc") or {} for entry in entries] + [crash_of(result)]
    return result.when, *result.raised[:1], *((p.get("path"), p.get("lineno")) for p in places)


class LongRepr:
    def __init__(self) -> None:
        self._links: list[Any] = []
        self._sections: list[Any] = []
        self._headline: dict[str, Any] | None = None

    def headline(self, message: str, site: Frame | None = None) -> None:
        """The line for pytest's short summary. The first one given stands."""
        if self._headline is None:
            path, line = (site.file, site.line) if site else ("", 0)
            self._headline = {"path": path, "lineno": line, "message": message}

    def tell(self, text: str) -> None:
        if text:
            gap = "\n" if self._links else ""
            entry = {"type": "ReprEntryNative", "data": {"lines": [f"{gap}{text}\n"]}}
            self._links.append(
                ({"reprentries": [entry], "extraline": None, "style": "native"}, None, None)
            )

    def tell_failures(self, failures: Results) -> None:
        """Each distinct traceback once; ranks that differ only in values get a line each."""
        routes: dict[object, dict[str, list[tuple[int, PhaseResult]]]] = {}
        for rank, result in failures:
            variants = routes.setdefault(_route(result), {})
            variants.setdefault(message_of(result), []).append((rank, result))
        for variants in routes.values():
            (message, first), *others = variants.items()
            self._tell_traceback(name_ranks(rank for rank, _ in first), message, first[0][1])
            self.tell(
                "\n".join(
                    f"{name_ranks(rank for rank, _ in group)} failed at the same line: "
                    + "\n    ".join(text.splitlines()[:8])
                    for text, group in others
                )
            )

    def _tell_traceback(self, who: str, message: str, result: PhaseResult) -> None:
        crash = crash_of(result)
        site = Frame(crash["path"], crash["lineno"], "") if crash else None
        self.headline(f"{who}: {message}", site)
        title = f"{who} failed{'' if result.when == 'call' else f' in {result.when}'}:"
        if isinstance(result.longrepr, dict):
            self.tell(title)
            self._links += _chain(result)
            self._sections += result.longrepr["sections"]
        else:
            self.tell(f"{title}\n{str(result.longrepr or result.xfail_reason).rstrip()}")

    def append(self, serialised: dict[str, Any]) -> None:
        """Go on with all of another failure."""
        self._headline = self._headline or serialised["reprcrash"]
        if self._links:
            self.tell("Also:")
        self._links += serialised["chain"]
        self._sections += serialised["sections"]

    @staticmethod
    def text_of(serialised: dict[str, Any]) -> str:
        """For one that has no traceback of pytest's."""
        entries = (entry for link in serialised["chain"] for entry in link[0]["reprentries"])
        return "".join(line for entry in entries for line in entry["data"]["lines"]).rstrip()

    def serialised(self) -> dict[str, Any]:
        *earlier, (last, _, description) = self._links
        # pytest takes the summary line from the last link.
        return {
            "reprcrash": self._headline,
            "reprtraceback": last,
            "sections": self._sections,
            "chain": [*earlier, (last, self._headline, description)],
        }
