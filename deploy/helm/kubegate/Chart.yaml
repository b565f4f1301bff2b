apiVersion: v2
name: kubegate
description: KubeGate's agents, for a cluster whose API server runs somewhere else
type: application
version: 0.2.0
appVersion: 0.2.0
# A token names its pod's node from 1.30 on.
kubeVersion: ">=1.30.0-0"
