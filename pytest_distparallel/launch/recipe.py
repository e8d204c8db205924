"""Writes down what a new interpreter needs in order to be like the pytest process."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.protocol import keys
from pytest_distparallel.protocol.specs import PluginAddress, SpawnRecipe, WorkerRecipe

# What a spawned rank must not do a second time, by the name of the option that asks for it.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "cacheclear": False,
    "clean_alluredir": False,
    "dist": "no",
    "distload": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "numprocesses": 0,
    "pastebin": None,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "tx": [],
    "xmlpath": None,
}


def write_recipe(
    session: pytest.Session,
    distributed: Sequence[pytest.Item],
    *,
    workers: WorkerRecipe | None,
    insists: bool,
    on_cpu: bool,
) -> SpawnRecipe:
    config, manager = session.config, session.config.pluginmanager
    # These act before options can be changed in any other way.
    extra = ["--capture=no"] * manager.has_plugin("capturemanager")
    extra += [f"--debug={os.devnull}"] * bool(config.getoption("debug", None))
    extra += ["--no-cov"] * private_pytest.is_measuring_coverage(config)
    arguments = [str(argument) for argument in config.invocation_params.args]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {name: value for name, value in _NEUTRAL_OPTIONS.items() if name in config.option}
    if "randomly_seed" in config.option:
        options["randomly_seed"] = config.option.randomly_seed
    # Teardown hooks are told of the next test, so a rank needs that one too.
    chosen = set(distributed)
    followers = [after for before, after in itertools.pairwise(session.items) if before in chosen]
    plugins, refusal = addresses(config)
    return SpawnRecipe(
        arguments=[*arguments[:end], *extra, *arguments[end:]],
        plugins=plugins,
        argv=list(sys.argv),
        environment=rank_variables.environment_for_ranks(config),
        warning_filters=warning_filters(),
        directory=str(config.invocation_params.dir),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        files=sorted({str(item.path) for item in (*distributed, *followers)}),
        all_files=keys.collected_files(config),
        options=options,
        worker=getattr(config, "workerinput", None),
        refusal=refusal,
        insists=insists,
        on_cpu=on_cpu,
        workers=workers,
    )


def warning_filters() -> list[tuple[Any, ...]]:
    return list(_categories_by_filter())


def take_warning_filters(theirs: Sequence[Sequence[Any]]) -> None:
    """Take another process's filters. Those that only this one has keep their precedence."""
    own, others = _categories_by_filter(), [tuple(each) for each in theirs]
    warnings.resetwarnings()
    for entry in [*(each for each in own if each not in others), *others]:
        action, message, name, module, line = entry
        # Nothing here can raise a warning whose class cannot be imported.
        with contextlib.suppress(Exception):
            category = own.get(entry) or pkgutil.resolve_name(name)
            warnings.filterwarnings(action, message, category, module, line, append=True)


def _categories_by_filter() -> dict[tuple[Any, ...], type[Warning]]:
    found = {}
    for action, message, categories, module, line in warnings.filters:
        for category in categories if isinstance(categories, tuple) else [categories]:
            name = f"{category.__module__}:{category.__qualname__}"
            found[action, _pattern(message), name, _pattern(module), line] = category
    return found


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    if isinstance(matcher, str):
        return rf"{re.escape(matcher)}\Z"
    return matcher.pattern if matcher else ""


_LIKE_PYTEST = Patch(
    Where.RANK,
    "On a spawned rank, `sys.argv`, and the script that called `pytest.main` as a module",
    "The rank is to be like the pytest process",
)

# Hooks whose work is all in the pytest process.
_REPORTING_HOOKS = frozenset(
    f"pytest_{name}"
    for name in (
        *("runtest_logstart", "runtest_logreport", "runtest_logfinish", "warning_recorded"),
        *("collectstart", "collectreport", "collection_finish", "deselected"),
        *("report_header", "report_collectionfinish", "report_teststatus", "terminal_summary"),
        *("exception_interact", "internalerror", "keyboard_interrupt"),
        *("sessionfinish", "unconfigure", "distparallel_device", "distparallel_planned"),
        *("distparallel_rank_environment", "testnodeready", "testnodedown", "configure_node"),
        "xdist_node_collection_finished",
    )
)
# In a plugin that otherwise only listens to results, these prepare it for that.
_PREPARING_HOOKS = frozenset(["pytest_configure", "pytest_sessionstart"])
_CLOSING_HOOKS = frozenset(["pytest_sessionfinish", "pytest_unconfigure"])
_SCRIPT_MODULE = "__distparallel_main__"


def only_reports(hooks: set[str]) -> bool:
    listens = (hooks & _REPORTING_HOOKS) - _CLOSING_HOOKS
    return hooks <= (_REPORTING_HOOKS | _PREPARING_HOOKS if listens else _REPORTING_HOOKS)


def addresses(config: pytest.Config) -> tuple[list[str | PluginAddress], str | None]:
    """Of the plugins that ranks need; and why ranks cannot be spawned, if one has no address."""
    found: list[str | PluginAddress] = []
    for plugin in config.invocation_params.plugins or ():
        if isinstance(plugin, str):
            found.append(plugin)
            continue
        hooks = {caller.name for caller in config.pluginmanager.get_hookcallers(plugin) or ()}
        if private_pytest.is_runners_own(plugin) or (
            only_reports(hooks) and not private_pytest.has_fixtures(plugin)
        ):
            continue
        if (address := address_of(plugin)) is None:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            return found, (
                f"spawned ranks cannot be given the plugin {name}, an object that was passed to "
                "pytest.main(): put its hooks and fixtures in a module, and pass that module's name"
            )
        found.append(address)
    return found, None


def address_of(plugin: object) -> PluginAddress | None:
    if isinstance(plugin, ModuleType):
        module, name, is_instance = plugin.__name__, None, False
        if sys.modules.get(module) is not plugin or not getattr(plugin, "__file__", None):
            return None
    else:
        kind = plugin if isinstance(plugin, type) else type(plugin)
        module, name, is_instance = kind.__module__, kind.__qualname__, kind is not plugin
        if getattr(sys.modules.get(module), name, None) is not kind:
            return None
        # An object that holds nothing of its own is as good as a new one.
        if is_instance and not _is_blank(plugin):
            return None
    if module != "__main__":
        return PluginAddress(module, None, name, is_instance)
    script = getattr(sys.modules[module], "__file__", None)
    if script is None or not _can_be_imported(script, name):
        return None
    spec = sys.modules[module].__spec__
    if spec and spec.name != "__main__":
        return PluginAddress(spec.name, None, name, is_instance)
    return PluginAddress(_SCRIPT_MODULE, script, name, is_instance)


def _is_blank(plugin: object) -> bool:
    kind: Any = type(plugin)
    is_plain = kind.__new__ is object.__new__ and kind.__init__ is object.__init__
    return is_plain and not getattr(kind, "__slots__", ()) and not getattr(plugin, "__dict__", ())


def _can_be_imported(script: str, name: str | None) -> bool:
    """Whether importing the running script would define the class, and not start pytest again."""
    try:
        statements = ast.parse(Path(script).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    line = main_script_line() or 0
    is_guarded = any(
        isinstance(each, ast.If)
        and ast.unparse(each.test) == "__name__ == '__main__'"
        and each.lineno <= line <= (each.body[-1].end_lineno or 0)
        for each in statements
    )
    classes = [each.name for each in statements if isinstance(each, ast.ClassDef)]
    return is_guarded and (name is None or name in classes)


def set_arguments(argv: Sequence[str]) -> None:
    """In place, since a module may have imported the list."""
    _LIKE_PYTEST.undone_by(functools.partial(sys.argv.__setitem__, slice(None), list(sys.argv)))
    sys.argv[:] = argv


def load_plugin(address: str | PluginAddress) -> object:
    """On a rank: what to give to `pytest.main`."""
    if isinstance(address, str):
        return address
    script = address.script
    module = _import_script(script) if script else importlib.import_module(address.module)
    found = getattr(module, address.name) if address.name else module
    return found() if address.is_instance else found  # type: ignore[operator]


@functools.cache
def _import_script(script: str) -> ModuleType:
    """Under another name than `__main__`, so that its guarded part does not run."""
    loader = importlib.machinery.SourceFileLoader(_SCRIPT_MODULE, script)
    spec = importlib.util.spec_from_file_location(_SCRIPT_MODULE, script, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    _LIKE_PYTEST.set_item(sys.modules, _SCRIPT_MODULE, module)
    loader.exec_module(module)
    return module


def main_script_line() -> int | None:
    """The line that the top level of `__main__` is running, if it is on this thread's stack."""
    script = vars(sys.modules["__main__"])
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (
        frame.f_globals is script and frame.f_code.co_name == "<module>"
    ):
        frame = frame.f_back
    return frame.f_lineno if frame else None
