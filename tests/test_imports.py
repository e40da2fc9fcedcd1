"""Lazy imports keep the start-up short, and do not break tasks that are sent to Dask workers."""

import ast
import subprocess
import sys
from pathlib import Path

import formreg


def list_lazy_names(tree):
    """Return the names that the lazy imports of the module `tree` bind."""
    imports = [node for node in tree.body if getattr(node, "is_lazy", False)]
    return {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}


def list_closure_names(tree):
    """Return the names that the body of a lambda or of a nested function in `tree` reads."""
    closures = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            closures += [
                statement
                for node in ast.walk(function)
                if isinstance(node, ast.FunctionDef) and node is not function
                for statement in node.body
            ]
    nodes = (node for closure in closures for node in ast.walk(closure))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def test_no_closure_reads_a_lazy_import():
    # cloudpickle copies the globals of a closure, and cannot pickle an unresolved lazy import.
    names_by_path = {}
    for path in Path(formreg.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        if names := list_lazy_names(tree) & list_closure_names(tree):
            names_by_path[str(path)] = names
    assert names_by_path == {}


def test_import_loads_no_optional_or_slow_library():
    libraries = ["dask", "matplotlib", "scipy.optimize", "scipy.sparse", "scipy.stats"]
    code = f"import sys, formreg.cli; print([name for name in {libraries} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
