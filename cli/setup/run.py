"""Showing or applying a change, for a person or for a configuration tool."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import click

from cli.setup import transaction
from cli.setup.steps import Machine
from cli.setup.transaction import RunReport, Safety, SetupChange
from kubegate.runtime.errors import SettingError

EXIT_WOULD_CHANGE = 3  # 1 is a failure, and 2 a refusal or a bad setting.
NOTHING = "Nothing to change."


@contextmanager
def reporting(as_json: bool) -> Iterator[RunReport]:
    """Give a report to fill in. With `as_json` it is all that reaches stdout, whatever happens."""
    outcome, error = RunReport(), None
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield outcome
    except click.exceptions.Exit:
        raise
    except BaseException as failure:
        error = "the run was interrupted" if type(failure) is KeyboardInterrupt else str(failure)
        raise
    finally:
        if as_json:
            click.echo(json.dumps(_document(outcome, error), indent=2))


def carry_out(
    machine: Machine,
    change: Callable[[], SetupChange],
    safety: Safety,
    outcome: RunReport,
    *,
    apply: bool,
    check: bool = False,
) -> None:
    """Show or apply a change. `change` is called once no other run can change the node under it."""
    if apply and check:
        raise SettingError("--check changes nothing, so it does not go with --apply")
    if apply:
        with transaction.exclusive(machine, safety.timeout):
            transaction.apply(change(), safety, outcome)
    else:
        transaction.preview(change(), safety, outcome)
    if not outcome.changed:
        click.echo(NOTHING)
    elif not apply:
        click.echo("Nothing was changed. Add --apply to make these changes.")
    if check and outcome.changed:
        raise click.exceptions.Exit(EXIT_WOULD_CHANGE)


def _document(outcome: RunReport, error: str | None) -> dict[str, object]:
    found = list(dict.fromkeys(outcome.findings))
    return {
        "changed": outcome.changed,
        "steps": [{"summary": step.summary, "diff": step.diff} for step in outcome.steps],
        "warnings": [finding.text for finding in found if not finding.refuses],
        "refusals": [finding.text for finding in found if finding.refuses],
        "proved": outcome.proved,
        "error": error,
    }
