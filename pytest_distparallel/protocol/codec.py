"""Messages as lines of JSON."""

from __future__ import annotations

import contextlib
import json
from typing import Any

_TYPE_KEY = "$message"
_OPENING = b'{"$message":"'
_TYPES: dict[str, type[Message]] = {}
_COLLECTIONS = {"tuple": tuple, "dict": dict}


class Message:
    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls


def _plain(value: object) -> object:
    if isinstance(value, Message):
        return {_TYPE_KEY: type(value).__name__, **vars(value)}
    # Such as a path.
    return str(value)


def collection(kind: type, members: list[Any]) -> object:
    """A list, a tuple, or a dict from its pairs, in a form that arrives as it was."""
    return members if kind is list else {_TYPE_KEY: kind.__name__, "members": members}


def _typed(fields: dict[str, Any]) -> object:
    if (kind := fields.pop(_TYPE_KEY, None)) is None:
        return fields
    return _COLLECTIONS[kind](fields["members"]) if kind in _COLLECTIONS else _TYPES[kind](**fields)


_encode = json.JSONEncoder(default=_plain, separators=(",", ":"), skipkeys=True).encode
_decode = json.JSONDecoder(object_hook=_typed).decode


def encode(message: Message) -> bytes:
    return _encode(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything that `encode` did not write."""
    try:
        message = _decode(line.decode())
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r}") from None
    if not isinstance(message, Message):
        raise ValueError("not a message")
    return message


def type_of(line: bytes) -> type[Message] | None:
    """What an encoded message is, without the cost of decoding it."""
    return _TYPES.get(line[len(_OPENING) : 64].partition(b'"')[0].decode(errors="replace"))


def encode_in_run(run: int, message: Message) -> bytes:
    """What a rank sends. Its host can pass the message on without decoding it."""
    return b"%d %s" % (run, encode(message))


def split_run(line: bytes) -> tuple[int | None, bytes]:
    run, _, message = line.partition(b" ")
    return int(run) if run.isdigit() and len(run) < 20 else None, message


def encode_from_rank(pool: int, rank: int, run: int, line: bytes) -> bytes:
    """An encoded `FromRank` around a message that is already encoded."""
    return b'%sFromRank","pool":%d,"rank":%d,"run":%d,"message":%s}\n' % (
        _OPENING,
        pool,
        rank,
        run,
        line.rstrip(),
    )


_DEEPEST = 50
# Python refuses to write more than some 4,300 digits.
_MOST_BITS = 10_000


class _Unfit(Exception):
    pass


def exact_or_text(value: object) -> Any:
    """So that `str` of it reads as it would have on the rank."""
    try:
        return _copy(value, (), is_strict=True)
    except _Unfit:
        return text_of(value)


def with_text_for_the_rest(value: object) -> Any:
    """Keeps the containers, whatever they hold."""
    return _copy(value, (), is_strict=False)


def text_of(value: object) -> str:
    with contextlib.suppress(Exception):
        return "".join(str(value))
    return f"<{type(value).__name__} that cannot be shown>"


def _copy(value: Any, outer: tuple[int, ...], is_strict: bool) -> Any:
    kind = type(value)
    if kind in (str, float, bool, type(None)) or (kind is int and value.bit_length() < _MOST_BITS):
        return value
    if issubclass(kind, float) and not outer:
        return float.__float__(value)
    if kind in (list, tuple, dict) and id(value) not in outer and len(outer) < _DEEPEST:
        members = list(value.items() if kind is dict else value)
        return collection(kind, [_copy(each, (*outer, id(value)), is_strict) for each in members])
    if is_strict:
        raise _Unfit
    return text_of(value)
