"""The gate's keys in the config file, and the changes to them that would cut a cluster off."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import click

from cli import options
from cli.setup.api_server import DEFAULT_ADDRESS
from cli.setup.settings import FILE
from gateway.gate.balancer import Balancers, ProxyProtocol
from gateway.gate.settings import Mode, Settings, check
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import IPAddress, IPNetwork


@dataclass(frozen=True)
class AccessSettings:
    """The gate's settings that decide who gets in."""

    balancers: tuple[IPNetwork, ...]
    proxy_protocol: str
    enforces: bool
    inside: tuple[IPNetwork, ...] = ()
    """The ranges that the settings name as the cluster's, pods' included."""
    has_own_keys: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            networks(values.get("load-balancer")),
            values.get("proxy-protocol", "off"),
            values.get("mode") != "audit",
            networks(values.get("inside")) + networks(values.get("pod-cidr")),
            bool(values.get("ticket-key")),
        )

    @property
    def sources(self) -> object:
        """All that decides under which address a connection is judged."""
        return self.balancers, self.proxy_protocol

    def is_balancer(self, address: IPAddress) -> bool:
        return any(address in network for network in self.balancers)

    def is_inside(self, address: IPAddress) -> bool:
        return any(address in network for network in self.inside)


def networks(value: object) -> tuple[IPNetwork, ...]:
    """The ranges in a key's value, which may be absent, one range, a list or `none`."""
    try:
        return tuple(options.parse_cidr(text) for text in texts(value or []) if text != "none")
    except ValueError as error:
        raise SettingError(f"{FILE}: {error}") from None


def addresses(value: object) -> list[IPAddress]:
    """The addresses in a key's value, which may be absent, one address or a list."""
    try:
        return [options.IP(text) for text in texts(value or [])]
    except click.BadParameter as error:
        raise SettingError(f"{FILE}: {error.message}") from None


def changes(
    current: Mapping[str, Any], balancers: object, proxy_protocol: str | None, mode: str | None
) -> dict[str, object]:
    """The keys to set. What is neither asked for nor set yet starts so as to turn nobody away."""
    first_protocol = "off" if texts(balancers) == ["none"] else "optional"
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
    """Raise SettingError for settings with which the gate would not start.

    A running gate outlives a reload with bad settings, but not the next boot.
    """
    try:
        settings = Settings(
            node_ips=tuple(addresses(values.get("node-ip"))),
            api_server=DEFAULT_ADDRESS,
            state_dir=Path(options.STATE_DIR),
            mode=Mode(values["mode"]),
            balancers=Balancers(
                networks(values["load-balancer"]), ProxyProtocol(values["proxy-protocol"])
            ),
        )
        bypassed = click.BOOL(str(values.get("cluster-bypasses-balancer", False)))
    except (ValueError, click.BadParameter) as error:
        raise SettingError(f"the gate's settings in {FILE}: {error}") from None
    check(settings, balancer_named=True, cluster_bypasses_balancer=bypassed)


def texts(value: object) -> list[str]:
    """A repeatable key's values, whether it holds one or a list."""
    return [str(item).strip() for item in (value if isinstance(value, list) else [value])]
