"""Old names of what the daemons share, the admin app and the demo."""

MODULES: dict[str, list[str]] = {
    "kubegate.wire.lobby": ["kubegate.wire.pending"],
    "kubegate.wire.connect": ["kubegate.wire.http_connect"],
    "kubegate.cluster.watch": ["kubegate.cluster.informer"],
    "kubegate.cluster.survey": ["kubegate.cluster.topology_sync"],
    "kubegate.cluster.overdue": ["kubegate.cluster.late_readyz"],
    "kubegate.runtime.words": ["kubegate.runtime.text"],
    "admin.words": ["admin.formatting"],
    "demo.janitor": ["demo.cleanup"],
    "demo.story": ["demo.walkthrough"],
    "demo.traffic": ["demo.polling_client"],
}

NAMES: dict[str, str] = {
    "cli.config:blame": "cli.config:bad_value_message",
    "admin.words:duration": "kubegate.runtime.durations:readable_duration",
    "admin.server:BIND_RETRY_SECONDS": "kubegate.wire.binding:RETRY_SECONDS",
    "kubegate.wire.lobby:Lobby": "kubegate.wire.pending:PendingLimiter",
    "kubegate.wire.lobby:party_of": "kubegate.wire.pending:source_key",
    "kubegate.wire.lobby:Guest": "kubegate.wire.pending:Evictable",
    "kubegate.wire.certificates:Material": "kubegate.wire.certificates:TlsBundle",
    "kubegate.cluster.watch:Mirror": "kubegate.cluster.informer:Informer",
    "kubegate.cluster.survey:Survey": "kubegate.cluster.topology_sync:TopologySync",
    "kubegate.cluster.overdue:OverdueWatch": "kubegate.cluster.late_readyz:LateReadyzDetector",
    "kubegate.cluster.kubeconfig:Source": "kubegate.cluster.kubeconfig:DataOrPath",
    "kubegate.cluster.events:Event": "kubegate.cluster.events:WatchEvent",
    "kubegate.cluster.connect:require_material": "kubegate.cluster.connect:require_bundle",
    "kubegate.runtime.tasks:at_work": "kubegate.runtime.tasks:running_greenlets",
    "kubegate.runtime.words:some": "kubegate.runtime.text:short_list",
    "kubegate.runtime.status:Certificate": "kubegate.runtime.status:CertificateInfo",
    "kubegate.runtime.daemon:COLLECT_EVERY": "kubegate.runtime.memory:COLLECT_EVERY",
    "admin.report:Source": "admin.report:DaemonView",
    "admin.history:Drawing": "admin.history:Plot",
    "demo.story:Story": "demo.walkthrough:Walkthrough",
    "demo.story:StepError": "demo.walkthrough:DemoError",
    "demo.traffic:Traffic": "demo.polling_client:PollingClient",
    "demo.traffic:Outcome": "demo.polling_client:RequestResult",
    "demo.store:Change": "demo.store:StoreEvent",
    "demo.serving:Request": "demo.serving:RequestHandler",
    "demo.daemon:Daemon": "demo.daemon:DaemonProcess",
    "kubegate.runtime.log:Summary": "kubegate.runtime.log:RateLimited",
}

MEMBERS: dict[str, dict[str, str]] = {
    "agent.settings:Settings": {"grace": "drain_timeout", "silence": "silence_timeout"},
    "gateway.tunnel.settings:Settings": {"grace": "drain_timeout", "silence": "silence_timeout"},
    "kubegate.wire.pending:PendingLimiter": {"seat": "slot"},
    "kubegate.cluster.identity:Credentials": {
        "material": "bundle",
        "client_material": "client_bundle",
    },
    "demo.balancer:Balancer": {"entrance": "address_for"},
    "demo.workspace:Workspace": {"janitor_pipe": "cleanup_pipe"},
}

ARGUMENTS: dict[str, dict[str, str | None]] = {
    "kubegate.wire.pending:PendingLimiter": {"per_party": "per_source"},
    "kubegate.wire.pending:PendingLimiter.slot": {"party": "source"},
    "kubegate.wire.certificates:server_context": {"material": "bundle"},
    "kubegate.wire.certificates:client_context": {"material": "bundle"},
    "kubegate.cluster.connect:connect_named": {"material": "bundle"},
    "kubegate.cluster.late_readyz:LateReadyzDetector.expecting_answer": {"patience": "timeout"},
    "admin.app:create_app": {"source": "daemon"},
    "admin.metrics:with_common_metrics": {"source": "daemon"},
    "admin.report:report": {"source": "daemon"},
    "admin.page:render": {"drawings": "plots"},
}

CALLS: dict[str, str] = {}
