"""`kubegate setup`: what a kubeadm node and its cluster need in order to run KubeGate.

A run makes a list of steps from what it finds, then shows the list or carries it out. A step that
is already done is not listed, so a run can be repeated, also after an interruption.
"""

from cli.setup.commands import command

__all__ = ["command"]
