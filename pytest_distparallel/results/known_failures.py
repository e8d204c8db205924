"""Known-failures files: reading them, matching tests with their entries, and writing a baseline."""

from __future__ import annotations

import difflib
import fnmatch
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from pytest_distparallel.outcomes import Environment
from pytest_distparallel.results import files
from pytest_distparallel.results.files import FileError, read_text
from pytest_distparallel.results.report import Outcome, Report, Result

TABLE = "known_failure"
_WILDCARD = re.compile(r"(?<!\\)[*?]")
# Of a path, a pattern with wildcards or a range, which cost more than their length to use.
_LONGEST = 4096


class _TooLong(Exception):
    """Says what is longer than `_LONGEST`."""


@dataclass(frozen=True)
class KnownFailure:
    """One entry. A condition that is None always holds."""

    origin: str
    test: str
    outcome: str
    reason: str
    device: frozenset[str] | None = None
    backend: frozenset[str] | None = None
    torch: SpecifierSet | None = None
    world_size: frozenset[int] | SpecifierSet | None = None

    def holds_in(self, environment: Environment | None) -> bool:
        if environment is None:
            return self.device is None and self.backend is None and self.torch is None
        return (
            (self.device is None or not self.device.isdisjoint(_devices(environment)))
            and (self.backend is None or not self.backend.isdisjoint(_backends(environment)))
            # A nightly or vendor build counts as the release that it leads to.
            and (self.torch is None or release_of(environment.torch_version) in self.torch)
        )

    def holds_at(self, world_size: int | None) -> bool:
        if isinstance(self.world_size, SpecifierSet):
            return world_size is not None and str(world_size) in self.world_size
        return self.world_size is None or world_size in self.world_size

    @property
    def place(self) -> str:
        """The file or folder that holds every test the pattern can match; "" for anywhere."""
        path = self.test.partition("::")[0]
        wildcard = _WILDCARD.search(path)
        return path[: wildcard.start()].rpartition("/")[0] if wildcard else path


class Patterns:
    """Finds the entries that match a test. A baseline can hold thousands, all without wildcards."""

    def __init__(self, entries: Iterable[KnownFailure]) -> None:
        self._exact: dict[str, list[KnownFailure]] = defaultdict(list)
        self._wild: list[tuple[re.Pattern[str], KnownFailure]] = []
        for entry in entries:
            pattern = _composed(entry.test)
            if _WILDCARD.search(pattern):
                # fnmatch's expressions never go back over a `*`, however many there are.
                glob = re.sub(r"\\([*?])", r"[\1]", pattern.replace("[", "[[]"))
                self._wild.append((re.compile(fnmatch.translate(glob)), entry))
            else:
                self._exact[re.sub(r"\\([*?])", r"\1", pattern)].append(entry)

    def matching(self, test_id: str) -> list[KnownFailure]:
        """The most specific entry first."""
        test_id = _composed(test_id)
        # As on pytest's command line, a folder, file, class or function stands for all it holds.
        function = test_id.partition("[")[0]
        parents = [function[: cut.start()] for cut in re.finditer("/|::", function)]
        names = dict.fromkeys([test_id, function, *reversed(parents)])
        exact = [entry for name in names for entry in self._exact.get(name, ())]
        return exact + [entry for regex, entry in self._wild if any(map(regex.match, names))]


def escape(test_id: str) -> str:
    """The pattern that matches this test alone."""
    return re.sub(r"[*?]", r"\\\g<0>", test_id)


def release_of(torch_version: str) -> str:
    return Version(torch_version).base_version


def load(path: Path) -> list[KnownFailure]:
    document = parse(path)
    tables = document.pop(TABLE, [])
    if document:
        raise FileError(
            f"{path}: unknown key {next(iter(document))!r:.80}. Start each entry with [[{TABLE}]]."
        )
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise FileError(f"{path}: start each entry with [[{TABLE}]], in double brackets.")
    return [_entry(table, f"{path}, entry {number}") for number, table in enumerate(tables, 1)]


def _composed(text: str) -> str:
    """macOS can spell the é of a file's name as two characters, where a keyboard types one."""
    return unicodedata.normalize("NFC", text)


def _devices(environment: Environment) -> list[str]:
    """What is known of cuda holds on sim:cuda too, but not the other way round."""
    return [environment.device, environment.device.rpartition(":")[2]]


def _backends(environment: Environment) -> set[str]:
    """The backend as it was named and, of a "cpu:gloo,cuda:nccl", this device's part."""
    name = environment.backend.lower()
    prefix = f"{_devices(environment)[-1]}:"
    return {name, *(part.removeprefix(prefix) for part in name.split(","))}


def _entry(table: Mapping[str, object], origin: str) -> KnownFailure:
    if isinstance(table.get("test"), str):
        origin += f" ({table['test']:.500})"
    fields = {}
    for key, value in table.items():
        if key not in _FIELDS:
            close = difflib.get_close_matches(key.lower(), _FIELDS, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(_FIELDS)}."
            raise FileError(f"{origin}: unknown key {key!r:.80}. {remedy}")
        parse, expected = _FIELDS[key]
        try:
            fields[key] = parse(value)
        except (ValueError, InvalidSpecifier):
            raise FileError(f"{origin}: {key} must be {expected}, not {value!r:.80}") from None
        except _TooLong as what:
            raise FileError(
                f"{origin}: {what} is too long: the limit is {_LONGEST:,} characters"
            ) from None
    for key in ("test", "outcome", "reason"):
        if key not in fields:
            raise FileError(f"{origin}: {key} is missing. Give {_FIELDS[key][1]}.")
    return KnownFailure(origin, **fields)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError
    return value.strip()


def _pattern(value: object) -> str:
    pattern = _text(_text(value).removeprefix("./").rstrip("/"))
    # A test's parameters can make its id any length, and a baseline has to name it.
    if len(pattern) > _LONGEST and _WILDCARD.search(pattern):
        raise _TooLong("a pattern with wildcards")
    if len(pattern.partition("::")[0]) > _LONGEST:
        raise _TooLong("the test's path")
    return pattern


def _outcome(value: object) -> str:
    outcome = _text(value).lower()
    if outcome not in ("fail", "skip"):
        raise ValueError
    return outcome


def _one_or_more(value: object) -> list[Any]:
    if value == []:
        raise ValueError
    return value if isinstance(value, list) else [value]


def _names(value: object) -> frozenset[str]:
    return frozenset(_text(name).lower() for name in _one_or_more(value))


def _range(value: object) -> SpecifierSet:
    if len(text := _text(value)) > _LONGEST:
        raise _TooLong("a range")
    return SpecifierSet(text)


def _sizes(value: object) -> frozenset[int] | SpecifierSet:
    if isinstance(value, str):
        return _range(value)
    sizes = _one_or_more(value)
    if any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError
    return frozenset(sizes)


_FIELDS: dict[str, tuple[Callable[[object], Any], str]] = {
    "test": (_pattern, "a test id, in which * and ? are wildcards"),
    "outcome": (_outcome, '"fail" or "skip"'),
    "reason": (_text, "a text that names the cause"),
    "device": (_names, 'a name such as "cpu", or a list of names'),
    "backend": (_names, 'a name such as "gloo", or a list of names'),
    "torch": (_range, 'a version range such as "<2.9" or "==2.13.*"'),
    "world_size": (_sizes, 'a positive integer, a list of them, or a range such as ">=2"'),
}


if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Each form matches even if it is never closed, so that no text is searched twice.
_STRING_OR_COMMENT = re.compile(
    "|".join(
        [
            r'""".*?(?:"{3,5}|\Z)',
            r"'''.*?(?:'{3,5}|\Z)",
            r'"[^"\n]*"?',
            r"'[^'\n]*'?",
            r"#[^\n]*",
        ]
    ),
    re.DOTALL,
)
# The parser's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(rf"\.(?:[\w \t-]+\.){{{files.DEPTH - 1}}}")
_LONG_WORD = re.compile(rf"\b\w{{{files.DIGITS + 1}}}")


def parse(path: Path) -> dict[str, Any]:
    # Text copied from a web page has no-break spaces, which TOML does not take for spaces.
    text = read_text(path, files.KNOWN_FAILURES_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    syntax = _without_strings_and_comments(text)
    if _DEEP_KEY.search(syntax):
        raise FileError(f"{path} {files.TOO_DEEP}")
    if _LONG_WORD.search(syntax):
        raise FileError(
            f"{path} has a number or key that is too long: the limit is {files.DIGITS} characters"
        )
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FileError(f"{path} is not valid TOML: {error!s:.300}") from None
    except RecursionError:
        raise FileError(f"{path} {files.TOO_DEEP}") from None
    if files.is_too_deep(document):
        raise FileError(f"{path} {files.TOO_DEEP}")
    return document


def _without_strings_and_comments(text: str) -> str:
    """Each becomes a dash, which can be part of a key as a string can."""
    unescaped = text.replace("\\\\", "-").replace('\\"', "-")
    return _STRING_OR_COMMENT.sub("-", unescaped)


_HEADER = "# Written by `distparallel baseline`. Replace each reason with the cause you find.\n"


def baseline(report: Report, keep_known: bool = False) -> str:
    """With `keep_known`, the failures that were already expected get entries too."""
    entries = [
        _entry_text(test, report)
        for test in report.tests
        if is_markable(test)
        and (test.outcome.is_failure or (keep_known and test.outcome is Outcome.KNOWN_FAILURE))
    ]
    text = "\n".join([_HEADER, *entries])
    if len(text.encode()) > files.KNOWN_FAILURES_BYTES:
        too_large = files.too_large(files.KNOWN_FAILURES_BYTES)
        raise FileError(
            f"a baseline of {len(entries):,} tests {too_large}. "
            "Write entries for whole files or folders instead."
        )
    return text


def is_markable(test: Result) -> bool:
    """False for a file that could not be collected, whose error no marker can excuse."""
    return "::" in test.id


def _entry_text(test: Result, report: Report) -> str:
    was_skipped = test.outcome is Outcome.KNOWN_FAILURE and not test.details and not test.fault
    # An expected hang that cannot be proved would cost the whole timeout in every run.
    skip = was_skipped or (test.has_hung and not test.is_deadlock)
    how = "" if test.outcome is Outcome.KNOWN_FAILURE else test.outcome.label
    fields = {
        "test": _quoted(escape(test.id)),
        "outcome": _quoted("skip" if skip else "fail"),
        "reason": _quoted(": ".join(filter(None, [how, test.message])) or test.outcome.label),
    }
    if report.environment is not None and test.world_size is not None:
        fields["device"] = _quoted(report.environment.device)
        fields["backend"] = _quoted(report.environment.backend)
        fields["world_size"] = str(test.world_size)
    return "".join([f"[[{TABLE}]]\n", *(f"{key} = {value}\n" for key, value in fields.items())])


def _quoted(text: str) -> str:
    text = text.encode("utf-8", "replace").decode()  # TOML cannot hold a lone surrogate.
    text = re.sub(r'["\\]', r"\\\g<0>", text)
    # A no-break space would be read back as a space.
    return '"' + re.sub(r"[\x00-\x1f\x7f\xa0]", lambda c: f"\\u{ord(c[0]):04x}", text) + '"'
