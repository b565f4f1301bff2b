# The agents' account has no rights at all, unless agent.declaredNodePorts asks for the one below.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubegate.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- if include "kubegate.listsPods" . }}
{{- $name := printf "%s:%s" .Release.Namespace (include "kubegate.agent" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
- kind: ServiceAccount
  name: {{ include "kubegate.agent" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
