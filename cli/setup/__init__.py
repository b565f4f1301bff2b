"""`kubegate setup`: what a kubeadm node and its cluster need in order to run KubeGate.

A run makes a list of steps from what it finds, then shows the list or carries it out. A step that
is already done is not listed, so a run can be repeated, also after an interruption.

| File | Its job |
|---|---|
| `control_plane`, `worker` | The plans |
| `run` | What is printed, and the exit code |
| `transaction` | Check, carry out, prove, and else put back |
| `changes` | Which checks and probes guard which plan |
| `preflight`, `balancer` | The checks before a change |
| `proof` | The paths that are tried before and after |
| `snapshot`, `lease` | Putting back; taking turns |
"""

from cli.setup.commands import command

__all__ = ["command"]
