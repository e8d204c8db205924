"""Reading the files users hand us, and writing ours so that no reader sees half of one."""

from __future__ import annotations

import io
import os
from pathlib import Path


class FileError(Exception):
    """A file cannot be used. The message names it, the cause and the remedy."""


def read_bytes(path: Path, limit: int) -> bytes:
    content = io.BytesIO()
    try:
        with path.open("rb") as file:
            # A pipe or a device has no size to ask for, and may have no end.
            size = os.fstat(file.fileno()).st_size
            while size <= limit and (chunk := file.read(MIB)):
                content.write(chunk)
                size = max(size, content.tell())
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if size > limit:
        raise FileError(f"{path} {too_large(limit)}")
    return content.getvalue()


def read_text(path: Path, limit: int) -> str:
    data = read_bytes(path, limit)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    if "\0" in text:
        raise FileError(f"{path} has NUL bytes, so is not UTF-8 text. Save the file as UTF-8.")
    return text


def is_device(path: Path) -> bool:
    try:
        return path.is_char_device()
    except OSError:
        return False  # Reading it will say what is wrong.


def not_utf8(path: Path, error: UnicodeDecodeError) -> FileError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return FileError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.")


def write_atomically(path: Path, text: str) -> None:
    data = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():
            # A pipe or device must be written to; a rename would replace it.
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Fail now, not after the long run whose result `path` is to hold."""
    if path.is_dir():
        raise FileError(f"cannot write {path}: it is a folder. Name a file in it.")
    if path.exists() and not path.is_file():
        return
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: {folder} is not a writable folder")


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


MIB = 2**20
# 100,000 failures, each with the longest message and details, make a report of about 900 MiB
# and a baseline of about 70 MiB.
REPORT_BYTES = 2048 * MIB
KNOWN_FAILURES_BYTES = 256 * MIB
# Our own files have at most four levels.
DEPTH = 32
# Converting digits to an integer takes quadratic time.
DIGITS = 100

TOO_DEEP = f"is nested too deeply: the limit is {DEPTH} levels"


def too_large(limit: int) -> str:
    return f"is too large: the limit is {limit / MIB:,g} MiB"


def is_too_deep(document: object) -> bool:
    """A parser's own limit varies with Python's version, and `repr` can give out before it."""
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)
