"""Old names of the commands."""

MODULES: dict[str, list[str]] = {
    "cli.doctor.procfs": ["cli.procfs"],
}

NAMES: dict[str, str] = {
    "cli.ticket.issuing:kubeconfig": "cli.ticket.kubeconfig:command",
    "cli.doctor.host:Host": "cli.doctor.host:LocalHost",
    "cli.doctor.host:Part": "cli.doctor.host:LocalDaemon",
    "cli.doctor.procfs:Process": "cli.procfs:ProcessInfo",
    "cli.setup.steps:outwait": "cli.setup.steps:poll_until_clear",
    "cli.setup.control_plane:ControlPlane": "cli.setup.control_plane:ControlPlanePlanner",
}

MEMBERS: dict[str, dict[str, str]] = {}

ARGUMENTS: dict[str, dict[str, str | None]] = {}

CALLS: dict[str, str] = {}
