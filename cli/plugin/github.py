"""Asks GitHub Actions for the running job's OpenID Connect token."""

import json
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from cli.plugin.inputs import MAX_INPUT_BYTES
from kubegate.runtime.errors import SettingError, describe

REQUEST_TIMEOUT_SECONDS = 15


def request_token(url: str, secret: str, audience: str) -> str:
    """`url` and `secret` are what the runner put into the job's environment."""
    if not (url and secret):
        raise SettingError(
            "--ticket-github works only in a job of GitHub Actions that has "
            "`permissions: id-token: write`"
        )
    try:
        request = Request(f"{url}{'&' if '?' in url else '?'}{urlencode({'audience': audience})}")
        request.add_unredirected_header("Authorization", f"Bearer {secret}")
        with urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
            return str(json.loads(response.read(MAX_INPUT_BYTES))["value"])
    except HTTPError as error:
        cause = f"it answered {error.code}"
    except URLError as error:
        cause = describe(error.reason) if isinstance(error.reason, OSError) else str(error.reason)
    except OSError as error:
        cause = describe(error)
    except (ValueError, LookupError, TypeError, HTTPException):
        cause = "its answer holds none"
    raise SettingError(f"cannot get the job's token from GitHub Actions: {cause}")
