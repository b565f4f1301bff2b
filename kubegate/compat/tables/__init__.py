"""The rows of every area, merged. `kubegate.compat` says what each table means."""

from kubegate.compat.tables import cli, gate, link, lockdown, proxy, runtime

MODULES: dict[str, list[str]] = {}
NAMES: dict[str, str] = {}
MEMBERS: dict[str, dict[str, str]] = {}
ARGUMENTS: dict[str, dict[str, str | None]] = {}
CALLS: dict[str, str] = {}

for _area in (cli, gate, link, lockdown, proxy, runtime):
    NAMES |= _area.NAMES
    CALLS |= _area.CALLS
    for _key, _modules in _area.MODULES.items():
        MODULES.setdefault(_key, []).extend(_modules)
    for _key, _members in _area.MEMBERS.items():
        MEMBERS.setdefault(_key, {}).update(_members)
    for _key, _arguments in _area.ARGUMENTS.items():
        ARGUMENTS.setdefault(_key, {}).update(_arguments)
