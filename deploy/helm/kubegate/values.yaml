image:
  # The name in the archive that `make dist` writes. Give your registry's, once you have pushed it.
  repository: localhost/kubegate
  # Default: the chart's appVersion.
  tag: ""
  # Such as sha256:0123..., which then counts instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

agent:
  # DaemonSet: each node's agent dials its own kubelet.
  # Deployment: a few relay agents dial for all nodes. The tunnels then need --accept-relays.
  kind: DaemonSet
  # Of a Deployment.
  replicas: 2

  # Required: where the tunnels are, as HOST or HOST:PORT. One address may stand for all replicas.
  servers: []
  # The TLS server name that an ingress routes by. Default: the HOST that is dialled.
  serverName: ""
  # An HTTP CONNECT proxy to leave through. Put a URL with a password in a Secret, under `url`.
  proxy:
    url: ""
    secretName: ""

  # The tunnels' --agent-audience.
  audience: kubegate
  # The ConfigMap whose `ca.crt` signs the tunnels' certificate.
  caConfigMap: kube-root-ca.crt

  # Dial pods, Services and (as a relay) nodes only in these ranges.
  podCIDRs: []
  serviceCIDRs: []
  nodeCIDRs: []
  # Ports of a node that may be dialled, besides the kubelet's.
  nodePorts: []
  # Also allow the ports that hostNetwork pods declare. Every agent may then list every pod.
  declaredNodePorts: false

  # On the node's network an agent works before the CNI does. But a new pod cannot start beside the
  # old one, so each node is without an agent for a moment during an update.
  hostNetwork: false
  # For the kubelet's probes. The admin port stays on loopback.
  probePort: 8184
  drainSeconds: 10
  extraArgs: []

  priorityClassName: ""  # Default: system-node-critical, or system-cluster-critical for relays.
  tolerations: null  # Default: every taint, or for relays those of nodes that are being set up.
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  disruptionBudget: true

# Whom the tunnels' kubeconfig stands for. The chart grants it what a tunnel needs, and no more.
tunnel:
  subjects:
  - {kind: Group, name: "kubegate:tunnels"}
