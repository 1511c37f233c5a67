"""Reaching into the notebooks and their solutions."""

import ast
import importlib.util
import json
from functools import cache
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@cache
def solutions(name):
    """The module notebooks/solutions/NAME.py."""
    path = NOTEBOOKS / "solutions" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"solutions_{name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def stub(notebook, name):
    """The function or class `name` as the reader finds it, amid the solutions' imports."""
    for cell in json.loads((NOTEBOOKS / f"{notebook}.ipynb").read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] != "code" or name not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                scope = dict(vars(solutions(notebook.partition("_")[2])))
                exec(compile(ast.Module([node], []), notebook, "exec"), scope)
                return scope[name]
    raise LookupError(f"{notebook} defines no {name}")
