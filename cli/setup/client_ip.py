"""Setup's part in client IP preservation: whether to turn it on, its units, and taking it away.

The decision stands in the gate's unit. In the config file, a key that release 0.1.0 does not know
would keep the gate from starting after a downgrade.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import click

from cli import options
from cli.setup import api_server, services, settings, units
from cli.setup.findings import Finding, refusal, warning
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, Steps
from gateway.client_ip import host_rules
from gateway.client_ip.dialer import REPAIR_FILE
from gateway.lockdown import nft
from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import service_name

KEY = "preserve-client-ip"
_SERVICE, _PATH = f"{units.CLIENT_IP}.service", f"{units.CLIENT_IP}.path"


class Decision(NamedTuple):
    preserve: bool | None
    """None if nobody has decided yet."""
    findings: tuple[Finding, ...] = ()


def recorded(machine: Machine) -> bool | None:
    """What an earlier run decided."""
    unit = machine.read(f"{units.FOLDER}/{service_name('gate')}") or b""
    return next((on for on in (True, False) if units.client_ip_setting(on).encode() in unit), None)


def asked_for(flag: bool | None, gate_settings: Mapping[str, Any]) -> bool | None:
    """What the operator wants, by setup's flag or by the gate's key in the config file."""
    if KEY not in gate_settings:
        return flag
    try:
        in_file = bool(click.BOOL(str(gate_settings[KEY])))
    except click.BadParameter as error:
        raise SettingError(f"{settings.FILE}: {KEY}: {error.message}") from None
    if flag not in (None, in_file):
        raise SettingError(f"{settings.FILE} sets {KEY} the other way; change it there")
    return in_file


def decide(asked: bool | None, earlier: bool | None, loopback: str, *, may_try: bool) -> Decision:
    """Turn it on unless the operator or an earlier run has said no, or the path does not work.

    Trying the path loads rules for a moment, so a dry run only looks for nft.
    """
    if asked is False:
        return Decision(False)
    if earlier or (earlier is False and not asked):
        return Decision(earlier)
    obstacle = host_rules.find_obstacle(loopback) if may_try or not nft.is_installed() else None
    if obstacle is None:
        return Decision(True)
    if asked:
        return Decision(True, (refusal(f"--{KEY} cannot work here: {obstacle}"),))
    text = (
        f"the API server's audit log will show {loopback} for every client: {obstacle}; "
        f"once that is mended, run this with --{KEY}"
    )
    return Decision(False, (warning(text),))


def unit_texts(executable: str, config: Config) -> dict[str, str]:
    server = config.effective("gate").get("api-server", api_server.DEFAULT_ADDRESS)
    state_dir, *_ = config.paths("gate", "state-dir") or [options.STATE_DIR]
    address = options.host_port(api_server.DEFAULT_PORT)(str(server))
    return units.client_ip(executable, address, f"{state_dir}/{REPAIR_FILE}")


def uninstall(machine: Machine, executable: str) -> Steps:
    """Run these after the gate has stopped or restarted, since its connections need the rules."""
    yield from services.stop(machine, _PATH)
    if machine.exists(f"{units.FOLDER}/{_SERVICE}"):
        remove = partial(machine.run, executable, "client-ip", "remove")
        yield Step("remove the rules that preserve clients' addresses", remove)
    for unit in (_PATH, _SERVICE):
        yield from services.remove(machine, unit)
