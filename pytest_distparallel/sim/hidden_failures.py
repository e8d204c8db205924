"""Reads the source around a refusal, to tell whether the test was failing anyway."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence

# Code that has caught one of these by name is looking for another way, and has not failed.
_PROBES = ImportError, AttributeError, LookupError, NotImplementedError
_CATCH_ALLS = re.compile(r"\b(Base)?Exception\b")


def was_a_probe(earlier: BaseException, refusal: BaseException) -> bool:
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


def is_in_a_message(refusal: BaseException) -> bool:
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
