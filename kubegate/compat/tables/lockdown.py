"""Old names of lockdown and repoint."""

MODULES: dict[str, list[str]] = {
    "cli.lockdown.order": ["cli.lockdown.request"],
    "gateway.lockdown.keeper": ["gateway.lockdown.daemon"],
    "proxy.repoint.proof": ["proxy.repoint.probe"],
}

NAMES: dict[str, str] = {
    "cli.lockdown.order:Order": "cli.lockdown.request:LockdownRequest",
    "cli.lockdown.order:order_of": "cli.lockdown.request:request_from_flags",
    "gateway.lockdown.keeper:Keeper": "gateway.lockdown.daemon:LockdownDaemon",
    "gateway.lockdown.nft:Control": "gateway.lockdown.nft:TableControl",
    "gateway.lockdown.plan:HostPolicy": "gateway.lockdown.plan:DefaultDeny",
    "gateway.lockdown.plan:Opening": "gateway.lockdown.plan:AllowRule",
    "gateway.lockdown.plan:Port": "gateway.lockdown.plan:PortRange",
    "gateway.lockdown.plan:Role": "gateway.lockdown.plan:NodeRole",
    "gateway.lockdown.plan:Settings": "gateway.lockdown.plan:LockdownSettings",
    "gateway.lockdown.plan:Source": "gateway.lockdown.plan:AllowedSource",
    "gateway.lockdown.plan:guarded": "gateway.lockdown.plan:guarded_ports",
    "gateway.lockdown.plan:openings": "gateway.lockdown.plan:allow_rules",
    "proxy.repoint.decision:Decision": "proxy.repoint.decision:MoveDecision",
    "proxy.repoint.decision:Outcome": "proxy.repoint.decision:RoundOutcome",
    "proxy.repoint.decision:Situation": "proxy.repoint.decision:KubeletState",
    "proxy.repoint.edit:Endpoint": "proxy.repoint.edit:ServerConfig",
    "proxy.repoint.proof:Proofs": "proxy.repoint.probe:PathProbe",
    "proxy.repoint.repointer:Result": "proxy.repoint.repointer:RoundResult",
    "proxy.repoint.repointer:SECOND_LOOK": "proxy.repoint.repointer:RECHECK_DELAY",
    "proxy.repoint.repointer:Settings": "proxy.repoint.repointer:RepointSettings",
}

MEMBERS: dict[str, dict[str, str]] = {}

ARGUMENTS: dict[str, dict[str, str | None]] = {
    "proxy.repoint.decision:decide": {"situation": "state"},
}

CALLS: dict[str, str] = {}
