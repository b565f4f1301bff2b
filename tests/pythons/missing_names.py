"""Prints each standard-library name that the source uses and this build of Python lacks.

`os` and `socket` have only what the C headers had on the machine that built Python.
usage: python missing_names.py FOLDER...
"""

import ast
import importlib
import sys
from pathlib import Path


def used_names(tree):
    """Yields (line, module, name)."""
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node.lineno, node.module, alias.name) for alias in node.names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (module := modules.get(ast.unparse(node.value))):
            yield node.lineno, module, node.attr


def exists(module, name):
    try:
        return hasattr(importlib.import_module(module), name) or bool(
            importlib.import_module(f"{module}.{name}")
        )
    except ImportError:
        return False


if __name__ == "__main__":
    for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*.py")):
        for line, module, name in used_names(ast.parse(path.read_bytes())):
            if module.partition(".")[0] in sys.stdlib_module_names and not exists(module, name):
                print(f"{path}:{line}: {module}.{name}")
