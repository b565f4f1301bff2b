"""Setup's part in client IP preservation: whether to turn it on, its units, and taking it away."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import click

from cli import options
from cli.setup import api_server, services, settings, units
from cli.setup.findings import Finding, warning
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, Steps
from gateway.client_ip import host_rules
from gateway.client_ip.dialer import REPAIR_FILE
from gateway.lockdown import nft
from kubegate.runtime.errors import SettingError

KEY = "preserve-client-ip"
_SERVICE, _PATH = f"{units.CLIENT_IP}.service", f"{units.CLIENT_IP}.path"


class Decision(NamedTuple):
    preserve: bool | None
    """None leaves the config file as it is."""
    findings: tuple[Finding, ...] = ()


def is_on(values: Mapping[str, Any]) -> bool:
    """Whether the gate's settings ask for it."""
    try:
        return bool(click.BOOL(str(values.get(KEY, False))))
    except click.BadParameter as error:
        raise SettingError(f"{settings.FILE}: {KEY}: {error.message}") from None


def decide(
    asked: bool | None, current: Mapping[str, Any], loopback: str, *, may_try: bool
) -> Decision:
    """Turn it on unless the operator or an earlier run has said no, or the path does not work.

    Trying the path loads rules for a moment, so a dry run only looks for nft.
    """
    if asked is False or (KEY in current and (asked is None or is_on(current))):
        return Decision(asked)
    obstacle = host_rules.find_obstacle(loopback) if may_try or not nft.is_installed() else None
    if obstacle is None:
        return Decision(True)
    if asked:
        return Decision(True, (Finding(f"--{KEY} cannot work here: {obstacle}", refuses=True),))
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
