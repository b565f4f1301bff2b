# A tenant's API server in two replicas, each with a KubeGate tunnel beside it.
# Apply it in the cluster that hosts the control plane. docs/hosted.md has the steps.
#
# It expects two Secrets:
#   tenant-pki       ca.crt, sa.pub, sa.key, apiserver.crt and .key (valid for the name `kubernetes`),
#                    apiserver-kubelet-client.crt and .key
#   kubegate-tunnel  kubeconfig, with a client certificate that has O=kubegate:tunnels
apiVersion: v1
kind: ConfigMap
metadata:
  name: egress-selector
data:
  egress.yaml: |
    apiVersion: apiserver.k8s.io/v1beta1
    kind: EgressSelectorConfiguration
    egressSelections:
    - name: cluster
      connection:
        proxyProtocol: HTTPConnect
        transport:
          uds: {udsName: /run/kubegate/egress.socket}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-apiserver
spec:
  replicas: 2
  selector:
    matchLabels: {app: kube-apiserver}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: kube-apiserver}
    spec:
      automountServiceAccountToken: false
      # The Service kubegate-tunnel would set KUBEGATE_TUNNEL_PORT, which the tunnel reads as --port.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      # Only the socket's owner can open it, so both containers run as one user.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
      # A native sidecar: it starts before the API server, and is stopped only after it.
      - name: tunnel
        restartPolicy: Always
        image: localhost/kubegate:0.2.0
        args:
        - tunnel
        - --node-ip=$(POD_IP)
        - --probe-ip=$(POD_IP)
        - --socket=/run/kubegate/egress.socket
        - --kubeconfig=/etc/kubegate-tunnel/kubeconfig
        - --cert=/etc/kubernetes/pki/apiserver.crt
        - --key=/etc/kubernetes/pki/apiserver.key
        - --agent-service-account=kubegate/kubegate-agent
        - --lease-namespace=kubegate
        - --await-agents=30s
        # Only for agent.kind=Deployment.
        - --accept-relays
        env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        ports:
        - {name: agents, containerPort: 8180}
        - {name: probe, containerPort: 8183}
        startupProbe:
          httpGet: {path: /livez, port: probe}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          httpGet: {path: /livez, port: probe}
          timeoutSeconds: 10
        # The pod gets no requests until the agents have found it. Without `exclude` it would never
        # be ready in a new cluster, where the chart has yet to let the tunnel list the Nodes.
        readinessProbe:
          httpGet: {path: "/readyz?exclude=nodes", port: probe}
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 10
        resources:
          requests: {cpu: 50m, memory: 96Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: socket, mountPath: /run/kubegate}
        - {name: state, mountPath: /var/lib/kubegate}
        - {name: serving, mountPath: /etc/kubernetes/pki, readOnly: true}
        - {name: tunnel-kubeconfig, mountPath: /etc/kubegate-tunnel, readOnly: true}
      containers:
      - name: kube-apiserver
        # Put your own image, etcd and addresses here. Only the first three flags are KubeGate's.
        image: kube-apiserver:v1.34.3
        command:
        - kube-apiserver
        - --egress-selector-config-file=/etc/kubernetes/egress/egress.yaml
        # With an https issuer, the API server publishes the keys that verify the agents' tokens.
        - --service-account-issuer=https://kubernetes.default.svc
        # It goes on serving while the Service takes it out.
        - --shutdown-delay-duration=10s
        - --shutdown-watch-termination-grace-period=2s
        - --etcd-servers=http://etcd:2379
        - --advertise-address=192.0.2.10
        - --service-cluster-ip-range=10.96.0.0/16
        - --authorization-mode=Node,RBAC
        - --enable-admission-plugins=NodeRestriction
        - --client-ca-file=/etc/kubernetes/pki/ca.crt
        - --tls-cert-file=/etc/kubernetes/pki/apiserver.crt
        - --tls-private-key-file=/etc/kubernetes/pki/apiserver.key
        - --kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt
        - --kubelet-client-certificate=/etc/kubernetes/pki/apiserver-kubelet-client.crt
        - --kubelet-client-key=/etc/kubernetes/pki/apiserver-kubelet-client.key
        - --kubelet-preferred-address-types=InternalIP
        - --service-account-key-file=/etc/kubernetes/pki/sa.pub
        - --service-account-signing-key-file=/etc/kubernetes/pki/sa.key
        ports:
        - {name: https, containerPort: 6443}
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 2
          timeoutSeconds: 15
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
        volumeMounts:
        - {name: socket, mountPath: /run/kubegate}
        - {name: egress, mountPath: /etc/kubernetes/egress, readOnly: true}
        - {name: pki, mountPath: /etc/kubernetes/pki, readOnly: true}
      volumes:
      - {name: socket, emptyDir: {}}
      - {name: state, emptyDir: {}}
      - {name: egress, configMap: {name: egress-selector}}
      - {name: pki, secret: {secretName: tenant-pki}}
      - {name: tunnel-kubeconfig, secret: {secretName: kubegate-tunnel}}
      # The tunnel faces the internet, so it does not get the key that signs tokens.
      - name: serving
        secret:
          secretName: tenant-pki
          items:
          - {key: apiserver.crt, path: apiserver.crt}
          - {key: apiserver.key, path: apiserver.key}
---
apiVersion: v1
kind: Service
metadata:
  name: kube-apiserver
spec:
  type: NodePort
  selector: {app: kube-apiserver}
  ports:
  - {name: https, port: 6443}
---
# What the agents dial: through an ingress that passes TLS on, or as a LoadBalancer of its own.
apiVersion: v1
kind: Service
metadata:
  name: kubegate-tunnel
spec:
  type: NodePort
  selector: {app: kube-apiserver}
  # A new pod is not ready until the agents have found it, so they must reach it before that.
  publishNotReadyAddresses: true
  ports:
  - {name: agents, port: 8180}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kube-apiserver
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kube-apiserver}
