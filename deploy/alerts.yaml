# Prometheus alert rules, for scrape-cluster.yaml and for scrape.yaml. They need an `instance` label
# that differs between daemons. What all nodes would say at once is counted, and raises one alert.
groups:
  - name: kubegate
    rules:
      # Only scrape-cluster.yaml gives these series. The alerts for its consequences yield to it.
      - record: kubegate:control_plane_broken
        expr: >
          group without (instance, kubegate_control_plane, daemon, check) (
          label_replace(up{kubegate_control_plane!=""} == 0,
          "node", "$1", "kubegate_control_plane", "(.*)")
          or kubegate_up{daemon=~"gate|tunnel"} == 0
          or kubegate_check_ok{daemon=~"gate|tunnel", node!=""} == 0)
      - alert: KubeGateControlPlaneBroken
        expr: kubegate:control_plane_broken
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gate, the tunnel or the API server on {{ $labels.node }} is down or not ready."
          action: Run `kubegate status --cluster`, which names the part and the cure.
      - alert: KubeGateDown
        expr: >
          (up == 0) * on (job, instance) group_left (daemon)
          max by (job, instance, daemon) (last_over_time(kubegate_build_info[1d]))
          or (kubegate_up{daemon!="agent"} == 0 unless on (job, node) kubegate:control_plane_broken)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} at {{ $labels.instance }} does not answer."
          action: Run `kubegate status` on that host, and read the unit's journal.
      - alert: KubeGateNotReady
        expr: >
          kubegate_check_ok{check!~"link|control-plane|kubelet-path"} == 0
          unless on (job, node) kubegate:control_plane_broken
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} at {{ $labels.instance }} fails its {{ $labels.check }} check."
          action: Run `kubegate doctor` on that host.
      - alert: KubeGateNodesCutOff
        expr: >
          count without (instance, node)
          (kubegate_check_ok{check=~"link|control-plane|kubelet-path"} == 0
          unless on (job, node) kubegate:control_plane_broken)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} fails its {{ $labels.check }} check on {{ $value }} of the nodes."
          action: &which Run `kubegate status --cluster`, which names the nodes and the cause.
      - alert: KubeGateScrapeIncomplete
        expr: >
          sum without (instance, result) (kubegate_scrape_nodes{result="failed"}) > 0
          unless on (job) kubegate:control_plane_broken
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some linked nodes give no metrics in time, so their alerts cannot fire."
          action: Raise `scrape_timeout`, and look for overloaded nodes or control planes.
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
          reason=~"expired|not_yet_valid|wrong_cluster|wrong_source|wrong_client_key|key_limit|revoked"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gate at {{ $labels.instance }} keeps refusing a ticket as {{ $labels.reason }}."
          action: Its log names the subject and the source.
      - alert: KubeGateIssuerFailing
        expr: max without (instance, node) (kubegate_gate_issuers_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A gate cannot fetch the keys of {{ $value }} of the trusted issuers."
          action: Their tokens stop working when the keys rotate. The gate's page gives the cause.
      - alert: KubeGateProbeDegraded
        expr: >
          kubegate_gate_probe_method{method!="credential"} == 1
          unless on (job, node) kubegate:control_plane_broken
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
      - alert: KubeGateModesDiffer
        expr: >
          min without (instance, node) (kubegate_gate_enforcing)
          < max without (instance, node) (kubegate_gate_enforcing)
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "Some gates enforce and others let everyone in, so a client needs no ticket."
          action: Run `kubegate status --cluster`, and set `mode` to `enforce` where it names.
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
        # A node that only some tunnels lack is KubeGateAgentMissesTunnel's.
        expr: >
          count without (node) (
          (count without (instance) (kubegate_scrape_agent_missing)
          == on (job) group_left count by (job) (kubegate_scrape_nodes{result="collected"}))
          unless on (job, node) kubegate:control_plane_broken)
          or (max without (instance, node) (kubegate_tunnel_nodes_without_agent) > 0
          unless on (job) up{kubegate_control_plane!=""})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The tunnels cannot reach {{ $value }} of the nodes."
          action: *which
      - alert: KubeGateNoAgents
        expr: >
          kubegate_tunnel_links == 0 and kubegate_tunnel_nodes > 0
          unless on (job, node) kubegate:control_plane_broken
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
          unless on (job, node) kubegate:control_plane_broken
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the dials at {{ $labels.instance }} fail."
          action: The tunnel's page gives the latest failures and their causes.
      - alert: KubeGateAgentMissesTunnel
        expr: >
          count without (instance, node) (kubegate_agent_tunnels_missing > 0)
          unless on (job) (kubegate:control_plane_broken or kubegate_tunnel_links == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $value }} of the nodes has no link to one of the tunnels."
          action: Run `kubegate status --cluster`. If that control plane is gone for good, delete its Node.

  - name: kubegate-proxy
    rules:
      - alert: KubeGateProxyHasNoSpare
        expr: >
          count without (instance, node) (kubegate_proxy_control_planes_serving < 2
          and kubegate_proxy_control_planes_serving < kubegate_proxy_control_planes)
          unless on (job) kubegate:control_plane_broken
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The proxy on {{ $value }} of the nodes is down to one control plane, or none."
          action: *which
      - alert: KubeGateProxyFailsClients
        expr: >
          count without (instance, node) (sum without (outcome)
          (rate(kubegate_proxy_clients_total{outcome=~"unreachable|timeout|overloaded"}[5m])) > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The proxy on {{ $value }} of the nodes keeps finding no API server for its clients."
          action: *which
