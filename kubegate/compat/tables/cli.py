"""Old names of setup and doctor."""

MODULES: dict[str, list[str]] = {
    "cli.doctor.procfs": ["cli.procfs"],
}

NAMES: dict[str, str] = {}

MEMBERS: dict[str, dict[str, str]] = {}

ARGUMENTS: dict[str, dict[str, str | None]] = {}

CALLS: dict[str, str] = {}
