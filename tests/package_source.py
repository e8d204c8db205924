"""The package's source as syntax trees, with its imports and dotted names worked out."""

import ast
import functools
import importlib.util
import textwrap
from pathlib import Path

PACKAGE = "pytest_distparallel"
ROOT = Path(__file__).parent.parent
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
# Stands for a module whose name is known only at run time.
SOME_MODULE = "<module>"
_IMPORTERS = ("importlib.import_module", "__import__")
_MODULE_GETTERS = (*_IMPORTERS, "sys.modules.get", "torch.get_device_module")


class Module:
    def __init__(self, file, source):
        """`file` is relative to the package, as in "rank/link.py"."""
        self.file, self.tree = file, ast.parse(textwrap.dedent(source))
        parts = [PACKAGE, *file.removesuffix(".py").split("/")]
        self.name = ".".join(parts).removesuffix(".__init__")
        self.part = parts[1]
        self._folder = ".".join(parts[:-1])
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        # What each variable that is an import, or another name for one, stands for.
        self._bound = {}
        for node in self.nodes:
            self._bind_import(node)
        self._imported = dict(self._bound)

    def link(self, modules):
        """See through names that another of our modules only hands on, and through aliases."""
        self._bound = {name: origin_of(full, modules) for name, full in self._bound.items()}
        for node in self.nodes:
            self._bind_alias(node)

    def hands_on(self, name):
        """What of another library's this module imports under a name, if anything."""
        return self._imported.get(name) if is_foreign(self._imported.get(name)) else None

    def _bind_import(self, node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias, name in zip(node.names, self.imported_by(node), strict=True):
                top = alias.name.partition(".")[0]
                is_whole = alias.asname or isinstance(node, ast.ImportFrom)
                self._bound[alias.asname or top] = name if is_whole else top

    def _bind_alias(self, node):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            for target in getattr(node, "targets", None) or [node.target]:
                if isinstance(target, ast.Name) and (name := self.dotted(node.value)):
                    self._bound.setdefault(target.id, name)

    def imported_by(self, node):
        """The dotted name of each thing that a statement, or a call with a literal, imports."""
        match node:
            case ast.Import(names):
                return [alias.name for alias in names]
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name("." * level + (module or ""), self._folder)
                return [f"{base}.{alias.name}" for alias in names]
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                return [name] if self.called(function) in _IMPORTERS else []
        return []

    def imports(self):
        """Each node and dotted name, wherever the import stands."""
        return [(node, name) for node in self.nodes for name in self.imported_by(node)]

    def dotted(self, node):
        """The full name of an expression that starts from an import, or None."""
        match node:
            case ast.Name(name):
                return self._bound.get(name)
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars" | "type"), [owner]):
                return self.dotted(owner)
            case ast.Attribute(owner, name):
                return (start := self.dotted(owner)) and f"{start}.{name}"
            case ast.Call(ast.Name("getattr"), [owner, name, *_]):
                return (start := self.dotted(owner)) and f"{start}.{_literal(name, '?')}"
            case ast.Call(function, [name, *_]) if self.called(function) in _MODULE_GETTERS:
                return _literal(name, SOME_MODULE)
            case ast.Subscript(owner, name) if self.dotted(owner) == "sys.modules":
                return _literal(name, SOME_MODULE)
            case ast.Subscript(owner):
                return self.dotted(owner)
        return None

    def called(self, function):
        return self.dotted(function) or getattr(function, "id", None)

    def ancestors(self, node):
        while node := self.parents.get(node):
            yield node

    def strings(self):
        """Each node and text, other than docstrings."""
        return [
            (node, node.value)
            for node in self.nodes
            if isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and not isinstance(self.parents[node], ast.Expr)
        ]

    def finding(self, node, what):
        return f"{self.file}:{node.lineno}: {what}"


def _literal(node, otherwise):
    return node.value if isinstance(node, ast.Constant) else otherwise


def is_within(name, *prefixes):
    return name is not None and any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def is_foreign(name):
    return name is not None and not is_within(name, PACKAGE)


def parse(sources):
    """Modules by their dotted name, from texts by their file."""
    modules = {module.name: module for module in map(Module, sources, sources.values())}
    for module in modules.values():
        module.link(modules)
    return modules


@functools.cache
def package():
    folder = ROOT / PACKAGE
    files = sorted(folder.rglob("*.py"))
    return parse({file.relative_to(folder).as_posix(): file.read_text("utf-8") for file in files})


def origin_of(name, modules):
    home, _, last = name.rpartition(".")
    return (home in modules and modules[home].hands_on(last)) or name


def home_of(name, modules):
    """The module of the package that a dotted name is, or is in."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return modules.get(name)
