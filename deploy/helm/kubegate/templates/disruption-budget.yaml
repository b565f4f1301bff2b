{{- /*
`kubectl drain` leaves a DaemonSet's pods alone, and a budget cannot count them, since a DaemonSet
has no scale. So its budget keeps one agent, which is all that webhooks need, from other evictions.
*/}}
{{- if .Values.agent.disruptionBudget }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kubegate.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.agent.kind "Deployment" }}
  maxUnavailable: 1
  {{- else }}
  minAvailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kubegate.selector" . | nindent 6 }}
{{- end }}
