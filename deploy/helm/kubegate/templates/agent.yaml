{{- $agent := .Values.agent }}
{{- $relay := eq $agent.kind "Deployment" }}
{{- $listsPods := include "kubegate.listsPods" . }}
{{- if not $agent.servers }}
{{- fail "agent.servers is empty. Give the tunnels' address: --set 'agent.servers={HOST:PORT}'" }}
{{- end }}
{{- range $agent.servers }}
{{- if not (regexMatch "^(\\[[0-9a-fA-F:.]+\\]|[A-Za-z0-9_.-]+)(:[0-9]{1,5})?$" .) }}
{{- fail (printf "agent.servers: %q is not HOST, HOST:PORT or [IPV6]:PORT" .) }}
{{- end }}
{{- end }}
{{- if and $agent.proxy.url $agent.proxy.secretName }}
{{- fail "agent.proxy takes either url or secretName, not both" }}
{{- end }}
{{- if and $agent.proxy.url (not (regexMatch "^http://[^@]+$" $agent.proxy.url)) }}
{{- fail "agent.proxy.url must be http://HOST:PORT. One with a password goes into the Secret of agent.proxy.secretName" }}
{{- end -}}
apiVersion: apps/v1
kind: {{ $agent.kind }}
metadata:
  {{- include "kubegate.metadata" . | nindent 2 }}
spec:
  {{- if $relay }}
  replicas: {{ $agent.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "kubegate.selector" . | nindent 6 }}
  # An agent is ready with its first link. This leaves it time to find the other replicas.
  minReadySeconds: 5
  {{ ternary "strategy" "updateStrategy" $relay }}:
    rollingUpdate:
      {{- if $agent.hostNetwork }}
      maxSurge: 0
      maxUnavailable: 1
      {{- else }}
      maxSurge: {{ ternary 1 "10%" $relay }}
      maxUnavailable: 0
      {{- end }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (include "kubegate.labels" . | fromYaml) $agent.podLabels) | nindent 8 }}
      {{- with $agent.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kubegate.agent" . }}
      automountServiceAccountToken: {{ not (empty $listsPods) }}
      # A Service named kubegate-tunnel would set KUBEGATE_TUNNEL_PORT.
      enableServiceLinks: false
      hostNetwork: {{ $agent.hostNetwork }}
      # The node's resolver, so that a broken cluster DNS can still be debugged.
      dnsPolicy: Default
      priorityClassName: {{ $agent.priorityClassName | default (ternary "system-cluster-critical" "system-node-critical" $relay) }}
      terminationGracePeriodSeconds: {{ add $agent.drainSeconds 10 }}
      tolerations:
      {{- if kindIs "slice" $agent.tolerations }}
        {{- toYaml $agent.tolerations | nindent 8 }}
      {{- else if $relay }}
      # Not every taint, or a relay agent would stay on a node that is dead or being drained.
      - {key: CriticalAddonsOnly, operator: Exists}
      - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      {{- else }}
      - operator: Exists
      {{- end }}
      {{- with $agent.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $agent.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $relay }}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "kubegate.selector" . | nindent 12 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
      {{- range . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: agent
        image: {{ include "kubegate.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - agent
        - --token-file=/var/run/kubegate/token
        - --ca-file=/var/run/kubegate/ca.crt
        - --node-ip=$(NODE_IP)
        - --probe-ip={{ ternary "127.0.0.1" "$(POD_IP)" $agent.hostNetwork }}
        - --probe-port={{ $agent.probePort }}
        - --drain-timeout={{ $agent.drainSeconds }}s
        {{- if $relay }}
        - --relay
        {{- end }}
        {{- if $listsPods }}
        - --in-cluster
        {{- end }}
        {{- with $agent.serverName }}
        - --server-name={{ . }}
        {{- end }}
        {{- with $agent.proxy.url }}
        - {{ printf "--http-proxy=%s" . | quote }}
        {{- end }}
        {{- $lists := dict "server" $agent.servers "pod-cidr" $agent.podCIDRs "service-cidr" $agent.serviceCIDRs "node-cidr" $agent.nodeCIDRs "node-port" $agent.nodePorts }}
        {{- range $flag, $values := $lists }}
        {{- range $values }}
        - "--{{ $flag }}={{ . }}"
        {{- end }}
        {{- end }}
        {{- range $agent.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - name: NODE_IP
          valueFrom: {fieldRef: {fieldPath: status.hostIP}}
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- with $agent.proxy.secretName }}
        - name: KUBEGATE_AGENT_HTTP_PROXY
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
        {{- end }}
        ports:
        - {name: probe, containerPort: {{ $agent.probePort }}}
        {{- $host := ternary ", host: 127.0.0.1" "" $agent.hostNetwork }}
        startupProbe:
          httpGet: {path: /livez, port: probe{{ $host }}}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          httpGet: {path: /livez, port: probe{{ $host }}}
          timeoutSeconds: 10
        readinessProbe:
          httpGet: {path: /readyz, port: probe{{ $host }}}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          {{- toYaml $agent.resources | nindent 10 }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: login, mountPath: /var/run/kubegate, readOnly: true}
        - {name: state, mountPath: /var/lib/kubegate}
      volumes:
      - name: login
        projected:
          sources:
          - serviceAccountToken:
              path: token
              audience: {{ quote $agent.audience }}
              expirationSeconds: 3600
          - configMap:
              name: {{ quote $agent.caConfigMap }}
              items: [{key: ca.crt, path: ca.crt}]
      - name: state
        emptyDir: {sizeLimit: 16Mi}
