"""Running the programs that the build needs."""

import os
import subprocess
from pathlib import Path

import click

REPOSITORY = Path(__file__).parents[1]
FILES = Path(__file__).with_name("files")
TOOL_SECONDS = 900  # The slowest tools download about 100 MB, or compress that with xz.


class BuildError(click.ClickException):
    """The build cannot go on. The message says why."""


def run(*command: str | Path, **variables: str) -> str:
    """Run a program in the repository, with these added variables, and return its output."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command,
            cwd=REPOSITORY,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=TOOL_SECONDS,
            umask=0o022,
        )
    except FileNotFoundError:
        raise BuildError(f"{name} is not on PATH; docs/packages.md lists the tools") from None
    except subprocess.TimeoutExpired:
        raise BuildError(f"{name} did not finish within {TOOL_SECONDS} s") from None
    if result.returncode:
        raise BuildError(f"{name} failed:\n{result.stderr}{result.stdout}")
    return result.stdout
