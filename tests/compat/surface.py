"""Lists the public Python names of a source tree, with their signatures.

    cd CHECKOUT && python /path/to/surface.py > api-VERSION.txt

Each line is a name, its kind and, for what can be called, its parameters (`=` marks a default).
"""

import ast
import functools
import importlib
import inspect
import logging
import sys
import textwrap
import typing
from pathlib import Path

PACKAGES = ("admin", "agent", "cli", "demo", "gateway", "kubegate", "proxy")


def is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def defined_names(body):
    """The names that these statements define, imports aside."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for part in ast.walk(node.target if hasattr(node, "target") else node.targets[0]):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    yield part.id


@functools.cache
def declared_members(cls):
    """What the source of `cls` and of our classes above it defines, or assigns to `self`."""
    names = set()
    for base in filter(is_ours, cls.__mro__):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except OSError:  # Made by a call, as protobuf's messages are.
            continue
        names.update(defined_names(definition.body))
        for node in ast.walk(definition):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and getattr(node.value, "id", None) == "self":
                names.add(node.attr)
    return names


def parameters(function, skip=0):
    bare = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else 0,
        )
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def constructor(cls):
    return cls.__new__ if issubclass(cls, tuple) else cls.__init__


def class_lines(path, cls):
    made_by = constructor(cls)
    is_protocol = typing.Protocol in cls.__bases__
    has_own = inspect.isfunction(made_by) and not is_protocol and not hasattr(cls, "__members__")
    yield f"{path} class {parameters(made_by, 1) if has_own else ''}".rstrip()
    if issubclass(cls, BaseException):
        for base in cls.__bases__:
            yield f"{path} extends {base.__module__}:{base.__name__}"
    for name in sorted(declared_members(cls)):
        member = inspect.getattr_static(cls, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        is_special = is_method and name.endswith("__") and "init" not in name
        if name.startswith("_") and not is_special:
            continue
        if is_method and name not in getattr(cls, "__dataclass_fields__", ()):
            skip = 1 if inspect.isfunction(member) else 0
            yield f"{path}.{name} method {parameters(getattr(cls, name), skip)}"
        else:
            yield f"{path}.{name} attribute"


def module_lines(file):
    name = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    yield f"{name} module"
    for public in sorted(set(defined_names(ast.parse(file.read_text()).body))):
        value = getattr(module, public, None)
        if public.startswith("_") or isinstance(value, typing.TypeVar | logging.Logger):
            continue
        if inspect.isclass(value) and value.__module__ == name:
            yield from class_lines(f"{name}:{public}", value)
        elif inspect.isfunction(inspect.unwrap(value)):
            yield f"{name}:{public} function {parameters(value)}"
        else:
            yield f"{name}:{public} constant"


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    for package in PACKAGES:
        for source in sorted(Path(package).rglob("*.py")):
            print(*module_lines(source), sep="\n")
