"""Which URLs an issuer and its key set may have."""

import re
from urllib.parse import urlsplit

from kubegate.wire.address import HostPort

MAX_URL_LENGTH = 1024  # They are shown in warnings.

_URL = re.compile(r"https://[!-~]+")


def https_address(url: str) -> HostPort:
    """The host and port of an https URL that has no user and no fragment. Raises ValueError."""
    try:
        if len(url) <= MAX_URL_LENGTH and _URL.fullmatch(url) and "#" not in url:
            netloc = urlsplit(url).netloc
            if "@" not in netloc:
                return HostPort.parse(netloc, 443)
    except ValueError:
        pass
    raise ValueError("it must be a URL like https://HOST[:PORT][/PATH]")
