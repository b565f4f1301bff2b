"""Runs Locust as a process of its own: it patches the standard library, which the stack uses."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click

from loadtest.scenarios.outcome import LoadResult, Phase, judge, read_journal
from loadtest.scenarios.target import FOLDER_VARIABLE, JOURNAL_FILE, STOP_FILE

LOCUSTFILE = Path(__file__).with_name("locustfile.py")
PATIENCE_SECONDS = 60
# For the requests in flight at the end: longer than their timeout, so that a hang shows as such.
FINISH_SECONDS = 30


@dataclass(frozen=True)
class Runner:
    folder: Path
    """Holds the target. Private, since that has credentials in it."""
    reports: Path
    users: int
    web_port: int | None

    def run(
        self, scenario: str, user_class: str, script: Callable[[], Iterable[Phase]]
    ) -> list[LoadResult]:
        """Play `script` once the users are at work, and judge each of the phases that it gives."""
        journal, stop = self.folder / JOURNAL_FILE, self.folder / STOP_FILE
        journal.write_text("")
        stop.unlink(missing_ok=True)
        command = self._command(scenario, user_class)
        environment = {**os.environ, FOLDER_VARIABLE: str(self.folder)}
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as locust:
            try:
                self._wait_for_load(locust, journal)
                phases = list(script())
            finally:
                stop.touch()  # Also after Ctrl-C, so that the report of the run so far is written.
                with suppress(subprocess.TimeoutExpired):
                    locust.wait(PATIENCE_SECONDS)
                locust.kill()
        if locust.returncode:
            raise click.ClickException(f"Locust exited with code {locust.returncode}")
        outcomes = read_journal(journal)
        return [judge(outcomes, phase) for phase in phases]

    def _command(self, scenario: str, user_class: str) -> list[str]:
        web = ["--autostart", "--web-host=127.0.0.1", f"--web-port={self.web_port}"]
        return [
            *(sys.executable, "-m", "locust", f"--locustfile={LOCUSTFILE}", user_class),
            *(f"--users={self.users}", f"--spawn-rate={self.users}", f"--host={scenario}"),
            f"--html={self.reports / scenario}.html",
            f"--stop-timeout={FINISH_SECONDS}",
            *("--only-summary", "--loglevel=ERROR", "--exit-code-on-error=0"),
            *(web if self.web_port else ["--headless"]),
        ]

    def _wait_for_load(self, locust: "subprocess.Popen[bytes]", journal: Path) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len({outcome.user for outcome in read_journal(journal)}) < self.users:
            if locust.poll() is not None or time.monotonic() > deadline:
                raise click.ClickException("Locust's users did not start; see what it printed")
            time.sleep(0.05)
