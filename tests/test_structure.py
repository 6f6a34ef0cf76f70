"""Structural properties of the package that import-linter's layers do not check."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import manifold_sae


def test_modules_have_no_import_cycle():
    """The graph includes function-level and `TYPE_CHECKING` imports."""
    graph = grimp.build_graph("manifold_sae", exclude_type_checking_imports=False, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle


def test_module_level_class_names_are_unique():
    """Nested classes are exempt: each architecture has its own `Options`."""
    root, paths_by_name = Path(manifold_sae.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name].append(path.relative_to(root).as_posix())
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
