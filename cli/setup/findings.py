"""What the checks before a change can say."""

from collections.abc import Iterable
from dataclasses import dataclass

import click

from admin import formatting
from kubegate.runtime.errors import SettingError


@dataclass(frozen=True)
class Finding:
    text: str
    """One sentence that names the cause and the cure."""
    refuses: bool


class UnsafeChangeError(SettingError):
    """The change is not safe now."""

    def __init__(self, text: str) -> None:
        super().__init__(f"{formatting.escaped(text)} (--force overrules this)")


def refusal(text: str) -> Finding:
    return Finding(text, refuses=True)


def warning(text: str) -> Finding:
    return Finding(text, refuses=False)


def report(findings: Iterable[Finding], *, force: bool, apply: bool = True) -> None:
    """Print the findings, and raise the first refusal unless it is overruled or only previewed."""
    raised = None
    for finding in dict.fromkeys(findings):
        if not finding.refuses:
            label = "Warning"
        elif force:
            label = "Overruled"
        elif not apply:
            label = "--apply would be refused"
        elif raised:
            label = "Also refused"
        else:
            raised = UnsafeChangeError(finding.text)
            continue
        click.echo(f"{label}: {formatting.escaped(finding.text)}", err=True)
    if raised:
        raise raised
