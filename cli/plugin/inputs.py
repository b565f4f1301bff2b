"""What the plugin reads: small files, and the output of programs. No error quotes either."""

import os
from collections.abc import Mapping, Sequence

from kubegate.runtime.errors import SettingError, describe

# Far more than any ticket, key or chain of certificates.
MAX_INPUT_BYTES = 1 << 20
# Long enough for a program that has a person log in.
PROGRAM_TIMEOUT_SECONDS = 300

USER_VARIABLE = "KUBEGATE_WRAPPED_USER"
"""Holds the user's own credential as JSON. Unlike arguments, others cannot see a variable."""


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return decode(file.read(MAX_INPUT_BYTES + 1), path)
    except FileNotFoundError:
        raise SettingError(f"{path} does not exist") from None
    except OSError as error:
        raise SettingError(f"cannot read {describe(error)}") from None


def decode(data: bytes, origin: str) -> str:
    """The text, in whichever encoding an editor or PowerShell gave it."""
    if len(data) > MAX_INPUT_BYTES:
        raise SettingError(f"{origin} is larger than {MAX_INPUT_BYTES >> 20} MiB")
    if data.isascii() and b"\0" not in data:
        return data.decode()
    from kubegate.runtime.documents import decode_text  # It brings YAML, which is slow to load.

    return decode_text(data, origin)


def output_of(
    command: Sequence[str], title: str, interactive: bool, variables: Mapping[str, str] = {}
) -> str:
    """Run a program that must succeed. Its errors and questions go straight to the user."""
    import subprocess
    import tempfile

    environment = {name: value for name, value in os.environ.items() if name != USER_VARIABLE}
    # A file, since a browser or an agent that the program starts would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            code = subprocess.call(
                command,
                env=environment | dict(variables),
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=output,
                timeout=PROGRAM_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SettingError(f"{title} took more than {PROGRAM_TIMEOUT_SECONDS} s") from None
        except OSError as error:
            raise SettingError(f"{title} cannot be run ({describe(error)})") from None
        if code:
            raise SettingError(f"{title} exited with code {code}")
        output.seek(0)
        return decode(output.read(MAX_INPUT_BYTES + 1), f"the output of {title}")
