"""The rules of the layout. Each takes parsed modules, and yields a line for each breach."""

import ast
import graphlib
import re

from package_source import DEFINITIONS, PACKAGE, ROOT, home_of, is_foreign, is_within, origin_of

# Imports

# Lowest first. Each may import itself and those before it.
LAYERS = [
    "internals",
    "wording",
    "rule_names",
    "outcomes",
    "tools",
    "world",
    "devices",
    "hookspecs",
    "__init__",
    "settings",
    "sim",
    "parity",
    "wire",
    "verdict",
    "integrations",
    "reports",
    "known_failures",
    "rank",
    "host",
    "controller",
    "adapters",
    "plugin",
    "cli",
]
# What a vendor's own plugin could import.
PORTING_SURFACE = {"__init__", "hookspecs", "outcomes", "world"}
FRAMEWORKS = ("pytest", "_pytest", "pluggy", "xdist", "torch")
# What starts or signals processes, waits for them, or reads a clock.
EFFECTS = re.compile(
    r"(subprocess|multiprocessing|concurrent|asyncio|threading|ctypes"
    r"|socket|select|selectors|sched|time|timeit|datetime)(\..*)?"
    r"|os\.(fork|exec|spawn|posix_spawn|popen|system|kill|wait(pid|id|\d|$)|times).*"
    r"|signal\.(alarm|[gs]etitimer|pause|signal|raise_signal)"
)


def _own_imports(module, modules):
    for node, name in module.imports():
        if (target := home_of(name, modules)) not in (None, module):
            yield node, target


def imports_against_the_layers(modules):
    for module in modules.values():
        if module.part not in LAYERS:
            yield f"{module.file}: {module.part} has no place in LAYERS"
            continue
        allowed = set(LAYERS[: LAYERS.index(module.part) + 1])
        if module.part == "sim":
            allowed = PORTING_SURFACE | {"sim", "internals"}
        for node, target in _own_imports(module, modules):
            if target.part not in allowed:
                yield module.finding(node, f"imports {target.file}")


def import_cycles(modules):
    graph = {
        module.file: {target.file for _, target in _own_imports(module, modules)}
        for module in modules.values()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield " imports ".join(reversed(error.args[1]))


def impurities_of_verdict(modules):
    """All of verdict/ counts. Of what it imports, all that importing and using that can run.

    A module that hands on another library's name counts as that name, and for its frameworks.
    """
    pending = [(module, None, True) for module in modules.values() if module.part == "verdict"]
    seen = set()
    while pending:
        module, wanted, is_used = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        for node in module.nodes if module.part == "verdict" else _run_for(wanted, module):
            used = [module.dotted(node)] if isinstance(node, ast.Attribute) else []
            for name in (*module.imported_by(node), *filter(None, used)):
                origin = origin_of(name, modules)
                if is_within(origin, *FRAMEWORKS) or (is_used and EFFECTS.fullmatch(origin)):
                    yield module.finding(node, f"brings {origin} into verdict/")
                elif target := home_of(name, modules):
                    member = name[len(target.name) + 1 :].partition(".")[0]
                    pending.append((target, member, is_used and origin == name))
            if isinstance(node, ast.Name) and node.id in _definitions(module):
                pending.append((module, node.id, is_used))
        # Importing a module runs the __init__.py of each folder above it.
        if above := home_of(module.name.rpartition(".")[0], modules):
            pending.append((above, None, is_used))


def _definitions(module):
    return {node.name: node for node in module.tree.body if isinstance(node, DEFINITIONS)}


def _run_for(wanted, module):
    """The nodes that importing a module runs, and those of one of its definitions."""
    definition = _definitions(module).get(wanted)
    pending = [module.tree]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.If) and module.dotted(node.test) == "typing.TYPE_CHECKING":
            pending += node.orelse
        elif not isinstance(node, ast.FunctionDef) or definition in (node, *module.ancestors(node)):
            pending += ast.iter_child_nodes(node)


# Vendors

VENDOR = re.compile(
    r".*(cuda|cudnn|cublas|nvml|nvidia|rocm|xpu|ipex|mkldnn|gloo).*|[a-z]*ccl"
    r"|amd|hip|intel|mps|mtia|hpu|npu|xla|mpi|ucc"
)
# sim/ is a port: it knows its own backend, and the one that carries its messages.
KNOWN_TO_SIM = {"simccl", "gloo"}
# Other libraries' names that mention a vendor and mean any accelerator.
MISNOMERS = {"requires_cuda_env"}
_MATCHING = re.compile(r"(starts|ends)with|remove(pre|suf)fix|r?(find|index|split|partition)")


def vendors_outside_devices(modules):
    for module in modules.values():
        if module.file == "devices.py":
            continue
        names = [(node, name) for node in module.nodes for name in _identifiers(node)]
        names += [pair for pair in module.strings() if not _is_prose(module, *pair)]
        for node, name in names:
            words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
            words -= KNOWN_TO_SIM if module.part == "sim" else set()
            if name not in MISNOMERS and any(map(VENDOR.fullmatch, words)):
                yield module.finding(node, f"knows {name!r}")


def _identifiers(node):
    fields = ("id", "attr", "arg", "name", "asname", "module")
    return [name for field in fields if isinstance(name := getattr(node, field, None), str)]


def _is_prose(module, node, text):
    """Several words, which nothing is matched against."""
    user = next(
        n for n in module.ancestors(node) if not isinstance(n, ast.Tuple | ast.List | ast.Set)
    )
    match user:
        case ast.Compare() | ast.MatchValue():
            return False
        case ast.Call(ast.Attribute(attr=method) as function):
            if _MATCHING.fullmatch(method) or is_within(module.dotted(function), "re"):
                return False
    return " " in text


# Private names and patches

# Public, underscore and all: in Python's manual, or as the symbol behind `stdout` on macOS.
DOCUMENTED = {"os._exit", "sys._getframe", "sys._current_frames", "__stdoutp"}
OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# The hidden fixture that carries a test's world size.
OUR_OWN = {"_world_size"}
# The state of a process that Python's manual offers for changing.
MEANT_TO_EDIT = {"os.environ", "os.environb", "sys.path", "sys.meta_path"}
MEANT_TO_ASSIGN = {"sys.stdin", "sys.stdout", "sys.stderr"}
PATCHING_TOOLS = ("pytest.MonkeyPatch", "unittest.mock", "mock", "torch.library")
_MUTATORS = {"append", "clear", "extend", "insert", "pop", "setdefault", "update"}


def _is_private(dotted):
    return any(re.fullmatch(r"_+[^\W_]\w*(?<!__)", part) for part in dotted.split("."))


def private_names_outside_internals(modules):
    for module in modules.values():
        if module.part == "internals":
            continue
        for node, name in module.imports():
            if is_foreign(name) and _is_private(name) and name not in DOCUMENTED:
                yield module.finding(node, f"imports {name}")
        for node in module.nodes:
            if isinstance(node, ast.Attribute) and _is_private(node.attr):
                is_documented = module.dotted(node) in DOCUMENTED or node.attr in OF_NAMED_TUPLES
                if not is_documented and not _is_own_attribute(module, node):
                    yield module.finding(node, f"touches {ast.unparse(node)}")
        # Wherever it stands: such a string mostly waits in a constant for its getattr or its `==`.
        for node, text in module.strings():
            is_name = re.fullmatch(r"[\w.]+", text) and _is_private(text)
            is_fragment = isinstance(module.parents[node], ast.JoinedStr)
            known = DOCUMENTED | OF_NAMED_TUPLES | OUR_OWN | _members(_class_of(module, node))
            if is_name and not is_fragment and text not in known:
                yield module.finding(node, f"names {text!r}")


def _class_of(module, node):
    return next((n for n in module.ancestors(node) if isinstance(n, ast.ClassDef)), None)


def _is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _members(cls):
    """What a class defines in its body, or sets on its instances."""
    found = set()
    for node in ast.walk(cls) if cls else ():
        match node:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)) if node in cls.body:
                found.add(name)
            case ast.Assign([ast.Name(name)]) if node in cls.body:
                found.add(name)
            case ast.Attribute(owner, name, ast.Store()) if _is_self(owner):
                found.add(name)
    return found


def _is_own_attribute(module, node):
    if owner := module.dotted(node.value):
        return not is_foreign(owner)
    if node.attr in _members(_definitions(module).get(ast.unparse(node.value))):
        return True
    cls = _class_of(module, node)
    if cls and _is_self(node.value) and not any(is_foreign(module.dotted(b)) for b in cls.bases):
        return True
    # As `other._size` in a comparison. `self._x = request._x` is not that.
    is_comparing = any(getattr(n, "name", "").endswith("__") for n in module.ancestors(node))
    is_peer = is_comparing and ast.unparse(node.value) == "other"
    return (_is_self(node.value) or is_peer) and node.attr in _members(cls)


def _written_by(node):
    """The object that a node changes, and the attribute if it names one."""
    match node:
        case ast.Attribute(owner, name, ast.Store() | ast.Del()):
            return owner, name
        case ast.Subscript(owner, _, ast.Store() | ast.Del()):
            return owner, None
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, name, *_]):
            return owner, getattr(name, "value", "?")
        case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
            return owner, None
    return None, None


def _patch_in(module, node):
    """What a node patches, where the source alone shows that it is another library's."""
    owner, attribute = _written_by(node)
    if attribute in ("__class__", "__code__", "__bases__"):
        return f"{ast.unparse(owner)}.{attribute}"
    if is_foreign(name := module.dotted(owner)):
        changed = f"{name}.{attribute}" if attribute else name
        # `numpy.append(...)` is a function of a module, and changes none.
        is_function = isinstance(node, ast.Call) and ast.unparse(owner) == name and "." not in name
        is_meant = changed in (MEANT_TO_ASSIGN if attribute else MEANT_TO_EDIT)
        if not is_meant and (attribute or not is_function):
            return changed
    names = [module.dotted(node)] if isinstance(node, ast.Attribute) else module.imported_by(node)
    return next((name for name in names if is_within(name, *PATCHING_TOOLS)), None)


def patches_outside_internals(modules):
    for module in modules.values():
        for node in module.nodes if module.part != "internals" else ():
            if patched := _patch_in(module, node):
                yield module.finding(node, f"patches ({patched})")


def patchers(modules):
    """Each public function or class of internals/ that changes anything but its own objects."""
    for module in modules.values():
        definitions = _definitions(module) if module.part == "internals" else {}
        for name in definitions:
            if not _is_private(name) and _changes_others(module, name, set()):
                yield f"{module.name.rpartition('.')[2]}.{name}"


def _changes_others(module, name, seen):
    seen.add(name)
    definitions = _definitions(module)
    for node in ast.walk(definitions[name]):
        owner, attribute = _written_by(node)
        # Here an argument is another library's object too.
        is_namespace = owner and re.match(r"vars\(|.*\.__dict__$", ast.unparse(owner))
        is_attribute = attribute and not (_is_self(owner) and _class_of(module, node))
        if _patch_in(module, node) or is_namespace or is_attribute:
            return True
        callee = node.id if isinstance(node, ast.Name) else None
        if callee in definitions.keys() - seen and _changes_others(module, callee, seen):
            return True
    return False


# Names in strings

_CHOICE = re.compile(r"\((?:\?[:!=])?([\w/.|\\]+)\)")
_MENTION = re.compile(r"(?:\bpytest_distparallel[./]|\bdistparallel/)[\w./]*")


def missing_files_named_in_strings(modules):
    for module in modules.values():
        for node, text in module.strings():
            for spelling in _spellings(text.replace("\\.", ".")):
                for mention in _MENTION.findall(spelling):
                    if not _exists(mention.partition("distparallel")[2].strip("./"), modules):
                        yield module.finding(node, f"there is no {mention}")


def _spellings(pattern):
    """A regular expression, once for each choice that its groups offer."""
    if (group := _CHOICE.search(pattern)) is None:
        return [pattern]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [s for choice in group[1].split("|") for s in _spellings(before + choice + after)]


def _exists(name, modules):
    path = name.removesuffix(".py").replace(".", "/")
    if path.partition("/")[0] == "suites":
        return (ROOT / path).is_dir() or (ROOT / f"{path}.py").is_file()
    return f"{PACKAGE}/{path}".rstrip("/").replace("/", ".") in modules
