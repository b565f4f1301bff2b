"""Serves removed modules and moved names, and applies the tables to each module as it loads."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any

from kubegate.compat import is_ours, members, tables, warn

# The values that assignments to old names have replaced, by new name. A test undoes its patch of a
# name that is not in the module's __dict__ by deleting it, which must bring the value back.
_replaced: dict[str, list[object]] = {}


def patch_all() -> None:
    """Apply the tables to our modules that are loaded, and to each one that loads later."""
    if _PATCHING_FINDER in sys.meta_path:
        return
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PATCHING_FINDER)
    for name, module in list(sys.modules.items()):
        if is_ours(name):
            _patch(module)


def removed_module_spec(name: str) -> ModuleSpec | None:
    """Return the spec of a stand-in for the released module `name`, or None if it has no rows."""
    is_package = any(old.startswith(f"{name}.") for old in tables.MODULES)
    if not (is_package or name in tables.MODULES or _renamed_in(name)):
        return None
    patch_all()
    # With a location, `python -m` has something to put in sys.argv[0].
    loader = _RemovedModuleLoader(name, __file__)
    return ModuleSpec(name, loader, origin=__file__, is_package=is_package)


def _patch(module: ModuleType) -> None:
    if not module.__name__.startswith("kubegate.compat"):
        module.__class__ = _ModuleWithOldNames
        members.patch(module)


def _renamed_in(module: str) -> list[str]:
    return [old.partition(":")[2] for old in tables.NAMES if old.startswith(f"{module}:")]


def _locate(module: str, name: str) -> str | None:
    """Return `module:path` of what serves a released module's `name` today."""
    if new := tables.NAMES.get(f"{module}:{name}"):
        return new
    if not name.startswith("__"):
        for successor in tables.MODULES.get(module, ()):
            if name in vars(importlib.import_module(successor)):
                return f"{successor}:{name}"
    return None


def _holder(path: str) -> tuple[object, str]:
    """Split `module:path` into the object that holds the last attribute, and that attribute."""
    module, _, attributes = path.partition(":")
    parents, _, last = attributes.rpartition(".")
    return resolve_name(f"{module}:{parents}"), last


class _ModuleWithOldNames(ModuleType):
    """A module that forwards reads and writes of its old names to where they are today."""

    def __getattr__(self, name: str) -> Any:
        module = self.__name__
        if name == "__all__" and (module in tables.MODULES or _renamed_in(module)):
            successors = map(importlib.import_module, tables.MODULES.get(module, ()))
            names = {name for source in (self, *successors) for name in vars(source)}
            return sorted(name for name in names.union(_renamed_in(module)) if name[0] != "_")
        if new := self.__forwarded(name):
            warn(f"{module}.{name}", None if "compat" in new else new.replace(":", "."))
            return resolve_name(new)
        if f"{module}.{name}" in tables.MODULES:
            return importlib.import_module(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: object) -> None:
        # The import system sets each submodule on its package, which must not start a search.
        if not isinstance(value, ModuleType) and (new := self.__forwarded(name)):
            warn(f"{self.__name__}.{name}", new.replace(":", "."))
            _replaced.setdefault(new, []).append(resolve_name(new))
            setattr(*_holder(new), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if (new := self.__forwarded(name)) and _replaced.get(new):
            setattr(*_holder(new), _replaced[new].pop())
        else:
            super().__delattr__(name)

    def __forwarded(self, name: str) -> str | None:
        return None if name in vars(self) else _locate(self.__name__, name)


class _RemovedModuleLoader(SourceFileLoader):
    """Loads a released module that is gone as an empty one that forwards every name."""

    def exec_module(self, module: ModuleType) -> None:
        warn(f"module {self.name}", " and ".join(tables.MODULES.get(self.name, ())))
        module.__class__ = _ModuleWithOldNames

    def get_code(self, fullname: str) -> CodeType:
        """Return what `python -m` runs."""
        source = ""
        with suppress(KeyError, IndexError):
            new = tables.MODULES[fullname][0]
            warn(f"module {fullname}", new)
            source = f"import runpy; runpy.run_module({new!r}, run_name='__main__', alter_sys=True)"
        return compile(source, f"<{fullname}>", "exec")


class _PatchingLoader(SourceFileLoader):
    """Loads one of today's modules, and then applies the tables to it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch(module)


class _PatchingFinder:
    """Finds our modules as Python does, and gives them the patching loader."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if is_ours(name) else None
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


_PATCHING_FINDER = _PatchingFinder()
