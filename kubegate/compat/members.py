"""Serves the old members of today's classes, and the old arguments of today's functions."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from kubegate.compat import is_ours, tables, warn

Function = Callable[..., Any]


def patch(module: ModuleType) -> None:
    """Apply the MEMBERS, CALLS and ARGUMENTS rows that name something in `module`."""
    prefix = f"{module.__name__}:"
    for key, renamed in tables.MEMBERS.items():
        if key.startswith(prefix):
            _add_old_members(_find(module, key), renamed)
    for key, adapter in tables.CALLS.items():
        if key.startswith(prefix):
            _wrap(*_callable(module, key), functools.partial(_through_adapter, adapter))
    for key, keywords in tables.ARGUMENTS.items():
        if key.startswith(prefix):
            holder, name = _callable(module, key)
            _wrap(holder, name, functools.partial(_accepting, keywords))
            if isinstance(holder, type) and not name.startswith("__"):
                _on_subclass(holder, functools.partial(_adapt_override, name, keywords))


def _find(module: ModuleType, key: str) -> Any:
    try:
        return attrgetter(key.partition(":")[2])(module)
    except AttributeError:
        raise ImportError(f"kubegate/compat/tables has a row for {key}, which is gone") from None


def _callable(module: ModuleType, key: str) -> tuple[Any, str]:
    """Return the module or class that holds the function for `key`, and the function's name."""
    found = _find(module, key)
    if isinstance(found, type):
        return found, _constructor(found)
    parents, _, name = key.partition(":")[2].rpartition(".")
    return attrgetter(parents)(module) if parents else module, name


def _constructor(cls: type) -> str:
    return "__new__" if issubclass(cls, tuple) else "__init__"


def _wrap(holder: Any, name: str, decorate: Callable[[Function], Function]) -> None:
    original = inspect.getattr_static(holder, name)
    if isinstance(original, staticmethod | classmethod):
        setattr(holder, name, type(original)(decorate(original.__func__)))
    else:
        setattr(holder, name, decorate(original))


def _accepting(keywords: Mapping[str, str | None], function: Function) -> Function:
    """Wrap `function` so that it takes the old `keywords` too."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for old in keywords.keys() & kwargs.keys():
            new, value = keywords[old], kwargs.pop(old)
            warn(f"argument {old} of {function.__qualname__}", new)
            if new is not None:
                kwargs[new] = value  # dataclasses.replace passes both, and means the old one.
        return function(*args, **kwargs)

    vars(call)["old_keywords"] = {**getattr(function, "old_keywords", {}), **keywords}
    return call


def _through_adapter(adapter: str, function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return resolve_name(adapter)(function, *args, **kwargs)

    vars(call)["adapter"] = adapter
    return call


def _add_old_members(cls: type, renamed: Mapping[str, str]) -> None:
    for old, new in renamed.items():
        setattr(cls, old, OldMember(f"{cls.__name__}.{old}", new))
    plain = {old: new for old, new in renamed.items() if new.isidentifier()}
    if issubclass(cls, enum.Enum):
        cls._member_map_ = _EnumMembers(cls, plain)
        return
    _on_subclass(cls, functools.partial(_redirect_overrides, plain))
    constructor = _constructor(cls)
    if inspect.isfunction(function := getattr(cls, constructor)):
        taken = inspect.signature(function).parameters
        if keywords := {o: n for o, n in plain.items() if n in taken and o not in taken}:
            _wrap(cls, constructor, functools.partial(_accepting, keywords))
    if not hasattr(cls, "__setstate__"):
        type.__setattr__(cls, "__setstate__", _restore)


def _restore(self: object, state: Any) -> None:
    """Unpickle attribute by attribute, so that old names in the pickle reach their OldMember."""
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            object.__setattr__(self, name, value)


class OldMember:
    """A descriptor that forwards an old attribute or method to its new name, path or adapter."""

    def __init__(self, old: str, new: str) -> None:
        self.old = old
        self.new = new

    def __get__(self, instance: object, owner: type) -> Any:
        if ":" in self.new:
            warn(self.old)
            return _bind(resolve_name(self.new), instance, owner)
        warn(self.old, self.new)
        if isinstance(inspect.getattr_static(owner, self.new, None), _Override):
            # Reached by super() from the override itself, which must not be called again.
            inherited = (vars(base).get(self.new) for base in owner.__mro__)
            ours = next(it for it in inherited if it is not None and not isinstance(it, _Override))
            return _bind(ours, instance, owner)
        return attrgetter(self.new)(owner if instance is None else instance)

    def __set__(self, instance: object, value: object) -> None:
        if ":" in self.new:
            warn(self.old)
            resolve_name(self.new).__set__(instance, value)
            return
        warn(self.old, self.new)
        object.__setattr__(*self._holder(instance), value)

    def __delete__(self, instance: object) -> None:
        delattr(*self._holder(instance))

    def _holder(self, instance: object) -> tuple[object, str]:
        parents, _, name = self.new.rpartition(".")
        return attrgetter(parents)(instance) if parents else instance, name


def _bind(member: Any, instance: object, owner: type) -> Any:
    return member.__get__(instance, owner) if hasattr(member, "__get__") else member


class _EnumMembers(dict[str, Any]):
    """An enum's members by name, where `Kind["OLD"]` finds a renamed one."""

    def __init__(self, cls: type[enum.Enum], renamed: Mapping[str, str]) -> None:
        super().__init__(cls.__members__)
        self._cls = cls
        self._renamed = renamed

    def __missing__(self, name: str) -> Any:
        new = self._renamed[name]
        warn(f"{self._cls.__name__}.{name}", new)
        return self[new]


def _on_subclass(cls: type[Any], hook: Callable[[type], None]) -> None:
    """Call `hook` with each subclass of `cls` that another program defines."""
    previous = vars(cls).get("__init_subclass__")

    def init_subclass(subclass: type[Any], /, **kwargs: Any) -> None:
        if previous is None:
            super(cls, subclass).__init_subclass__(**kwargs)
        else:
            previous.__func__(subclass, **kwargs)
        if not is_ours(subclass.__module__):
            hook(subclass)

    type.__setattr__(cls, "__init_subclass__", classmethod(init_subclass))


class _Override:
    """Stands under a member's new name in a subclass that overrides it under the old one."""

    def __init__(self, old: str) -> None:
        self.old = old

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self.old)


def _redirect_overrides(renamed: Mapping[str, str], subclass: type) -> None:
    """Make our code, which uses the new names, reach what `subclass` defines under old ones."""
    for old, new in renamed.items():
        overridden = not isinstance(inspect.getattr_static(subclass, old), OldMember)
        if overridden and new not in vars(subclass):
            warn(f"overriding {old} in {subclass.__name__}", new)
            setattr(subclass, new, _Override(old))


def _adapt_override(name: str, keywords: Mapping[str, str | None], subclass: type) -> None:
    """Let our code pass new keywords to an override that still declares the old ones."""
    override = getattr(subclass, name)
    if not inspect.isfunction(override):
        return
    taken = inspect.signature(override).parameters
    back = {new: old for old, new in keywords.items() if new and old in taken and new not in taken}
    if back:
        warn(f"argument {', '.join(back.values())} of {override.__qualname__}", ", ".join(back))
        redirected = vars(subclass).get(name)
        target = redirected.old if isinstance(redirected, _Override) else name

        @functools.wraps(override)
        def call(*args: Any, **kwargs: Any) -> Any:
            return override(*args, **{back.get(key, key): value for key, value in kwargs.items()})

        setattr(subclass, target, call)
