{{- define "kubegate.agent" -}}
{{ .Release.Name }}-agent
{{- end }}

{{- define "kubegate.selector" -}}
app.kubernetes.io/name: kubegate-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kubegate.labels" -}}
{{ include "kubegate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of an object that is named after the agents. */}}
{{- define "kubegate.metadata" -}}
name: {{ include "kubegate.agent" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kubegate.labels" . | nindent 2 }}
{{- end }}

{{- define "kubegate.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* Whether the agents ask the API server for their nodes' pods. Relay agents never do. */}}
{{- define "kubegate.listsPods" -}}
{{ if and .Values.agent.declaredNodePorts (eq .Values.agent.kind "DaemonSet") }}true{{ end }}
{{- end }}
