"""What the ticket commands read: keys, tickets and the cluster's policy. No error quotes one."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import click

from cli import options
from gateway.oidc.token import Token, TokenError
from gateway.tickets import configmap, fields
from gateway.tickets.carrier import MAX_TOKEN_BYTES
from gateway.tickets.issuers import read_token
from gateway.tickets.keys import BadKeyError
from gateway.tickets.policy import PolicyError
from gateway.tickets.ticket import BadTicketError, Ticket, UnverifiedToken
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.runtime.documents import MAX_DOCUMENT_BYTES, decode_text, read_bytes
from kubegate.runtime.errors import SettingError

T = TypeVar("T")

KEY_ID = re.compile("[0-9a-f]{16}")
NAME = options.Parsed("name", lambda text: fields.check_name(text, "it"))
INPUT = click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path)


# Without the flag a command gets None, for which `load_kubeconfig` finds the files.
kubeconfig = click.option(
    "--kubeconfig",
    type=options.FILE,
    show_default=f"$KUBECONFIG, ~/.kube/config or {options.ADMIN_KUBECONFIG}",
    help="The cluster, and your credentials there.",
)
context = click.option("--context", metavar="NAME", help="A context other than the current one.")
cluster_name = click.option(
    "--cluster-name", type=NAME, default="kubernetes", help="The gates' --cluster-name."
)


def _read(path: Path, flag: str) -> bytes:
    name = str(path)
    if "-----BEGIN" in name or (name.startswith("eyJ") and name.count(".") == 2):
        raise SettingError(f"{flag} takes a file's name, or - for standard input, not its content")
    return sys.stdin.buffer.read(MAX_DOCUMENT_BYTES) if name == "-" else read_bytes(path)


def _title(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path, flag: str) -> str:
    return decode_text(_read(path, flag), _title(path))


def read_key(path: Path, flag: str, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(read_text(path, flag).encode())
    except BadKeyError as error:
        raise SettingError(f"cannot use the key in {_title(path)}: {error}") from None


def read_ticket(path: Path) -> tuple[UnverifiedToken, Ticket]:
    """Mail and chat fold long lines, so white space anywhere in the file is dropped."""
    return open_ticket("".join(read_text(path, "--ticket-file").split()), _title(path))


def open_ticket(token: str, origin: str) -> tuple[UnverifiedToken, Ticket]:
    """Read a ticket or an identity provider's token, without checking its signature."""
    try:
        if (issued := _issued(token)) and issued.issuer:
            unverified = UnverifiedToken(token, "", json.dumps(issued.claims).encode())
            return unverified, read_token(issued, issued.issuer)
        unverified = UnverifiedToken.parse(token)
        return unverified, unverified.ticket()
    except BadTicketError as error:
        raise SettingError(f"{origin} holds no ticket that a gate would take: {error}") from None


def _issued(text: str) -> Token | None:
    """The token taken apart, unless it has a ticket's id and the id of a key that signs tickets."""
    if len(text) > MAX_TOKEN_BYTES:
        raise BadTicketError(f"it is longer than {MAX_TOKEN_BYTES} bytes")
    try:
        token = Token.parse(text)
    except TokenError:
        return None
    return None if KEY_ID.fullmatch(token.key_id or "") and "jti" in token.claims else token


@contextmanager
def cluster(path: Path | None, context: str | None) -> Iterator[Api]:
    """The API server, with its failures and the policy's refusals turned into exit code 1."""
    try:
        yield Api(Credentials.of(load_kubeconfig(path, context)))
    except ApiError as error:
        raise click.ClickException(f"cannot use {configmap.TITLE}: {error}") from None
    except PolicyError as error:
        raise click.ClickException(str(error)) from None


def warn(sentence: str) -> None:
    click.echo(f"kubegate: warning: {sentence}", err=True)
