"""No modules of the source import each other in a circle, and no folders do.

Every import counts: those inside functions, those under `TYPE_CHECKING`, and `imported("name")`. Only `cutile.ops`, as
an attribute of `cutile`, does not, since the library is written as a user's code is and imports `cutile`.
"""

import ast
import graphlib
import itertools
import os
from collections import defaultdict
from pathlib import Path

import pytest

import cutile

PACKAGE = Path(cutile.__file__).parent


def source_files():
    """By module name. `grammar` and `lowering` are links."""
    files = [Path(folder, name) for folder, _, names in os.walk(PACKAGE, followlinks=True) for name in names]
    paths = {file.relative_to(PACKAGE.parent).with_suffix(""): file for file in files if file.suffix == ".py"}
    return {".".join(path.parts).removesuffix(".__init__"): file for path, file in paths.items()}


def imports_of(text, modules):
    names = set()
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import():
                names.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                assert not node.level, "imports are absolute"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                names.update(member if member in modules else node.module for member in members)
            case ast.Call(func=ast.Name(id="imported"), args=[ast.Constant(value=name)]):
                assert name in modules or not name.startswith("cutile"), f"there is no module {name}"
                names.add(name)
    return names & set(modules)


FILES = source_files()
IMPORTS = {module: imports_of(file.read_text("utf-8"), FILES) for module, file in FILES.items()}


def lineage(module):
    return itertools.accumulate(module.split("."), "{}.{}".format)


def between_folders(imports, folders):
    """For each folder, those beside it that anything within it imports from."""
    graph = defaultdict(set)
    for module, targets in imports.items():
        for target in targets:
            apart = [(a, b) for a, b in zip(lineage(module), lineage(target), strict=False) if a != b]
            if apart and folders.issuperset(apart[0]):
                graph[apart[0][0]].add(apart[0][1])
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other():
    assert "cutile.grammar.nodes" in IMPORTS["cutile.lowering.pipeline"]
    assert circle_in(IMPORTS) is None


def test_no_folders_import_each_other():
    graph = between_folders(IMPORTS, {module for module, file in FILES.items() if file.name == "__init__.py"})
    assert "cutile.runtime.arrays" in graph["cutile.runtime.launch"]
    assert circle_in(graph) is None


@pytest.mark.parametrize(
    "text",
    ["import p.b", "def f():\n from p import b", "if TYPE_CHECKING:\n from p.b import T", "imported('p.b').f()"],
)
def test_a_circle_is_found_however_it_is_written(text):
    assert circle_in({"p.a": imports_of(text, ["p", "p.a", "p.b"]), "p.b": {"p.a"}})


def test_a_circle_of_folders_is_found_where_no_modules_make_one():
    imports = {"p.a.x": {"p.b.x"}, "p.b.y": {"p.a.y"}}
    assert not circle_in(imports) and circle_in(between_folders(imports, {"p.a", "p.b"}))
