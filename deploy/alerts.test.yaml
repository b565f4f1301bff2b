# For `promtool test rules`. In each case the instance "bad" must fire or be counted, and no other may.
rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - name: KubeGateDown
    interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="k"}', values: '1 1 0x10'}
      - {series: 'up{instance="good",job="k"}', values: '1x12'}
      - {series: 'kubegate_build_info{instance="bad",job="k",daemon="gate"}', values: '1 1 stale'}
      - {series: 'kubegate_build_info{instance="good",job="k",daemon="gate"}', values: '1x12'}
      - {series: 'up{instance="never ran",job="k"}', values: '0x12'}
    alert_rule_test:
      - alertname: KubeGateDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, job: k, daemon: gate, severity: critical}
            exp_annotations:
              summary: The gate at bad does not answer.
              action: Run `kubegate status` on that host, and read the unit's journal.
  - name: KubeGateNotReady
    interval: 1m
    input_series:
      - {series: 'kubegate_check_ok{instance="bad",daemon="agent",check="certificate"}', values: '0x10'}
      - {series: 'kubegate_check_ok{instance="good",daemon="agent",check="certificate"}', values: '1x7 0 0 0'}
    alert_rule_test:
      - alertname: KubeGateNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, daemon: agent, check: certificate, severity: critical}
            exp_annotations:
              summary: The agent at bad fails its certificate check.
              action: Run `kubegate doctor` on that host.
  - name: KubeGateRestarting
    interval: 1m
    input_series:
      - {series: 'kubegate_process_start_time_seconds{instance="bad",process="main"}', values: '0+60x10'}
      - {series: 'kubegate_process_start_time_seconds{instance="good",process="main"}', values: '0x5 300x5'}
      - {series: 'kubegate_process_start_time_seconds{instance="good",process="worker2"}', values: '0+60x10'}
    alert_rule_test:
      - alertname: KubeGateRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, process: main, severity: warning}
            exp_annotations:
              summary: The daemon at bad keeps restarting.
              action: Read the unit's journal.
  - name: KubeGateDescriptorsLow
    interval: 1m
    input_series:
      - {series: 'kubegate_process_open_fds{instance="bad"}', values: '900x10'}
      - {series: 'kubegate_process_open_fds{instance="good"}', values: '700x10'}
      - {series: 'kubegate_process_max_fds{instance="bad"}', values: '1000x10'}
      - {series: 'kubegate_process_max_fds{instance="good"}', values: '1000x10'}
    alert_rule_test:
      - alertname: KubeGateDescriptorsLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon at bad holds 90% of its descriptors.
              action: Raise LimitNOFILE in its unit.
  - name: KubeGateLogDropped
    interval: 1m
    input_series:
      - {series: 'kubegate_log_lines_dropped_total{instance="bad",daemon="gate"}', values: '0x15 40x5'}
      - {series: 'kubegate_log_lines_dropped_total{instance="good",daemon="gate"}', values: '0 40x20'}
    alert_rule_test:
      - alertname: KubeGateLogDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, daemon: gate, severity: warning}
            exp_annotations:
              summary: The gate at bad drops log lines.
              action: Check journald and its disk on that host.
  - name: KubeGateStalled
    interval: 1m
    input_series:
      - {series: 'kubegate_stalled_calls{instance="bad",daemon="proxy",kind="disk"}', values: '1x10'}
      - {series: 'kubegate_stalled_calls{instance="good",daemon="proxy",kind="disk"}', values: '0x7 1 1 1'}
    alert_rule_test:
      - alertname: KubeGateStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, daemon: proxy, kind: disk, severity: warning}
            exp_annotations:
              summary: A disk call of the proxy at bad hangs.
              action: Run `kubegate status` on that host, which names the file or the host name.
  - name: KubeGateCertificateExpiresSoon
    interval: 1m
    input_series:
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="bad",certificate="client"}', values: '864000x20'}
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="good",certificate="client"}', values: '1296000x20'}
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="short",certificate="client"}', values: '864000x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="bad",certificate="client"}', values: '31536000x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="good",certificate="client"}', values: '31536000x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="short",certificate="client"}', values: '2592000x20'}
    alert_rule_test:
      - alertname: KubeGateCertificateExpiresSoon
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, certificate: client, severity: warning}
            exp_annotations:
              summary: The client certificate at bad expires within 14 days.
              action: Renew it; the daemon reads the new file without a restart.
  - name: KubeGateCertificateExpiring
    interval: 1m
    input_series:
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="bad",certificate="serving"}', values: '600x20'}
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="good",certificate="serving"}', values: '259200x20'}
      - {series: 'kubegate_certificate_expiry_timestamp_seconds{instance="short",certificate="serving"}', values: '43200x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="bad",certificate="serving"}', values: '31536000x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="good",certificate="serving"}', values: '31536000x20'}
      - {series: 'kubegate_certificate_lifetime_seconds{instance="short",certificate="serving"}', values: '86400x20'}
    alert_rule_test:
      - alertname: KubeGateCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, certificate: serving, severity: critical}
            exp_annotations:
              summary: The serving certificate at bad has less than 2 days left.
              action: Renew it; the daemon reads the new file without a restart.
  - name: KubeGateTicketExpiresSoon
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_tickets_expiring{instance="bad"}', values: '1x20'}
      - {series: 'kubegate_gate_tickets_expiring{instance="good"}', values: '0x20'}
    alert_rule_test:
      - alertname: KubeGateTicketExpiresSoon
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A ticket in use at bad expires soon.
              action: The gate's page names its subject. Issue a new one with `kubegate ticket issue`.
  - name: KubeGateSignedTicketsRefused
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_connections_total{instance="bad",path="door",verdict="refused",reason="expired"}', values: '0+5x20'}
      - {series: 'kubegate_gate_connections_total{instance="good",path="door",verdict="refused",reason="expired"}', values: '0 1x20'}
      - {series: 'kubegate_gate_connections_total{instance="scanned",path="door",verdict="refused",reason="no_ticket"}', values: '0+900x20'}
    alert_rule_test:
      - alertname: KubeGateSignedTicketsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, reason: expired, severity: warning}
            exp_annotations:
              summary: The gate at bad keeps refusing a ticket as expired.
              action: Its log names the subject and the source.
  - name: KubeGateIssuerFailing
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_issuers_failing{job="bad",instance="a"}', values: '1x20'}
      - {series: 'kubegate_gate_issuers_failing{job="bad",instance="b"}', values: '1x20'}
      - {series: 'kubegate_gate_issuers_failing{job="good",instance="a"}', values: '0x15 1x5'}
    alert_rule_test:
      - alertname: KubeGateIssuerFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations:
              summary: A gate cannot fetch the keys of 1 of the trusted issuers.
              action: Their tokens stop working when the keys rotate. The gate's page gives the cause.
  - name: KubeGateProbeDegraded
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_probe_method{instance="bad",method="tcp"}', values: '1x15'}
      - {series: 'kubegate_gate_probe_method{instance="good",method="tcp"}', values: '0x15'}
      - {series: 'kubegate_gate_probe_method{instance="bad",method="credential"}', values: '0x15'}
      - {series: 'kubegate_gate_probe_method{instance="good",method="credential"}', values: '1x15'}
    alert_rule_test:
      - alertname: KubeGateProbeDegraded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, method: tcp, severity: warning}
            exp_annotations:
              summary: The gate at bad has fallen back to tcp readiness checks.
              action: The API server does not accept the gate's credential. Run `kubegate doctor` there.
  - name: KubeGateNotEnforcing
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_enforcing{instance="bad"}', values: '0x1500'}
      - {series: 'kubegate_gate_enforcing{instance="good"}', values: '0x600 1x900'}
    alert_rule_test:
      - alertname: KubeGateNotEnforcing
        eval_time: 25h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The gate at bad has let everyone in for a day.
              action: Read the audit list on its page, then set `mode` to `enforce`.
  - name: KubeGateFlooded
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_evictions_total{instance="bad"}', values: '0+600x20'}
      - {series: 'kubegate_gate_evictions_total{instance="good"}', values: '0+6x20'}
      - {series: 'kubegate_gate_connections_total{instance="busy",reason="throttled"}', values: '0+600x20'}
      - {series: 'kubegate_gate_connections_total{instance="good",reason="ticket"}', values: '0+600x20'}
    alert_rule_test:
      - alertname: KubeGateFlooded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The gate at bad is shedding connections that prove nothing.
              action: Its log names the sources. Narrow `--source-cidr`, or filter them at the balancer.
          - exp_labels: {instance: busy, severity: warning}
            exp_annotations:
              summary: The gate at busy is shedding connections that prove nothing.
              action: Its log names the sources. Narrow `--source-cidr`, or filter them at the balancer.
  - name: KubeGateWorkersCrashing
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_worker_restarts_total{instance="bad"}', values: '0+1x30'}
      - {series: 'kubegate_gate_worker_restarts_total{instance="good"}', values: '0x15 1x15'}
    alert_rule_test:
      - alertname: KubeGateWorkersCrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The gate at bad keeps replacing its workers.
              action: Read its journal, and look for the kernel's OOM killer.
  - name: KubeGateNodesWithoutAgent
    interval: 1m
    input_series:
      - {series: 'kubegate_tunnel_nodes_without_agent{instance="bad"}', values: '2x15'}
      - {series: 'kubegate_tunnel_nodes_without_agent{instance="good"}', values: '0x10 1x5'}
    alert_rule_test:
      - alertname: KubeGateNodesWithoutAgent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The tunnels cannot reach 2 of the nodes.
              action: Run `kubegate status --cluster`, which names the nodes and the cause.
  - name: KubeGateNoAgents
    interval: 1m
    input_series:
      - {series: 'kubegate_tunnel_links{instance="bad"}', values: '0x5'}
      - {series: 'kubegate_tunnel_links{instance="good"}', values: '0x5'}
      - {series: 'kubegate_tunnel_nodes{instance="bad"}', values: '5x5'}
      - {series: 'kubegate_tunnel_nodes{instance="good"}', values: '0x5'}
    alert_rule_test:
      - alertname: KubeGateNoAgents
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: No agent is linked to the tunnel at bad, so webhooks and logs fail there.
              action: Check that nodes can reach its port, 8180.
  - name: KubeGateDialsFailing
    interval: 1m
    input_series:
      - {series: 'kubegate_tunnel_dials_total{instance="bad",result="ok"}', values: '0+30x20'}
      - {series: 'kubegate_tunnel_dials_total{instance="good",result="ok"}', values: '0+30x20'}
      - {series: 'kubegate_tunnel_dials_total{instance="bad",result="no_agent"}', values: '0+10x20'}
      - {series: 'kubegate_tunnel_dials_total{instance="good",result="no_agent"}', values: '0+1x20'}
      - {series: 'kubegate_tunnel_dials_total{instance="bad",result="not_listening"}', values: '0x20'}
      - {series: 'kubegate_tunnel_dials_total{instance="good",result="not_listening"}', values: '0+30x20'}
    alert_rule_test:
      - alertname: KubeGateDialsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: 25% of the dials at bad fail.
              action: The tunnel's page gives the latest failures and their causes.
  - name: KubeGateAgentMissesTunnel
    interval: 1m
    input_series:
      - {series: 'kubegate_agent_tunnels_missing{instance="bad"}', values: '1x20'}
      - {series: 'kubegate_agent_tunnels_missing{instance="bad too"}', values: '1x20'}
      - {series: 'kubegate_agent_tunnels_missing{instance="good"}', values: '0x20'}
    alert_rule_test:
      - alertname: KubeGateAgentMissesTunnel
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The agent on 2 of the nodes has no link to one of the tunnels.
              action: Run `kubegate status --cluster`. If that control plane is gone for good, delete its Node.
  - name: KubeGateProxyHasNoSpare
    interval: 1m
    input_series:
      - {series: 'kubegate_proxy_control_planes_serving{instance="bad"}', values: '1x10'}
      - {series: 'kubegate_proxy_control_planes_serving{instance="good"}', values: '1x10'}
      - {series: 'kubegate_proxy_control_planes{instance="bad"}', values: '3x10'}
      - {series: 'kubegate_proxy_control_planes{instance="good"}', values: '1x10'}
    alert_rule_test:
      - alertname: KubeGateProxyHasNoSpare
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The proxy on 1 of the nodes is down to one control plane, or none.
              action: Run `kubegate status --cluster`, which names the nodes and the cause.
  - name: KubeGateProxyFailsClients
    interval: 1m
    input_series:
      - {series: 'kubegate_proxy_clients_total{instance="bad",outcome="unreachable"}', values: '0+3x20'}
      - {series: 'kubegate_proxy_clients_total{instance="good",outcome="unreachable"}', values: '0 3x20'}
      - {series: 'kubegate_proxy_clients_total{instance="bad",outcome="abandoned"}', values: '0x20'}
      - {series: 'kubegate_proxy_clients_total{instance="good",outcome="abandoned"}', values: '0+3x20'}
    alert_rule_test:
      - alertname: KubeGateProxyFailsClients
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The proxy on 1 of the nodes keeps finding no API server for its clients.
              action: Run `kubegate status --cluster`, which names the nodes and the cause.
  - name: KubeGateNodesCutOff
    interval: 1m
    input_series:
      - {series: 'kubegate_check_ok{instance="bad",daemon="agent",check="link"}', values: '0x10'}
      - {series: 'kubegate_check_ok{instance="bad too",daemon="agent",check="link"}', values: '0x10'}
      - {series: 'kubegate_check_ok{instance="good",daemon="agent",check="link"}', values: '1x10'}
    alert_rule_test:
      - {alertname: KubeGateNotReady, eval_time: 10m}
      - alertname: KubeGateNodesCutOff
        eval_time: 10m
        exp_alerts:
          - exp_labels: {daemon: agent, check: link, severity: critical}
            exp_annotations:
              summary: The agent fails its link check on 2 of the nodes.
              action: Run `kubegate status --cluster`, which names the nodes and the cause.
  - name: KubeGateModesDiffer
    interval: 1m
    input_series:
      - {series: 'kubegate_gate_enforcing{job="bad",instance="a"}', values: '0x40'}
      - {series: 'kubegate_gate_enforcing{job="bad",instance="b"}', values: '1x40'}
      - {series: 'kubegate_gate_enforcing{job="good",instance="a"}', values: '0x40'}
      - {series: 'kubegate_gate_enforcing{job="good",instance="b"}', values: '0x40'}
    alert_rule_test:
      - alertname: KubeGateModesDiffer
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations:
              summary: Some gates enforce and others let everyone in, so a client needs no ticket.
              action: Run `kubegate status --cluster`, and set `mode` to `enforce` where it names.
  - name: KubeGateScrapeIncomplete
    interval: 1m
    input_series:
      - {series: 'kubegate_scrape_nodes{job="bad",instance="cp1",result="failed"}', values: '3x20'}
      - {series: 'kubegate_scrape_nodes{job="good",instance="cp1",result="failed"}', values: '0x20'}
    alert_rule_test:
      - alertname: KubeGateScrapeIncomplete
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations:
              summary: Some linked nodes give no metrics in time, so their alerts cannot fire.
              action: Raise `scrape_timeout`, and look for overloaded nodes or control planes.
  - name: A control plane without power raises one alert, and hides no dead daemon of a worker
    interval: 1m
    input_series:
      - {series: 'up{job="k",instance="cp1",kubegate_control_plane="cp1"}', values: '1x50'}
      - {series: 'up{job="k",instance="cp2",kubegate_control_plane="cp2"}', values: '0x50'}
      - {series: 'kubegate_scrape_nodes{job="k",instance="cp1",result="collected"}', values: '3x50'}
      - {series: 'kubegate_scrape_agent_missing{job="k",instance="cp1",node="cp2"}', values: '1x50'}
      - {series: 'kubegate_scrape_agent_missing{job="k",instance="cp1",node="w3"}', values: '_x30 1x20'}
      - {series: 'kubegate_scrape_nodes{job="k",instance="cp1",result="failed"}', values: '1x50'}
      - {series: 'kubegate_tunnel_nodes_without_agent{job="k",instance="cp1/tunnel",node="cp1"}', values: '1x50'}
      - {series: 'kubegate_agent_tunnels_missing{job="k",instance="w1/agent",node="w1"}', values: '1x50'}
      - {series: 'kubegate_proxy_control_planes{job="k",instance="w1/proxy",node="w1"}', values: '2x50'}
      - {series: 'kubegate_proxy_control_planes_serving{job="k",instance="w1/proxy",node="w1"}', values: '1x50'}
      - {series: 'kubegate_up{job="k",instance="w2/proxy",node="w2",daemon="proxy"}', values: '1x30 0x20'}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS)
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KubeGateControlPlaneBroken",node="cp2"}', value: 1}
    alert_rule_test:
      - alertname: KubeGateControlPlaneBroken
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: k, node: cp2, severity: critical}
            exp_annotations:
              summary: The gate, the tunnel or the API server on cp2 is down or not ready.
              action: Run `kubegate status --cluster`, which names the part and the cure.
      - alertname: KubeGateDown
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: k, instance: w2/proxy, node: w2, daemon: proxy, severity: critical}
            exp_annotations:
              summary: The proxy at w2/proxy does not answer.
              action: Run `kubegate status` on that host, and read the unit's journal.
      - alertname: KubeGateNodesWithoutAgent
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: k, severity: warning}
            exp_annotations:
              summary: The tunnels cannot reach 1 of the nodes.
              action: Run `kubegate status --cluster`, which names the nodes and the cause.
