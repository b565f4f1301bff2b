"""Runs nft: loads and reads the table, and puts a change on trial until it is confirmed."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from gevent import subprocess

from gateway.lockdown.ruleset import REMOVAL, TABLE
from kubegate.runtime.errors import describe
from kubegate.runtime.files import try_lock, write_atomically
from kubegate.runtime.threads import DISK
from kubegate.wire.address import IPNetwork

# A table for 5,000 nodes loads in well under a second.
NFT_TIMEOUT = 30

# The script that undoes a trial: wait $1 seconds, then load the undo file $2 with the program $3.
# It runs in a session of its own, to outlive an SSH connection that a bad rule has cut. The undo
# file is its standard input, locked for as long as it runs. Both this script and `confirm` remove
# that file before they act, so only one of them can.
_UNDO_LATER = 'sleep "$1"; [ "$2" -ef /dev/stdin ] && rm -- "$2" && exec "$3" --file -'
_ANYONE = ["0.0.0.0/0", "::/0"]


class FirewallError(Exception):
    """The firewall could not be read or changed. The message is one sentence."""


def load(script: str) -> None:
    """Run a script as one transaction."""
    _run("--file", "-", script=script)


def is_installed() -> bool:
    return _find_program() is not None


def exists() -> bool:
    """Whether our table is loaded."""
    return f"table {TABLE}" in _run("list", "tables").splitlines()


def rules() -> str:
    """Our table without counts or set elements, so that it reads the same until it is changed."""
    return _run("--stateless", "--terse", "list", "table", *TABLE.split()) if exists() else ""


def kubelet_sources() -> list[IPNetwork]:
    """The sources that the loaded table lets reach the kubelet's port."""
    entries = json.loads(_run("--json", "list", "table", *TABLE.split()))["nftables"]
    sets = {f"@{e['set']['name']}": e["set"].get("elem", []) for e in entries if "set" in e}
    accepting = [
        {
            test["match"]["left"].get("payload", {}).get("field"): test["match"]["right"]
            for test in entry["rule"]["expr"]
            if test.get("match", {}).get("op") == "=="
        }
        for entry in entries
        if "rule" in entry and {"accept": None} in entry["rule"]["expr"]
    ]
    # Every release writes the kubelet's rules first, so the first port is the kubelet's.
    port = next((rule["dport"] for rule in accepting if "dport" in rule), None)
    sources = (rule.get("saddr", _ANYONE) for rule in accepting if rule.get("dport", 0) == port)
    return [network for source in sources for network in _networks(source, sets)]


def _networks(value: Any, sets: Mapping[str, list[Any]]) -> Iterator[IPNetwork]:
    """The networks in an address expression of nft's JSON: see libnftables-json(5)."""
    match value:
        case list():
            for element in value:
                yield from _networks(element, sets)
        case {"elem": {"val": element}}:
            yield from _networks(element, sets)
        case {"prefix": {"addr": address, "len": length}}:
            yield ip_network(f"{address}/{length}")
        case str():
            yield from _networks(sets[value], sets) if value in sets else [ip_network(value)]


class TableControl:
    """The lock on this host's table, and the trial that a change may be on. Both are files."""

    def __init__(self, state_dir: Path) -> None:
        self._lock = state_dir / "lockdown.lock"
        self._undo = state_dir / "lockdown-undo.nft"

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Hold the lock, or raise FirewallError if another command does."""
        with _file_errors():
            self._lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._lock, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if not try_lock(lock):
                raise FirewallError(
                    "another `kubegate lockdown` is running on this host; stop it first"
                )
            yield
        finally:
            os.close(lock)

    def load_on_trial(self, script: str, seconds: float) -> None:
        """Load `script`, and have it undone after `seconds` unless `end_trial` is called."""
        # The undo is scheduled first, since the change may end the session that we run in.
        previous = REMOVAL + (_run("list", "table", *TABLE.split()) if exists() else "")
        self._begin_trial(previous, seconds)
        try:
            load(script)
        except FirewallError:
            self.end_trial()
            raise
        if not self.on_trial():  # The undo may have come before the change.
            load(previous)
            raise FirewallError("the time to confirm ran out while loading; give a longer one")

    def _begin_trial(self, previous: str, seconds: float) -> None:
        import fcntl  # Here, since checking a config file loads every command, on Windows too.

        with _file_errors():
            write_atomically(self._undo, previous.encode())
            with self._undo.open("rb") as undo:
                fcntl.flock(undo, fcntl.LOCK_EX)
                delay, path = str(math.ceil(seconds)), self._undo.absolute()
                subprocess.Popen(
                    ["sh", "-c", _UNDO_LATER, "kubegate-lockdown-undo", delay, path, _program()],
                    stdin=undo,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )

    def on_trial(self) -> bool:
        """Whether an undo is waiting. An undo file that is not locked was left by a reboot."""
        with _file_errors():
            try:
                with self._undo.open("rb") as undo:
                    return not try_lock(undo.fileno())
            except FileNotFoundError:
                return False

    def end_trial(self) -> bool:
        """Keep the table as it is. False if there was no trial, or its time had run out."""
        running = self.on_trial()
        with _file_errors():
            try:
                self._undo.unlink()
            except FileNotFoundError:
                return False
        return running


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FirewallError(f"cannot use {describe(error)}") from None


def _find_program() -> str | None:
    return shutil.which("nft") or shutil.which("nft", path="/usr/sbin:/sbin")


def _program() -> str:
    program = DISK.call("looking for nft", _find_program, timeout=NFT_TIMEOUT)
    if program is None:
        raise FirewallError("nft is not installed; install the nftables package")
    return program


def _run(*arguments: str, script: str = "") -> str:
    try:
        done = subprocess.run(
            [_program(), *arguments],
            input=script.encode(),
            capture_output=True,
            timeout=NFT_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise FirewallError(f"nft did not finish in {NFT_TIMEOUT} s") from None
    except OSError as error:
        raise FirewallError(f"cannot run nft: {describe(error)}") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        hint = "; run this as root" if "not permitted" in complaint else ""
        raise FirewallError(f"nft failed: {complaint or done.returncode}{hint}")
    output: bytes = done.stdout
    return output.decode()
