"""How the device says that it does not model something, and how that is told from a failure."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import NoReturn

# The extension has the same words (identity.h). They alone survive the way back from a worker.
_WORDS = "the simulated device does not model "
# A compiled extension that was linked against these cannot be loaded.
_GPU_LIBRARY = re.compile(
    r"\blib(c10_cuda|torch_cuda|cudart|cuda|c10_xpu|torch_xpu|sycl)\.so\S*: cannot open"
)
# A line of a worker's traceback that gives an exception.
_EXCEPTION = re.compile(r"^\s*[\w.]*(?:Error|Exception|Failed|MissingName)\b:? ?(.*)", re.MULTILINE)
# Code that has caught one of these by name is looking for another way, and has not failed.
_PROBES = ImportError, AttributeError, LookupError, NotImplementedError
_CATCH_ALLS = re.compile(r"\b(Base)?Exception\b")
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
            is_alone = all(_was_a_probe(e, each) for e in earlier) and not _is_in_a_message(each)
            return refusal if is_alone else None
    return None


def _was_a_probe(earlier: BaseException, refusal: BaseException) -> bool:
    """Only the source tells `except KeyError` from a `finally` that a KeyError passes through."""
    if not isinstance(earlier, _PROBES) or not (caught := earlier.__traceback__):
        return False
    line = dict(traceback.walk_tb(refusal.__traceback__)).get(caught.tb_frame, 0)
    return any(
        _spans([handler], line) and _goes_on(handler, line)
        for node in _nodes(caught.tb_frame.f_code.co_filename)
        if isinstance(node, ast.Try) and _spans(node.body, caught.tb_lineno)
        for handler in node.handlers
    )


def _goes_on(handler: ast.ExceptHandler, line: int) -> bool:
    """Whether it names what it catches, and would not have failed after this line."""
    if not handler.type or _CATCH_ALLS.search(ast.unparse(handler.type)):
        return False
    return not any(map(_fails, _yet_to_run(handler, line)))


def _yet_to_run(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """What is at this line or follows it, without the branches that were not taken."""
    blocks = (getattr(node, name, None) for name in ("body", "orelse", "finalbody", "handlers"))
    block = next((each for each in blocks if each and _spans(each, line)), None)
    if block is None:
        yield from ast.walk(node)
        return
    for step in block:
        if _spans([step], line):
            yield from _yet_to_run(step, line)
        elif step.lineno > line and not isinstance(step, ast.ExceptHandler):
            yield from ast.walk(step)


def _fails(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] == "fail"
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return isinstance(node, ast.Raise)


def _messages(node: ast.AST) -> Sequence[ast.expr]:
    """The parts of a statement that Python works out only on its way to a failure."""
    if isinstance(node, ast.Assert):
        return [node.msg] if node.msg else []
    call = node.exc if isinstance(node, ast.Raise) else node
    return call.args if isinstance(call, ast.Call) else []


def _is_in_a_message(refusal: BaseException) -> bool:
    """Frames have columns from Python 3.11 on."""
    return any(
        (message.lineno, message.col_offset)
        <= (frame.lineno, getattr(frame, "colno", None) or 0)
        < (message.end_lineno, message.end_col_offset)
        for frame in traceback.extract_tb(refusal.__traceback__)
        for node in _nodes(frame.filename)
        for message in _messages(node)
    )


def _spans(nodes: Sequence[ast.stmt | ast.ExceptHandler], line: int) -> bool:
    return nodes[0].lineno <= line <= (nodes[-1].end_lineno or 0)


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    """Those that catch an error or make one."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [
        node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.Assert) or _fails(node)
    ]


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
