# Prometheus alert rules. They need an `instance` label that differs between hosts; see scrape.yaml.
groups:
  - name: kubegate
    rules:
      - alert: KubeGateDown
        expr: >
          (up == 0) * on (job, instance) group_left (daemon)
          max by (job, instance, daemon) (last_over_time(kubegate_build_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} at {{ $labels.instance }} does not answer."
          action: Run `kubegate status` on that host, and read the unit's journal.
      - alert: KubeGateNotReady
        expr: kubegate_check_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} at {{ $labels.instance }} fails its {{ $labels.check }} check."
          action: Run `kubegate doctor` on that host.
      - alert: KubeGateRestarting
        expr: changes(kubegate_process_start_time_seconds{process="main"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting."
          action: Read the unit's journal.
      - alert: KubeGateDescriptorsLow
        expr: kubegate_process_open_fds / kubegate_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} holds {{ $value | humanizePercentage }} of its descriptors."
          action: Raise LimitNOFILE in its unit.
      - alert: KubeGateLogDropped
        expr: increase(kubegate_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.daemon }} at {{ $labels.instance }} drops log lines."
          action: Check journald and its disk on that host.
      - alert: KubeGateStalled
        expr: kubegate_stalled_calls > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} call of the {{ $labels.daemon }} at {{ $labels.instance }} hangs."
          action: Run `kubegate status` on that host, which names the file or the host name.
      - alert: KubeGateCertificateExpiresSoon
        # A kubelet renews by 90% of a certificate's life, so a short one is no trouble before that.
        expr: >
          kubegate_certificate_expiry_timestamp_seconds - time() < 14 * 86400 >= 2 * 86400
          < 0.08 * kubegate_certificate_lifetime_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate at {{ $labels.instance }} expires within 14 days."
          action: &renew Renew it; the daemon reads the new file without a restart.
      - alert: KubeGateCertificateExpiring
        expr: >
          kubegate_certificate_expiry_timestamp_seconds - time() < 2 * 86400
          < 0.08 * kubegate_certificate_lifetime_seconds
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.certificate }} certificate at {{ $labels.instance }} has less than 2 days left."
          action: *renew

  - name: kubegate-gate
    rules:
      - alert: KubeGateTicketExpiresSoon
        expr: kubegate_gate_tickets_expiring > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A ticket in use at {{ $labels.instance }} expires soon."
          action: The gate's page names its subject. Issue a new one with `kubegate ticket issue`.
      - alert: KubeGateSignedTicketsRefused
        # Only a trusted key's tickets get these reasons, so no scanner can raise this alert.
        expr: >
          sum without (path, verdict) (rate(kubegate_gate_connections_total{verdict="refused",
          reason=~"expired|not_yet_valid|wrong_cluster|wrong_source|key_limit|revoked"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} keeps refusing a ticket as {{ $labels.reason }}."
          action: Its log names the subject and the source.
      - alert: KubeGateProbeDegraded
        expr: kubegate_gate_probe_method{method!="credential"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} has fallen back to {{ $labels.method }} readiness checks."
          action: The API server does not accept the gate's credential. Run `kubegate doctor` there.
      - alert: KubeGateNotEnforcing
        expr: kubegate_gate_enforcing == 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} has let everyone in for a day."
          action: Read the audit list on its page, then set `mode` to `enforce`.
      - alert: KubeGateFlooded
        expr: >-
          rate(kubegate_gate_evictions_total[5m]) > 1
          or sum without (path, verdict, reason)
          (rate(kubegate_gate_connections_total{reason="throttled"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} is shedding connections that prove nothing."
          action: Its log names the sources. Narrow `--source-cidr`, or filter them at the balancer.
      - alert: KubeGateWorkersCrashing
        expr: increase(kubegate_gate_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} keeps replacing its workers."
          action: Read its journal, and look for the kernel's OOM killer.

  - name: kubegate-tunnel
    rules:
      - alert: KubeGateNodesWithoutAgent
        expr: kubegate_tunnel_nodes_without_agent > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The tunnel at {{ $labels.instance }} cannot reach {{ $value }} of the nodes."
          action: Its page lists them first. Run `kubegate doctor` on one of them.
      - alert: KubeGateNoAgents
        expr: kubegate_tunnel_links == 0 and kubegate_tunnel_nodes > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No agent is linked to the tunnel at {{ $labels.instance }}, so webhooks and logs fail there."
          action: Check that nodes can reach its port, 8180.
      - alert: KubeGateDialsFailing
        # A target that does not listen is the workload's fault, and an abandoned dial the caller's.
        expr: >
          sum without (mode, route, result)
          (rate(kubegate_tunnel_dials_total{result!~"ok|not_listening|abandoned"}[5m]))
          / sum without (mode, route, result) (rate(kubegate_tunnel_dials_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the dials at {{ $labels.instance }} fail."
          action: The tunnel's page gives the latest failures and their causes.
      - alert: KubeGateAgentMissesTunnel
        expr: kubegate_agent_tunnels_missing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} has no link to {{ $value }} of the tunnels."
          action: Its page says which, and why. If that control plane is gone for good, delete its Node.

  - name: kubegate-proxy
    rules:
      - alert: KubeGateProxyHasNoSpare
        expr: >
          kubegate_proxy_control_planes_serving < 2
          and kubegate_proxy_control_planes_serving < kubegate_proxy_control_planes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The proxy at {{ $labels.instance }} is down to {{ $value }} of its control planes."
          action: Its page gives each control plane's state and the cause.
      - alert: KubeGateProxyFailsClients
        expr: >
          sum without (outcome)
          (rate(kubegate_proxy_clients_total{outcome=~"unreachable|timeout|overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The proxy at {{ $labels.instance }} keeps finding no API server for its clients."
          action: Run `kubegate doctor` on that node.
