"""The package's modules import one another without a cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import plait

PACKAGE = Path(plait.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(path):
    """The modules that the file's import statements name, also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == "plait._core" else node.module


def test_the_import_graph_has_no_cycle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    assert "plait.torch._backend" in graph["plait.torch._register"]  # Inside a function.
    TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the cycle.
