"""Keeps the Python names of release 0.1.0 working, each with a DeprecationWarning.

Whoever renames, moves or changes a public name adds rows to their area's file in `tables/`, and
runs `pytest tests/compat`, which names each row that is missing or stale. A file has five tables:

    MODULES = {
        # A released module: the modules that hold its names now. The released module may be gone
        # or still exist. `python -m` runs the first of the new ones.
        "pkg.old": ["pkg.new", "pkg.other"],
    }
    NAMES = {
        # A released class, function or constant that was renamed: what serves it now. That can
        # be an attribute of a class, or an adapter.
        "pkg.old:Lobby": "pkg.new:PendingLimiter",
        "pkg.old:knock": "kubegate.compat.adapters.gate:knock",
    }
    MEMBERS = {
        # Today's class: its renamed methods, attributes, fields and enum members. The new name can
        # be a path through attributes, or an adapter (a function or a property). A row also
        # renames the constructor's keyword of that name, and holds for subclasses.
        "pkg.new:PendingLimiter": {
            "seat": "acquire",
            "size": "limits.total",
            "is_full": "kubegate.compat.adapters.gate:is_full",
        },
    }
    ARGUMENTS = {
        # Today's function, method or class: its renamed keywords. None drops a keyword.
        "pkg.new:PendingLimiter.acquire": {"party": "source"},
    }
    CALLS = {
        # Today's function, method or class, whose arguments changed in some other way: an adapter
        # that receives every call as `adapter(function, *args, **kwargs)`, new-style calls too.
        # It calls `warn` when it sees an old one. For a class, `function` is `__init__`.
        "pkg.new:PendingLimiter": "kubegate.compat.adapters.gate:make_limiter",
    }

Adapters live in `adapters/`, one file per area, and are imported at first use. An old name cannot
be served while the same module or class uses it for something else. A method of a Protocol is
called on other people's objects, so renaming one takes a CALLS adapter where they are passed in.
Replacing a method on one of our classes under its old name does not reach our own callers.

Python has no hook for an unknown keyword, and its hook for an unknown attribute slows every
attribute access. So the rows are applied ahead of use, but only in a program that imports KubeGate
as a library. KubeGate's own commands load this file alone and run unpatched, until something
imports a module that is gone or calls `activate`.
"""

import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder

PACKAGES = frozenset({"admin", "agent", "cli", "demo", "gateway", "kubegate", "proxy"})
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class OldNameWarning(DeprecationWarning):
    """A program used a name from release 0.1.0 that has since changed."""


def warn(old: str, new: str | None = None) -> None:
    """Warn that `old` is deprecated, blaming the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(__name__):
        frame, level = frame.f_back, level + 1
    advice = f"; use {new}" if new else ""
    warnings.warn(f"{old} is deprecated{advice}", OldNameWarning, stacklevel=level)


def is_ours(module: str) -> bool:
    """Whether `module` names a part of KubeGate's wheel.

    The name alone does not tell: a program may have a `cli` or an `admin` of its own.
    """
    package = module.partition(".")[0]
    if package not in PACKAGES:
        return False
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        return False
    ours = os.path.join(_ROOT, package, "__init__.py")
    return os.path.realpath(spec.origin) == os.path.realpath(ours)


def activate() -> None:
    """Serve every old name in this process from now on, as reading a released pickle needs."""
    from kubegate.compat import modules

    modules.patch_all()


def install() -> None:
    """Set up the old names. Importing any of KubeGate's packages calls this once."""
    sys.meta_path.append(_RemovedModuleFinder())
    if not _is_own_command():
        activate()


def _is_own_command() -> bool:
    """Whether this process was started as `kubegate`, or as `python -m` of one of our modules."""
    if sys.argv[:1] == ["-m"]:  # Python keeps this here while it imports the module's packages.
        return is_ours(sys.orig_argv[-len(sys.argv)].removeprefix("-m"))
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "kubegate"


class _RemovedModuleFinder:
    """The last finder on `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not is_ours(name):
            return None
        from kubegate.compat import modules

        return modules.removed_module_spec(name)
