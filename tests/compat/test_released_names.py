"""Every name in release 0.1.0's wheel resolves today, and every call that it took still binds."""

import importlib
import inspect
import itertools
from pathlib import Path
from pkgutil import resolve_name

import pytest

from kubegate.compat import tables
from kubegate.compat.members import OldMember
from tests.compat.surface import constructor, declared_members

pytestmark = pytest.mark.filterwarnings("ignore::kubegate.compat.OldNameWarning")

LISTING = Path(__file__).parents[1] / "samples" / "api-0.1.0.txt"
LINES = [(*line.split(" ", 2), "")[:3] for line in LISTING.read_text().splitlines()]
BY_MODULE = {
    module: list(lines)
    for module, lines in itertools.groupby(LINES, lambda line: line[0].partition(":")[0])
}


def today(thing):
    return f"{thing.__module__}:{thing.__qualname__}"


def has_member(cls, name):
    return name in declared_members(cls) or any(name in vars(base) for base in cls.__mro__)


def released_signature(text):
    return inspect.signature(eval(f"lambda {text[1:-1].replace('=', '=0')}: 0"))


def call_fault(function, released, skip=0):
    """Say why a call that the release took would fail or be misread by `function`."""
    key = today(function).removesuffix(".__init__")
    renamed = getattr(function, "old_keywords", {})
    adapter = getattr(function, "adapter", None)
    if adapter:
        skip += 1 + inspect.ismethod(function)
        function = resolve_name(adapter)
    now = inspect.signature(function)
    now = now.replace(parameters=list(now.parameters.values())[skip:])
    old = released_signature(released).parameters.values()
    named = [p for p in old if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    kinds = {p.kind for p in now.parameters.values()}
    try:
        for p in old:
            if p not in named and p.kind not in kinds:
                raise TypeError(f"{p} is gone")
        for given in (named, [p for p in named if p.default is p.empty]):
            for by_position in (False, True):
                last = inspect.Parameter.POSITIONAL_OR_KEYWORD if by_position else 0
                args = [renamed.get(p.name, p.name) for p in given if p.kind <= last]
                keywords = [renamed.get(p.name, p.name) for p in given if p.kind > last]
                bound = now.bind(*args, **{name: name for name in keywords if name})
                for name, value in bound.arguments.items():
                    if value != name and value in list(now.parameters) and not adapter:
                        raise TypeError(f"{value} has moved to another position")
                if None in args and not adapter:
                    raise TypeError("a dropped argument could be given by position")
    except TypeError as error:
        return (
            f"took {released}, but now: {error}. "
            f'Add ARGUMENTS "{key}": {{"old": "new"}}, or a CALLS adapter'
        )
    return None


def member_fault(cls, name, kind, released):
    if not has_member(cls, name):
        return f'is gone. Add MEMBERS "{today(cls)}": {{"{name}": "new"}}'
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, OldMember):
        if ":" in member.new:
            member = resolve_name(member.new)
        elif "." in member.new:
            return None  # What the path leads to is known only on an instance.
        else:
            member = inspect.getattr_static(cls, member.new, None)
    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    if kind == "method" and is_method:
        return call_fault(getattr(cls, name), released, skip=inspect.isfunction(member))
    if kind == "method" and (member is None or isinstance(member, property)):
        return "was a method, and is none now. Use another name, and add a MEMBERS adapter"
    if kind == "attribute" and is_method and name not in getattr(cls, "__dataclass_fields__", ()):
        return "is a method now. Use another name, and add a MEMBERS adapter that is a property"
    return None


def fault(path, kind, detail):
    module, _, names = path.partition(":")
    name, _, member = names.partition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except AttributeError:
        if member or kind == "extends":
            return None  # Reported for the class.
        return f'is gone. Add NAMES "{path}": "module:new", or its new module to MODULES "{module}"'
    if member:
        return member_fault(found, member, kind, detail) if inspect.isclass(found) else None
    if kind in ("class", "extends") and not inspect.isclass(found):
        return "is no class now. Point its NAMES row at an adapter class"
    if kind == "extends":
        return None if issubclass(found, resolve_name(detail)) else f"is no longer a {detail}"
    if detail and inspect.isclass(found):
        return call_fault(constructor(found), detail, skip=1)
    return call_fault(found, detail) if detail else None


@pytest.mark.parametrize("module", BY_MODULE)
def test_a_released_module_keeps_its_names_and_signatures(module):
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        pytest.fail(f'{error}. Add MODULES "{module}": ["new.module"]', pytrace=False)
    faults = [f"{line[0]} {why}" for line in BY_MODULE[module][1:] if (why := fault(*line))]
    if faults:
        pytest.fail("\n".join([*faults, "The rows are in kubegate/compat/tables/."]), pytrace=False)


@pytest.mark.filterwarnings("error::kubegate.compat.OldNameWarning")
def test_every_row_leads_to_a_name_of_today():
    for path in itertools.chain(*tables.MODULES.values(), tables.ARGUMENTS, tables.CALLS):
        resolve_name(path)
    for path in itertools.chain(tables.NAMES.values(), tables.CALLS.values()):
        resolve_name(path)
    for path, renamed in tables.MEMBERS.items():
        cls = resolve_name(path)
        for old, new in renamed.items():
            assert old not in declared_members(cls), f"the row for {path}.{old} hides a member"
            if ":" in new:
                resolve_name(new)
            else:
                assert has_member(cls, new.partition(".")[0]), f"{path} has no {new}"


def test_no_row_is_hidden_by_a_name_that_is_still_in_use():
    for path in tables.NAMES:
        module, _, name = path.partition(":")
        assert name not in vars(importlib.import_module(module)), f"{path} still exists"


@pytest.mark.parametrize(
    ("now", "complaint"),
    [
        (lambda host, port=0, extra=0: 0, None),
        (lambda address, port=0: 0, "address"),
        (lambda port=0, host=0: 0, "host has moved"),
        (lambda host, extra=0, port=0: 0, "port has moved"),
        (lambda host, port: 0, "port"),
        (lambda host, *, port=0: 0, "too many positional"),
    ],
)
def test_the_check_notices_a_changed_signature(now, complaint):
    why = call_fault(now, "(host, port=)")
    assert why is None if complaint is None else complaint in why.partition("but now")[2]


@pytest.mark.parametrize(("target", "adapter"), tables.CALLS.items())
def test_an_adapter_takes_every_argument_that_its_function_has_today(target, adapter):
    function = resolve_name(target)
    function = function.__init__ if isinstance(function, type) else function
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = {each.name: None for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert inspect.signature(resolve_name(adapter)).bind(function, *positional, **named)
