"""What has been assigned in modules and their classes, and how to take a module back."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pytest_distparallel.internals.of_start_up import PYTESTS_PACKAGES

MISSING: Any = object()
_NOT_WATCHED = {*PYTESTS_PACKAGES, "pytest_distparallel", "__main__"}
_CONFIG_MODULE = "torch.utils._config_module"


@dataclass(frozen=True, eq=False)
class Patch:
    owner: object
    name: str
    before: Any
    after: Any

    def apply(self) -> None:
        self._assign(self.after)

    def undo(self) -> None:
        # Whatever has replaced it since, such as a patch of the rank's own, is to stay.
        if namespace_of(self.owner).get(self.name, MISSING) is self.after:
            self._assign(self.before)

    def _assign(self, value: Any) -> None:
        # Past any __setattr__ of the owner's, as the change was read.
        kind: Any = type if issubclass(type(self.owner), type) else ModuleType
        with contextlib.suppress(AttributeError, TypeError):
            if value is MISSING:
                kind.__delattr__(self.owner, self.name)
            else:
                kind.__setattr__(self.owner, self.name, value)


class _Setting(Patch):
    """Of one of torch's `config` modules, which keep their values apart from their attributes."""

    def apply(self) -> None:
        setattr(self.owner, self.name, self.after)

    def undo(self) -> None:
        setattr(self.owner, self.name, self.before)


def _settings_of(config: Any) -> dict[str, Any]:
    values = {name: entry.user_override for name, entry in config._config.items()}
    # Later versions keep each in a context variable.
    return {name: v.get() if type(v) is ContextVar else v for name, v in values.items()}


def namespace_of(owner: object) -> Mapping[str, Any]:
    """Not by getattr, which would load a lazy module."""
    if issubclass(type(owner), type):
        return vars(type)["__dict__"].__get__(owner)
    return vars(ModuleType)["__dict__"].__get__(owner) if _is_module(owner) else {}


def _is_module(value: object) -> bool:
    # isinstance would ask a proxy for its __class__.
    return issubclass(type(value), ModuleType)


class Namespaces:
    """A copy of the attributes of each module that has finished loading, and of its classes."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._copies: dict[int, tuple[object, Mapping[str, Any], dict[str, Any]]] = {}
        self._configs: dict[Any, dict[str, Any]] = {}

    def add_new_modules(self) -> None:
        for name in sys.modules.keys() - self._seen:
            module = sys.modules.get(name)
            names = namespace_of(module)
            if getattr(names.get("__spec__"), "_initializing", False):
                continue
            self._seen.add(name)
            if type(module).__module__ == _CONFIG_MODULE:
                self._configs[module] = _settings_of(module)
            if name.partition(".")[0] not in _NOT_WATCHED:
                classes = [v for v in list(names.values()) if issubclass(type(v), type)]
                ours = [c for c in classes if _package_of(c) not in _NOT_WATCHED]
                for owner in (module, *ours):
                    if id(owner) not in self._copies:
                        live = namespace_of(owner)
                        self._copies[id(owner)] = owner, live, dict(live)

    def patches(self) -> list[Patch]:
        """Since the last call."""
        found: list[Patch] = []
        flags: list[Patch] = []
        for owner, live, copy in self._copies.values():
            try:
                # Identical values count as equal unasked, which makes this quick.
                if live == copy:
                    continue
            except Exception:
                pass
            now = dict(live)
            for name in now.keys() | copy.keys():
                patch = Patch(owner, name, copy.get(name, MISSING), now.get(name, MISSING))
                if patch.before is patch.after:
                    continue
                if not _is_bookkeeping(patch):
                    found.append(patch)
                elif patch.after is True:
                    flags.append(patch)
            copy.clear()
            copy.update(now)
        # A library that patches on request may note that it has, and not do so twice.
        return [*found, *(flags if found else ()), *self._settings()]

    def _settings(self) -> Iterator[Patch]:
        for config, before in list(self._configs.items()):
            self._configs[config] = now = _settings_of(config)
            for name, value in now.items():
                # Merely reading a list or a dict stores a copy of its default.
                if value is not before.get(name, value) and value != config._config[name].default:
                    yield _Setting(config, name, before[name], value)


def _package_of(cls: type) -> str:
    return str(namespace_of(cls).get("__module__")).partition(".")[0]


def _is_bookkeeping(patch: Patch) -> bool:
    """What an import or a library's own code assigns: submodules, caches, counters and flags."""
    if patch.before is MISSING and _is_module(patch.after):
        return True
    is_private = not isinstance(patch.name, str) or patch.name.startswith("_")
    if patch.before is not MISSING:
        return is_private and not callable(patch.before)
    return is_private and file_of(patch.after) is None


def file_of(value: object) -> str | None:
    """Where a function was written, whatever `functools.wraps` makes it say."""
    return value.__code__.co_filename if type(value) is type(file_of) else None


def remove_module(name: str) -> ModuleType:
    module = sys.modules.pop(name)
    parent, _, child = name.rpartition(".")
    # `from package import module` looks there first.
    Patch(sys.modules.get(parent), child, MISSING, module).undo()
    return module


def put_module(name: str, module: ModuleType) -> None:
    sys.modules[name] = module


@contextlib.contextmanager
def backend_flags_unfrozen() -> Iterator[None]:
    """Importing PyTorch's harness forbids setting them, and a worker's module may precede that."""
    backends = sys.modules.get("torch.backends")
    with getattr(backends, "__allow_nonbracketed_mutation", contextlib.nullcontext)():
        yield
