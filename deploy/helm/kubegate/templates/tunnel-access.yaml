{{- with .Values.tunnel.subjects }}
{{- $name := printf "%s-tunnel" $.Release.Name }}
{{- $global := printf "%s:%s" $.Release.Namespace $name }}
# Routes, in-cluster names, and the public keys that verify tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $global }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
- {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
- {apiGroups: [""], resources: [endpoints], resourceNames: [kubernetes], verbs: [list, watch]}
- {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $global }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $global }}}
subjects:
  {{- toYaml . | nindent 2 }}
---
# Whether an agent's pod and account still exist, and the Leases by which replicas find each other.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ include "kubegate.agent" $ }}]
  verbs: [list, watch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
