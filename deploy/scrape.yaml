# For a Prometheus in agent mode on each host, in the host's network. Replace NODE_NAME and the URL.
# A daemon that a host does not run is a target that is down, which raises no alert.
scrape_configs:
  - job_name: kubegate
    scrape_interval: 15s
    static_configs:
      - targets:
          - 127.0.0.1:8080 # gate
          - 127.0.0.1:8181 # tunnel
          - 127.0.0.1:8182 # agent
          - 127.0.0.1:9587 # proxy
    relabel_configs:
      # Every host has the same loopback addresses, so its name must tell the instances apart.
      - source_labels: [__address__]
        regex: ".*:([0-9]+)"
        target_label: instance
        replacement: "NODE_NAME:$1"
remote_write:
  - url: https://prometheus.example/api/v1/write
