# The right to read the cluster view, for a Prometheus that runs as monitoring/prometheus.
# Put your control planes' Node names in place of cp1 to cp3: `kubegate status --print-rbac` prints
# this role with them. Keep the ":0". Without a port, the right would open the kubelet's whole API.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:view
rules:
  - apiGroups: [""]
    resources: [nodes/proxy]
    resourceNames: ["cp1:0", "cp2:0", "cp3:0"]
    verbs: [get]
  # To find the control planes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:view:prometheus
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubegate:view
subjects:
  - kind: ServiceAccount
    namespace: monitoring
    name: prometheus
