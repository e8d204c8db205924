"""The plugins that finish their session on ranks too, as they do in xdist's workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pluggy
import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.integrations import bookkeepers
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.stacks import is_users

if TYPE_CHECKING:
    from pytest_distparallel.world import World

# Their reports are the run's own, or a courier takes what they gather to the pytest process.
_STAYING = (
    *private_pytest.PYTESTS_PACKAGES,
    *("pytest_distparallel", "xdist", "__channelexec__", "syrupy", "allure_pytest"),
    *("pytest_benchmark", "pytest_cov", "pytest_rerunfailures"),
)
_LISTENING = {"pytest_runtest_logreport", "pytest_report_teststatus"}
_GATHERING = {f"pytest_runtest_{name}" for name in ("setup", "call", "teardown", "makereport")}
_GATHERING |= {"pytest_pyfunc_call", "pytest_fixture_setup"}


def finishing_on_ranks(config: pytest.Config, named: Sequence[str]) -> list[object]:
    """`named` are the bookkeepers, whose books are in the pytest process."""
    kept = bookkeepers.plugins_of(config, named)
    hooks = config.hook.pytest_sessionfinish, config.hook.pytest_unconfigure
    implementations = [each for hook in hooks for each in hook.get_hookimpls()]
    return [
        each.plugin
        for each in implementations
        if _package_of(each) not in _STAYING and each.plugin not in kept
        if _may_gather(config, each.plugin)
    ]


def finish(
    session: pytest.Session,
    plugins: Sequence[object],
    world: World,
    status: int,
    has_configured: bool,
) -> None:
    """A fork has not configured its plugins, so it is not to undo that."""
    __tracebackhide__ = True
    session.exitstatus = status
    if not plugins:
        return
    config, manager = session.config, session.config.pluginmanager
    # Hooks that are written for xdist leave what is shared to the process without these.
    worker = {"workerid": f"rank{world.rank}", "workercount": world.size}
    vars(config).setdefault("workerinput", worker)
    vars(config).setdefault("workeroutput", {})
    others = [plugin for plugin in manager.get_plugins() if plugin not in plugins]
    manager.subset_hook_caller("pytest_sessionfinish", others)(session=session, exitstatus=status)
    if has_configured:
        # Ahead of the others, since it may stop a thread that the rank is about to wait for.
        manager.subset_hook_caller("pytest_unconfigure", others)(config=config)
        private_pytest.remove_hooks(config, lambda h, p: h == "pytest_unconfigure" and p in plugins)
    if session.exitstatus and not status:
        pytest.fail(f"pytest_sessionfinish set the exit status to {session.exitstatus}", False)


def suite_hooks(config: pytest.Config) -> Iterator[tuple[str, str]]:
    """The names and files of those that may clear away what the process has set up."""
    plugins = finishing_on_ranks(config, Options.read(config).bookkeepers)
    for hook in (config.hook.pytest_sessionfinish, config.hook.pytest_unconfigure):
        for each in hook.get_hookimpls():
            if each.plugin in plugins and is_users(file := _file_of(each)):
                yield hook.name, file


def suite_hears_reports(config: pytest.Config) -> bool:
    hooks = (getattr(config.hook, name) for name in _LISTENING)
    return any(is_users(_file_of(each)) for hook in hooks for each in hook.get_hookimpls())


def _may_gather(config: pytest.Config, plugin: object) -> bool:
    """All but those that learn only from reports, of which a rank gets none."""
    hooks = {caller.name for caller in config.pluginmanager.get_hookcallers(plugin) or ()}
    return not hooks & _LISTENING or bool(hooks & _GATHERING) or private_pytest.has_fixtures(plugin)


def _package_of(implementation: pluggy.HookImpl) -> str:
    return str(getattr(implementation.function, "__module__", "")).partition(".")[0]


def _file_of(implementation: pluggy.HookImpl) -> str:
    function: Any = implementation.function
    return str(getattr(getattr(function, "__code__", None), "co_filename", "<none>"))
