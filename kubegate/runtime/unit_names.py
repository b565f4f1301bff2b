"""The names of the daemons' systemd units, which setup writes and the daemons look for."""

from pathlib import Path

WORKER_UNIT = "kubegate-worker.service"
IN_WORKER = ("repoint", "agent", "proxy")
"""Its daemons, in the order in which to stop them. Their units' names are its aliases."""


def service_name(daemon: str) -> str:
    return f"kubegate-{daemon}.service"


def is_worker_alias(unit_file: Path) -> bool:
    return unit_file.name != WORKER_UNIT and unit_file.resolve().name == WORKER_UNIT


def with_worker_parts(*daemons: str) -> tuple[str, ...]:
    """These daemons, and those that run in the worker if it is one of them."""
    return (*daemons, *IN_WORKER) if "worker" in daemons else daemons
