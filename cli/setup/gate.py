"""The gate's keys in the config file, and the changes to them that would cut a cluster off."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cli import options
from cli.setup.api_server import DEFAULT_ADDRESS
from cli.setup.settings import FILE
from gateway.gate.balancer import Balancers, ProxyProtocol
from gateway.gate.settings import Mode, Settings, check
from kubegate.runtime.errors import SettingError


def changes(
    current: Mapping[str, Any], balancers: object, proxy_protocol: str | None, mode: str | None
) -> dict[str, object]:
    """The keys to set. What is neither asked for nor set yet starts so as to turn nobody away."""
    first_protocol = "off" if _texts(balancers) == ["none"] else "optional"
    wanted = {
        "load-balancer": balancers,
        "proxy-protocol": proxy_protocol or current.get("proxy-protocol", first_protocol),
        "mode": mode or current.get("mode", "audit"),
    }
    _require_startable({**current, **wanted})
    return {key: value for key, value in wanted.items() if current.get(key) != value}


def needs_proxy_header(values: Mapping[str, Any]) -> bool:
    return values.get("proxy-protocol") == ProxyProtocol.REQUIRED


def _require_startable(values: Mapping[str, Any]) -> None:
    """A running gate outlives a reload with bad settings, but not the next boot."""
    ranges = [text for text in _texts(values["load-balancer"]) if text != "none"]
    try:
        networks = tuple(map(options.parse_cidr, ranges))
        settings = Settings(
            node_ips=tuple(map(options.IP, _texts(values.get("node-ip", [])))),
            api_server=DEFAULT_ADDRESS,
            state_dir=Path(options.STATE_DIR),
            mode=Mode(values["mode"]),
            balancers=Balancers(networks, ProxyProtocol(values["proxy-protocol"])),
        )
        bypassed = click.BOOL(str(values.get("cluster-bypasses-balancer", False)))
    except (ValueError, click.BadParameter) as error:
        raise SettingError(f"the gate's settings in {FILE}: {error}") from None
    check(settings, balancer_named=True, cluster_bypasses_balancer=bypassed)


def _texts(value: object) -> list[str]:
    return [str(item).strip() for item in (value if isinstance(value, list) else [value])]
