"""Looks for the names in relied_on.py, so that one that has moved is found before any test runs.

It imports nothing for that, since DTensor alone would take seconds: a name in a module that is not
loaded is looked for in that module's source.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_distparallel.compat.relied_on import NEWEST_TESTED, Feature, Name


def installed(library: str) -> str:
    if library == "Python":
        return platform.python_version()
    return str(importlib.import_module(library).__version__)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def is_newer_than_tested(library: str, version: str) -> bool:
    return _release(version) > _release(NEWEST_TESTED[library])


def needed_names(feature: Feature) -> list[Name]:
    return [n for n in feature.names if _release(installed(n.library)) >= _release(n.since)]


@functools.cache
def problems(feature: Feature) -> list[str]:
    """A line for each name that is missing or has changed, with the way round."""
    faults = ((name, fault_of(name)) for name in needed_names(feature))
    return [_line(feature, name, fault) for name, fault in faults if fault]


def require(feature: Feature, error: Callable[[str], Exception]) -> None:
    if found := problems(feature):
        raise error(found[0])


def _line(feature: Feature, name: Name, fault: str) -> str:
    library, version = name.library, installed(name.library)
    effect = f"so {feature.fallback}" if feature.fallback else f"and is needed for {feature.title}"
    remedy = f"use an unpatched {library} {NEWEST_TESTED[library]} or older"
    if is_newer_than_tested(library, version):
        remedy = f"use {library} {NEWEST_TESTED[library]}, or upgrade pytest-distparallel"
    ways = ", or ".join(filter(None, [feature.way_round, remedy]))
    return f"{name} {fault} in {library} {version}, {effect}: {ways}"


def fault_of(name: Name) -> str | None:
    module = sys.modules.get(name.module)
    if module is None or name.is_of_instances:
        return None if _is_in_source(name) else "is missing"
    try:
        found = functools.reduce(getattr, name.path.split("."), module)
    except AttributeError:
        return "is missing"
    if name.arguments is None and not name.parameters:
        return None
    if not callable(found):
        return "is not a function"
    try:
        signature = inspect.signature(found)
    except ValueError:
        return _fault_of_native(found, name)
    return None if _fits(signature, name) else f"takes ({', '.join(signature.parameters)})"


def _fault_of_native(function: object, name: Name) -> str | None:
    """pybind11 writes a signature into the docstring. Other native functions tell nothing."""
    if not (match := re.match(r"\w+\(([^*\n]*)\) -> ", function.__doc__ or "")):
        return None
    listed = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", match[1])
    required = sum(" = " not in rest for _, rest in listed)
    fits = name.arguments is not None and required <= name.arguments <= len(listed)
    return None if fits else f"takes ({', '.join(parameter for parameter, _ in listed)})"


def _fits(signature: inspect.Signature, name: Name) -> bool:
    if name.arguments is None:
        return set(name.parameters) <= signature.parameters.keys()
    named = {*name.parameters, *(signature.parameters.keys() & set(name.optional_parameters))}
    try:
        signature.bind(*[None] * name.arguments, **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def _is_in_source(name: Name) -> bool:
    source = _source_of(name.module)
    # functools gives a cached function this method.
    parts = name.path.removesuffix(".cache_clear").split(".")
    return source is None or all(_has_word(source, part) for part in parts)


def _has_word(text: str, word: str) -> bool:
    # A pattern that begins with its literal is searched for far more quickly.
    return re.search(rf"{word}\b(?<!\w{word})", text) is not None


@functools.cache
def _source_of(module: str) -> str | None:
    """Empty if there is no such module, and None if its library comes with no source."""
    root, *parts = module.split(".")
    spec: Any = importlib.util.find_spec(root)
    if not (spec.origin or "").endswith(".py"):
        return None
    path = Path(spec.origin).parent.joinpath(*parts)
    files = [path.with_suffix(".py"), path / "__init__.py"] if parts else [Path(spec.origin)]
    return next((file.read_text("utf-8") for file in files if file.is_file()), "")
