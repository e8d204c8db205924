"""Lets a test end in a script, run with runpy, that exits with status 0.

The `SystemExit` unwinds the test too, so it is a pass only where the test had nothing left to do.
What cannot be told from the source counts as something left.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import traceback
import warnings
from collections.abc import Generator, Mapping
from types import CodeType, FrameType, MethodType, TracebackType

import pytest

from pytest_distparallel.compat import private_pytest, private_python
from pytest_distparallel.rank.link import Link

_RUNNERS = (*private_pytest.PYTESTS_PACKAGES, "unittest")
_MOCKS = ("unittest.mock", "mock.mock")
# Contexts that check nothing as they end: all those of some modules, and some others by package.
_PLAIN_MODULES = (*_MOCKS, "tempfile", "torch.autograd.grad_mode", "torch.amp.autocast_mode")
_PLAIN_CONTEXTS = {
    "contextlib": "chdir closing nullcontext redirect_stderr redirect_stdout suppress",
    "io": "open",
    "pathlib": "Path.open",
    "pytest": "CaptureFixture.disabled LogCaptureFixture.at_level MonkeyPatch.context",
    "warnings": "catch_warnings",
}


class ScriptExits:
    """A pytest plugin. Its wrappers are the innermost, so all others see an ordinary pass."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            return (yield)
        except SystemExit as exit_:
            # A child that the script has forked must go on to end.
            if self._link.is_in_child:
                raise
            assert exit_.__traceback__
            failure = failure_for(exit_, exit_.__traceback__.tb_next)
            if failure is exit_:
                raise
        if failure:
            raise failure
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """unittest catches what a method raises, and pytest keeps that for the report."""
        __tracebackhide__ = True
        yield
        kept = private_pytest.errors_of_test_case(item)
        if self._link.is_in_child or not (kept and isinstance(item, pytest.Function)):
            return
        first, method = kept[0], _code_of(inspect.unwrap(item.obj))
        # An exit in `setUp` has skipped the whole method.
        if any(frame.f_code is method for frame, _ in traceback.walk_tb(first.tb)):
            failure = failure_for(first.value, first.tb)
            if failure is not first.value:
                kept[:1] = [pytest.ExceptionInfo.from_exception(failure)] if failure else []


def failure_for(error: BaseException, trace: TracebackType | None) -> BaseException | None:
    """What a test that raised `error` fails with. `trace` begins at the test, or in its runner."""
    if not isinstance(error, SystemExit) or private_python.status_for(error) != 0:
        return error
    stack = list(itertools.dropwhile(lambda entry: _is_runner(entry[0]), traceback.walk_tb(trace)))
    modules = [frame.f_globals.get("__name__") for frame, _ in stack]
    if "runpy" not in modules:
        return error
    for depth in reversed(range(modules.index("runpy"))):
        frame, line = stack[depth]
        callee = stack[depth + 1][0]
        if _is_runner(frame):
            continue
        # As in `pytest.raises(ValueError, run)`. A mock only passes the call on.
        is_checked = _is_runner(callee) and modules[depth + 1] not in _MOCKS
        if skipped := line if is_checked else _first_skipped(frame, line, callee.f_code):
            return pytest.fail.Exception(
                "the script exited with status 0, and its SystemExit skipped the rest of the test, "
                f"from {frame.f_code.co_filename}:{skipped}\n"
                "Catch it where the script runs, as with `pytest.raises(SystemExit)`, "
                "and check its `code`."
            ).with_traceback(trace)
    return None


def _is_runner(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _RUNNERS


def _first_skipped(frame: FrameType, line: int, callee: CodeType) -> int | None:
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    try:
        # The file's warnings were given when it was imported.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return line
    names = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    calls = [
        node
        for node in parents
        if isinstance(node, ast.Call)
        and node.lineno <= line <= (node.end_lineno or line)
        and _leads_to(node.func, callee, names)
    ]
    # With none, native code made the call, as in `list(map(run, scripts))`, and may have had more.
    skipped = (_skipped_after(call, parents, names) for call in calls)
    return next(filter(None, skipped), None) if calls else line


def _skipped_after(
    call: ast.Call, parents: Mapping[ast.AST, ast.AST], names: Mapping[str, object]
) -> int | None:
    """The line of the first thing that its function would have done, had `call` returned."""
    node = parents[call]
    match node:
        case ast.Lambda():
            return None
        case ast.Expr() | ast.Return() | ast.Assign(targets=[ast.Name()]):
            has_returned = isinstance(node, ast.Return)
        case _:
            return call.lineno
    while not isinstance(node, ast.FunctionDef):
        parent = parents[node]
        for later in () if has_returned else _statements_after(node, parent):
            match later:
                case ast.Return(value=None | ast.Constant() | ast.Name()):
                    has_returned = True
                    break
                case ast.Pass() | ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    return later.lineno
        match parent:
            case ast.For() | ast.While():
                if node in parent.body and not has_returned:
                    return parent.lineno
            case ast.With():
                if not all(_checks_nothing(item.context_expr, names) for item in parent.items):
                    return parent.lineno
            case ast.Try():
                # The exit may have taken the place of a failure that was on its way out.
                if node in parent.finalbody:
                    return call.lineno
                if node in parent.body and parent.orelse and not has_returned:
                    return parent.orelse[0].lineno
            case ast.FunctionDef() | ast.If() | ast.ExceptHandler():
                pass
            case ast.Match() | ast.match_case():
                pass
            case _:
                return call.lineno
        node = parent
    return None


def _statements_after(node: ast.AST, parent: ast.AST) -> list[ast.stmt]:
    blocks = (getattr(parent, field, []) for field in ("body", "orelse", "finalbody"))
    return next((block[block.index(node) + 1 :] for block in blocks if node in block), [])


def _checks_nothing(context: ast.expr, names: Mapping[str, object]) -> bool:
    found = _value_of(context.func if isinstance(context, ast.Call) else context, names)
    maker = found if inspect.isroutine(found) or inspect.isclass(found) else type(found)
    module = getattr(maker, "__module__", None) or ""
    known = _PLAIN_CONTEXTS.get(module.partition(".")[0].lstrip("_"), "").split()
    return module in _PLAIN_MODULES or getattr(maker, "__qualname__", None) in known


def _leads_to(function: ast.expr, code: CodeType, names: Mapping[str, object]) -> bool:
    # A method of an object that has no name, as in `Trainer().run()`, cannot be looked up.
    if isinstance(function, ast.Attribute) and function.attr == code.co_name:
        return True
    return _code_of(_value_of(function, names)) is code


def _value_of(node: ast.expr, names: Mapping[str, object]) -> object:
    """Of a dotted name, without running any of the test's code. Otherwise None."""
    if not isinstance(node, ast.Attribute):
        return names.get(node.id) if isinstance(node, ast.Name) else None
    value = inspect.getattr_static(_value_of(node.value, names), node.attr, None)
    return value.__func__ if isinstance(value, classmethod | staticmethod) else value


def _code_of(function: object) -> CodeType | None:
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    if isinstance(function, MethodType):
        return _code_of(function.__func__)
    if not inspect.isfunction(function):
        function = inspect.getattr_static(type(function), "__call__", None)
    return getattr(function, "__code__", None)
