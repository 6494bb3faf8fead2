"""The package's import graph, with the imports that are deferred or only for type checkers."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest
from conftest import ROOT


def imported_names(tree, package):
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (it.name for it in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{it.name}" for it in names)
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(name), *_]):
                yield resolve_name(name, package)


def import_graph(depth):
    """What each module imports. Those below `depth` names count as the package that they are in."""
    files = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python/kgen").rglob("*.py*")
        if path.suffix != ".pyc"
    }
    modules = {name.removesuffix(".__init__") for name in files}

    def node(name):
        while name and name not in modules:
            name = name.rpartition(".")[0]
        return ".".join(name.split(".")[:depth])

    graph = {}
    for name, path in files.items():
        found = imported_names(ast.parse(path.read_text()), name.rpartition(".")[0])
        graph.setdefault(node(name), set()).update(set(map(node, found)) - {"", node(name)})
    return graph


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_there_is_no_cycle(depth):
    order = list(graphlib.TopologicalSorter(import_graph(depth)).static_order())
    assert order.index("kgen._core") < order.index("kgen._op") < order.index("kgen._cli")


def test_deferred_imports_count():
    assert "kgen._tune.call" in import_graph(None)["kgen._op"]
