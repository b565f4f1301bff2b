# For a Prometheus in the cluster, whose ServiceAccount has the role in rbac.yaml.
# Each control plane is a target, and together they give every node's metrics once.
scrape_configs:
  - job_name: kubegate
    scrape_interval: 30s
    scrape_timeout: 25s
    scheme: https
    authorization:
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls_config:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
      server_name: kubernetes
    kubernetes_sd_configs:
      - role: node
        selectors:
          - role: node
            label: node-role.kubernetes.io/control-plane
    relabel_configs:
      # The control plane's own API server, so that its own tunnel answers.
      - source_labels: [__address__]
        regex: "(.+):[0-9]+"
        target_label: __address__
        replacement: "$1:6443"
      - source_labels: [__meta_kubernetes_node_name]
        target_label: __metrics_path__
        replacement: /api/v1/nodes/$1:0/proxy/metrics
      # The alerts tell these targets' `up` by this label.
      - source_labels: [__meta_kubernetes_node_name]
        target_label: kubegate_control_plane
    metric_relabel_configs:
      # A daemon's series stay the same whichever control plane they come through.
      - source_labels: [node, daemon]
        regex: "(.+);(.+)"
        target_label: instance
        replacement: "$1/$2"
      - action: labeldrop
        regex: kubegate_control_plane
