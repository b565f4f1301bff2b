"""A warning that carries its cure."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Self

from kubegate.runtime.unit_names import IN_WORKER


class Severity(StrEnum):
    """How much a problem matters. The worst comes first."""

    CRITICAL = "critical"  # The daemon does not do its job, whatever /readyz answers.
    WARNING = "warning"
    NOTICE = "notice"  # Chosen on purpose, and not to be forgotten.


class Problem(str):
    """The sentence of a warning, with what to do about it. It goes wherever a string does.

    In a cure, backticks enclose what the operator types.
    """

    cure: str
    severity: Severity

    def __new__(cls, text: str, cure: str, severity: Severity = Severity.WARNING) -> Self:
        problem = super().__new__(cls, text)
        problem.cure, problem.severity = cure, severity
        return problem

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle only the sentence, since a gate's main process may be of an earlier release."""
        return str, (str(self),)


def with_cure(warnings: Iterable[str | None], cure: str) -> list[str]:
    """The warnings that are not None. Those that have no cure of their own get this one."""
    return [each if isinstance(each, Problem) else Problem(each, cure) for each in warnings if each]


def restart_cure(daemon: str) -> str:
    """What to do about a daemon that does not answer."""
    restart = f"systemctl restart kubegate-{daemon}"
    return f"`{restart}` on its host; `{log_command(daemon)}` says what happened"


def log_command(daemon: str) -> str:
    """What shows a daemon's log. journalctl follows no alias, such as those of kubegate-worker."""
    return (
        "journalctl -u 'kubegate-*'" if daemon in IN_WORKER else f"journalctl -u kubegate-{daemon}"
    )
