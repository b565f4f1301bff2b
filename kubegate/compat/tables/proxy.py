"""Old names of the proxy."""

_ADAPTERS = "kubegate.compat.adapters.proxy"

MODULES: dict[str, list[str]] = {
    "proxy.contact": ["proxy.monitor"],
    "proxy.opening": ["proxy.hedge"],
    "proxy.passport": ["proxy.credentials"],
}

NAMES: dict[str, str] = {
    "proxy.backend:Path": "proxy.backend:BackendPath",
    "proxy.bare:Learn": "proxy.bare:OnMembers",
    "proxy.bare:SHOWN_CHECKS": "kubegate.cluster.readyz:SHOWN_CHECKS",
    "proxy.choice:UNREADY_GRACE": f"{_ADAPTERS}:UNREADY_GRACE",
    "proxy.choice:doubted": "proxy.choice:is_suspect",
    "proxy.choice:leaves_at": f"{_ADAPTERS}:leaves_at",
    "proxy.choice:should_leave": f"{_ADAPTERS}:should_leave",
    "proxy.choice:witness_from": f"{_ADAPTERS}:witness_from",
    "proxy.clients:Clients": "proxy.clients:ClientTable",
    "proxy.contact:Contact": "proxy.monitor:BackendMonitor",
    "proxy.gate:GREETING_TIMEOUT": "proxy.gate:HELLO_TIMEOUT",
    "proxy.gate:PACE": "proxy.gate:KEEPALIVE",
    "proxy.health:FORGIVEN_AFTER": "proxy.health:FAILURE_MEMORY",
    "proxy.health:SLOWNESS_KEPT": "proxy.health:ROUND_TRIP_DECAY",
    "proxy.health:State": "proxy.health:BackendState",
    "proxy.metrics:Metrics": "proxy.metrics:ProxyCollector",
    "proxy.opening:HEAD_START": "proxy.hedge:HEDGE_DELAY",
    "proxy.opening:OPENING_TIMEOUT": "proxy.hedge:CONNECT_TIMEOUT",
    "proxy.opening:Opening": "proxy.hedge:HedgedConnect",
    "proxy.opening:Owner": "proxy.hedge:ConnectOwner",
    "proxy.passport:Passport": "proxy.credentials:ProxyCredentials",
    "proxy.pool:Pool": "proxy.pool:BackendPool",
    "proxy.settings:Settings": "proxy.settings:ProxySettings",
}

MEMBERS: dict[str, dict[str, str]] = {
    "proxy.backend:Backend": {
        "awaiting": "pending",
        "contacted": "set_path",
        "ensure_not_ourselves": f"{_ADAPTERS}:ensure_not_ourselves",
        "open_at_once": "open_nowait",
        "pause": "sleep",
        "plain": "tcp_path",
        "prompt": "probe_now",
        "rouse": "wake_if_idle",
    },
    "proxy.backend:BackendPath": {"retire": "detach", "retired": "detached"},
    "proxy.clients:ClientTable": {
        "look_again": "sweep_soon",
        "opening_ended": "connect_ended",
        "passed": "retries",
    },
    "proxy.credentials:ProxyCredentials": {"credentials": "node"},
    "proxy.gate:GateSession": {"fleet": "fleet_size"},
    "proxy.health:Health": {
        "distrust": "count_failure",
        "patience": "probe_timeout",
        "slowness": "round_trip",
        "turned_at": "flipped_at",
        "vouched_at": "probed_at",
    },
    "proxy.hedge:ConnectOwner": {"opening_ended": "connect_ended"},
    "proxy.hedge:HedgedConnect": {"lose": "attempt_closed", "settle": "commit"},
    "proxy.monitor:BackendMonitor": {"renew": "reconnect"},
}

ARGUMENTS: dict[str, dict[str, str | None]] = {
    "proxy.bare:BareSession": {"learn": "on_members"},
    "proxy.bare:BareSession.run": {"carry_on": "keep_going"},
    "proxy.gate:GateSession": {"learn": "on_members"},
    "proxy.gate:GateSession.run": {"carry_on": "keep_going"},
    "proxy.monitor:BackendMonitor": {"learn": "on_members", "passport": "credentials"},
    "proxy.pool:BackendPool": {"passport": "credentials"},
}

CALLS: dict[str, str] = {"proxy.hedge:HedgedConnect": f"{_ADAPTERS}:make_hedged_connect"}
