"""The JSON report: its values, and their way to and from a file."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from pytest_distparallel.outcomes import Environment, Fault
from pytest_distparallel.results import files
from pytest_distparallel.results.files import (
    FileError,
    is_device,
    not_utf8,
    read_bytes,
    write_atomically,
)
from pytest_distparallel.wording import DEADLOCK, TIMEOUT

FORMAT = "pytest-distparallel-report"
# Raised only when a reader of the old version would misread the new. Keys may be added freely.
VERSION = 1
# What each test keeps of its details, in turn, while the report is too large to be read back.
_SHORTER_DETAILS = (1000, 0)


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    KNOWN_FAILURE = "known_failure"
    UNSUPPORTED = "unsupported"
    SKIPPED = "skipped"

    @property
    def is_failure(self) -> bool:
        """Whether this fails a run."""
        return self in (Outcome.FAILED, Outcome.WRONG, Outcome.CRASHED, Outcome.HUNG)

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")


@dataclass(frozen=True)
class Result:
    """How one test ended. A test that is not distributed has no world size."""

    id: str
    outcome: Outcome
    duration: float = 0.0
    world_size: int | None = None
    fault: Fault | None = None
    message: str = ""
    details: str = ""

    @property
    def has_hung(self) -> bool:
        """Whether or not that was expected."""
        return self.fault is Fault.HUNG or self.outcome is Outcome.HUNG

    @property
    def is_deadlock(self) -> bool:
        """Whether it hung provably, and so ends in seconds. Version 1 keeps that in words alone."""
        return self._hang.startswith(DEADLOCK) or (
            self.outcome is Outcome.HUNG and self.message.startswith(DEADLOCK)
        )

    @property
    def where_it_hung(self) -> str:
        """What each rank was doing, on one line. Empty unless the test hung."""
        rows = itertools.takewhile(lambda row: row.startswith("  "), self._hang.splitlines()[1:])
        return "; ".join(" ".join(row.split()) for row in rows)

    @property
    def _hang(self) -> str:
        if not self.has_hung:
            return ""
        title = re.search(f"^({DEADLOCK}|{TIMEOUT})", self.details, re.MULTILINE)
        return self.details[title.start() :] if title else ""


@dataclass(frozen=True)
class Report:
    """One run. It has no environment if it reached no distributed test."""

    environment: Environment | None
    tests: tuple[Result, ...]
    complete: bool = True
    exit_status: int = 0
    started: str = ""
    duration: float = 0.0
    software: Mapping[str, str] = field(default_factory=dict)
    # Ordinary tests can use a simulated device too, in a run that has no environment.
    simulated: bool = False

    @property
    def setting(self) -> str:
        """What the run ran on, in a few words."""
        if (env := self.environment) is None:
            return "no distributed tests" + ", on a simulated device" * self.simulated
        ranks = f"{env.world_size} rank{'s' * (env.world_size != 1)}"
        device = env.device + " (simulated)" * env.simulated
        return f"{device}, {env.backend}, torch {env.torch_version}, {ranks}{env.layout}"


def save(report: Report, path: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, **asdict(report)}
    # Only where they apply, so that other runs' reports stay as the first release wrote them.
    for fields in (document, document["environment"] or {}):
        for key in ("simulated", "shared_devices", "one_hash_order", "nodes"):
            if not fields.get(key):
                fields.pop(key, None)
    document["tests"] = document.pop("tests")  # The long list goes last.
    for text in _ever_shorter(document):
        if len(text) <= files.REPORT_BYTES:  # It is ASCII.
            write_atomically(path, text)
            return
    raise FileError(
        f"cannot write {path}: even without details, the report "
        f"{files.too_large(files.REPORT_BYTES)}. Split the run."
    )


def _ever_shorter(document: dict[str, Any]) -> Iterator[str]:
    yield json.dumps(document, indent=1) + "\n"
    for length in _SHORTER_DETAILS:
        for test in document["tests"]:
            if len(test["details"]) > length:
                test["details"] = test["details"][:length] + "[cut to fit the report]"
        yield json.dumps(document, indent=1) + "\n"


def load(path: Path) -> Report:
    document = _parse(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileError(f"{path} is not a report written by pytest --dist-report")
    try:
        version = _get(document, "version", int)
        if version > VERSION:
            raise FileError(
                f"{path} is a version {version} report, and this release reads version "
                f"{VERSION}. Upgrade pytest-distparallel."
            )
        return _report(document)
    except ValueError as error:
        raise FileError(
            f"{path} is damaged: {error!s:.500}. Run pytest again to replace it."
        ) from None


def _parse(path: Path) -> object:
    def integer(text: str) -> int:
        if len(text) > files.DIGITS:
            raise FileError(
                f"{path} has a number that is too long: the limit is {files.DIGITS} characters"
            )
        return int(text)

    wanted = f"A report is a file or pipe of up to {files.REPORT_BYTES // files.MIB:,} MiB."
    # Reading /dev/zero up to the limit would take seconds, and gigabytes of memory.
    if is_device(path):
        raise FileError(f"{path} is a device. {wanted}")
    try:
        document = json.loads(read_bytes(path, files.REPORT_BYTES), parse_int=integer)
    except RecursionError:
        raise FileError(f"{path} {files.TOO_DEEP}") from None
    except MemoryError:
        raise FileError(f"{path} is too large for the memory at hand. {wanted}") from None
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except json.JSONDecodeError as error:
        if FORMAT in error.doc or not error.doc.strip():
            raise FileError(
                f"{path} is truncated or damaged ({error}). Copy it or run pytest again."
            ) from None
        raise FileError(
            f"{path} is not JSON, so not a report written by pytest --dist-report"
        ) from None
    if files.is_too_deep(document):
        raise FileError(f"{path} {files.TOO_DEEP}")
    return document


def _report(document: Mapping[str, Any]) -> Report:
    results: dict[str, Result] = {}
    for number, test in enumerate(_get(document, "tests", list), 1):
        try:
            result = _result(test)
        except ValueError as error:
            raise ValueError(f"test {number}: {error}") from None
        if results.setdefault(result.id, result) is not result:
            raise ValueError(f"test {number}: {result.id} is listed twice")
    environment = _get(document, "environment", dict, None)
    return Report(
        environment=None if environment is None else _environment(environment),
        tests=tuple(results.values()),
        complete=_get(document, "complete", bool),
        exit_status=_get(document, "exit_status", int),
        started=_get(document, "started", str, ""),
        duration=_seconds(document),
        software=_get(document, "software", dict, {}),
        simulated=_get(document, "simulated", bool, False),
    )


def _environment(fields: Mapping[str, Any]) -> Environment:
    return Environment(
        device=_get(fields, "device", str),
        device_name=_get(fields, "device_name", str),
        backend=_get(fields, "backend", str),
        world_size=_get(fields, "world_size", int),
        start_method=_get(fields, "start_method", str),
        torch_version=_get(fields, "torch_version", str),
        machines=_get(fields, "machines", int, 1),
        fallback=_get(fields, "fallback", str, None),
        spawn_reason=_get(fields, "spawn_reason", str, None),
        simulated=_get(fields, "simulated", bool, False),
        shared_devices=_get(fields, "shared_devices", int, None),
        one_hash_order=_get(fields, "one_hash_order", str, None),
        nodes=_get(fields, "nodes", int, None),
    )


def _result(fields: object) -> Result:
    if not isinstance(fields, dict):
        raise ValueError("it is not an object")
    fault = _get(fields, "fault", str, None)
    return Result(
        id=_get(fields, "id", str),
        outcome=Outcome(_get(fields, "outcome", str)),
        duration=_seconds(fields),
        world_size=_get(fields, "world_size", int, None),
        fault=None if fault is None else Fault(fault),
        message=_get(fields, "message", str, ""),
        details=_get(fields, "details", str, ""),
    )


def _seconds(fields: Mapping[str, Any]) -> float:
    value = fields.get("duration")
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"'duration' is {value!r:.40}, not a number of seconds")
    return value


def _get(fields: Mapping[str, Any], key: str, kind: type, *default: object) -> Any:
    value = fields.get(key)
    if value is None:
        if not default:
            raise ValueError(f"{key!r} is missing")
        return default[0]
    if type(value) is not kind:
        raise ValueError(f"{key!r} is {value!r:.40}, not of type {kind.__name__}")
    return value
