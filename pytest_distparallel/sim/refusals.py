"""How the device says that it does not model something, and how that is told from a failure."""

from __future__ import annotations

import re
from collections.abc import Callable
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import NoReturn

from pytest_distparallel.sim.hidden_failures import is_in_a_message, was_a_probe

# The extension has the same words (identity.h). They alone survive the way back from a worker.
_WORDS = "the simulated device does not model "
# A compiled extension that was linked against these cannot be loaded.
_GPU_LIBRARY = re.compile(
    r"\blib(c10_cuda|torch_cuda|cudart|cuda|c10_xpu|torch_xpu|sycl)\.so\S*: cannot open"
)
# A line of a worker's traceback that gives an exception.
_EXCEPTION = re.compile(r"^\s*[\w.]*(?:Error|Exception|Failed|MissingName)\b:? ?(.*)", re.MULTILINE)
_HANDLED = "During handling of the above exception"


class MissingName(NotImplementedError, AttributeError):
    """Also an AttributeError, so that code which looks before it calls finds nothing."""


def refuse(what: str, kind: type[Exception] = NotImplementedError) -> NoReturn:
    __tracebackhide__ = True
    raise kind(_WORDS + what)


def refusing(what: str) -> Callable[..., NoReturn]:
    def refused(*_arguments: object, **_keywords: object) -> NoReturn:
        __tracebackhide__ = True
        refuse(what)

    return refused


def refusal_in(error: BaseException | None) -> str | None:
    """The refusal that is this error or its stated cause, unless it hides an earlier failure."""
    for each in _chain(error, "__cause__"):
        if refusal := _own_refusal(each):
            earlier = (e for e in _chain(each.__context__, "__context__") if not _own_refusal(e))
            is_alone = all(was_a_probe(e, each) for e in earlier) and not is_in_a_message(each)
            return refusal if is_alone else None
    return None


def _chain(error: BaseException | None, link: str) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = getattr(error, link)
    return chain


def _own_refusal(error: BaseException) -> str | None:
    if isinstance(error, MaybeEncodingError):
        # A pool's worker has put the reason in quotes.
        quoted = re.search(rf"{_WORDS}[\w ]+", str(error.args[0]))
        return quoted[0] if quoted else None
    text = "".join(argument for argument in error.args if isinstance(argument, str))
    if isinstance(error, AssertionError) or _HANDLED in text:
        return None
    # Of a worker's traceback, or another library's wrapping, only the last exception counts.
    message = [text, *_EXCEPTION.findall(text)][-1].partition("\n")[0]
    if library := _GPU_LIBRARY.search(message):
        return f"{_WORDS}compiled GPU code, which needs {library[0].partition(':')[0]}"
    return message if message.startswith(_WORDS) else None
