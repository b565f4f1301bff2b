"""How a tunnel or an agent ends, once it has told its peers that it is stopping."""

from collections.abc import Iterable
from time import monotonic

from kubegate.wire.link import FAREWELL_SECONDS, Link


def close_links(links: Iterable[Link], cause: str) -> None:
    """Close them all, and give the peers one shared moment to read the goodbye."""
    closing = list(links)
    for link in closing:
        link.close(cause)
    give_up_at = monotonic() + FAREWELL_SECONDS
    for link in closing:
        link.wait_closed(max(0, give_up_at - monotonic()))
