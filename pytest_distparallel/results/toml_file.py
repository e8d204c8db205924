"""Parsing a TOML file, after refusing what would keep the parser busy or break it."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from pytest_distparallel.results import limits
from pytest_distparallel.results.files import FileError, read_text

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
_DEEP_KEY = re.compile(rf"\.(?:[\w \t-]+\.){{{limits.DEPTH - 1}}}")
_LONG_WORD = re.compile(rf"\b\w{{{limits.DIGITS + 1}}}")


def parse(path: Path) -> dict[str, Any]:
    # Text copied from a web page has no-break spaces, which TOML does not take for spaces.
    text = read_text(path, limits.KNOWN_FAILURES_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    syntax = _without_strings_and_comments(text)
    if _DEEP_KEY.search(syntax):
        raise FileError(f"{path} {limits.TOO_DEEP}")
    if _LONG_WORD.search(syntax):
        raise FileError(
            f"{path} has a number or key that is too long: the limit is {limits.DIGITS} characters"
        )
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FileError(f"{path} is not valid TOML: {error!s:.300}") from None
    except RecursionError:
        raise FileError(f"{path} {limits.TOO_DEEP}") from None
    if limits.is_too_deep(document):
        raise FileError(f"{path} {limits.TOO_DEEP}")
    return document


def _without_strings_and_comments(text: str) -> str:
    """Each becomes a dash, which can be part of a key as a string can."""
    unescaped = text.replace("\\\\", "-").replace('\\"', "-")
    return _STRING_OR_COMMENT.sub("-", unescaped)
