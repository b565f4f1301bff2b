"""One round of repoint: probe, decide, move, confirm. The next round finishes what a crash left."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import gevent

from kubegate.cluster.identity import Credentials, node_name
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime import log
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.files import try_lock
from kubegate.runtime.tasks import wait_until
from kubegate.runtime.threads import DISK
from kubegate.wire.address import HostPort
from proxy.balancer import SavedBalancer, is_proxy
from proxy.repoint import hold, kubelet
from proxy.repoint.decision import KubeletState, MoveDecision, RoundOutcome, decide, recent
from proxy.repoint.edit import EditError, ServerConfig
from proxy.repoint.probe import BusyError, PathError, PathProbe, read_lease
from proxy.repoint.record import Record, RecordFile

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Every kubeadm certificate has this name, and none has 127.0.0.1 unless it was asked for.
SERVER_NAME = "kubernetes"
# A proxy that is only being restarted is back within this time, and costs no kubelet restart.
RECHECK_DELAY = 5.0
LOCK_TIMEOUT = 30.0
# A disk that takes this long is reported, and the round is tried again.
DISK_TIMEOUT = 10.0
# A kubelet renews its Lease as it starts, and every 10 s from then on.
CONFIRM_WITHIN = 60.0
MAX_CONFIRM_WITHIN = 300.0
HEARTBEAT_POLL = 2.0


class RepointError(Exception):
    """A round could not be completed. The message is a sentence for the operator."""


@dataclass(frozen=True, kw_only=True)
class RepointSettings:
    """The flags of `kubegate repoint`."""

    kubeconfig: Path
    state_dir: Path
    proxy: HostPort
    restart_command: str
    interval: float
    confirm_within: float = CONFIRM_WITHIN


@dataclass(frozen=True)
class RoundResult:
    """What a round came to."""

    outcome: RoundOutcome
    failures: tuple[str, ...] = ()
    """Why each path that was tried did not work."""


@dataclass(frozen=True)
class _Files:
    """The kubeconfig and the record, as one round read them."""

    data: bytes
    config: Kubeconfig
    record: Record
    state: KubeletState


class Repointer:
    """Moves one kubelet between the proxy and its original server."""

    def __init__(self, settings: RepointSettings) -> None:
        self.settings = settings
        self._credentials = Credentials(settings.kubeconfig)
        self._records = RecordFile(settings.kubeconfig)
        self._balancer = SavedBalancer(settings.state_dir)
        self._proxy = ServerConfig(f"https://{settings.proxy}", SERVER_NAME)

    @property
    def node(self) -> str | None:
        return node_name(self._credentials.certificate())

    def reconcile(self) -> RoundResult:
        """Run one round. Raises RepointError, or SettingError for an unreadable kubeconfig."""
        manifest = self.settings.kubeconfig.parent / "manifests/kube-apiserver.yaml"
        with self._errors_as_sentences():
            if _on_disk(manifest.exists):
                return RoundResult(RoundOutcome.CONTROL_PLANE)
            with _locked(self.settings.kubeconfig):
                return self._reconcile()

    def _reconcile(self) -> RoundResult:
        files, decision, probe = self._decide()
        if decision.outcome is RoundOutcome.TO_ORIGINAL:
            gevent.sleep(min(RECHECK_DELAY, self.settings.interval))
            files, decision, probe = self._decide(earlier=probe)
        if probe.control_plane:
            return RoundResult(RoundOutcome.CONTROL_PLANE)
        if decision.outcome is RoundOutcome.TO_PROXY and self._is_held():
            return RoundResult(RoundOutcome.PROXY_LEAVING)
        result = RoundResult(decision.outcome, tuple(probe.failures))
        if decision.target is not None:
            self._move(files, decision.target)
        moved = decision.target is not None or files.record.unconfirmed
        return self._confirm(result) if moved and result.outcome.ok else result

    def _is_held(self) -> bool:
        return _on_disk(hold.is_taken, self.settings.state_dir)

    def undo(self) -> ServerConfig | None:
        """Put the original back and forget it. Returns it, or None if nothing had to change."""
        with self._errors_as_sentences(), _locked(self.settings.kubeconfig):
            files = _on_disk(self._read)
            original = files.state.original
            if original is None:
                raise RepointError(
                    f"{self.settings.kubeconfig} points at the proxy and its original server is "
                    "not known; write the balancer's URL into it by hand"
                )
            changes = original != files.state.current or files.state.restart_owed
            if changes:
                self._move(files, original)
            _on_disk(partial(self._records.path.unlink, missing_ok=True))
            return original if changes else None

    @contextmanager
    def _errors_as_sentences(self) -> Iterator[None]:
        try:
            yield
        except EditError as error:
            raise RepointError(f"cannot edit {self.settings.kubeconfig}: {error}") from error
        except (OSError, kubelet.RestartError) as error:
            raise RepointError(describe(error)) from error

    def _decide(self, earlier: PathProbe | None = None) -> tuple[_Files, MoveDecision, PathProbe]:
        files, probe = _on_disk(self._read), PathProbe(self._credentials, earlier)
        return files, decide(files.state, probe.works, time.time()), probe

    def _read(self) -> _Files:
        data = read_bytes(self.settings.kubeconfig)
        config, record = Kubeconfig.parse(data, self.settings.kubeconfig), self._records.load()
        current = ServerConfig(config.server, config.tls_server_name, config.proxy_url)
        on_proxy = is_proxy(config.address, self.settings.proxy)
        ours = on_proxy or config.server == record.proxy
        original = (record.original or self._known_to_proxy()) if ours else current
        if original and current.proxy_url:
            # Release 0.1.0 left `proxy-url` in the kubeconfig, and out of the record.
            original = replace(original, proxy_url=current.proxy_url)
        state = KubeletState(
            current=current,
            on_proxy=on_proxy,
            proxy=self._proxy,
            original=original,
            restart_owed=record.pending == current,
            restarts=record.restarts,
            reverted_at=record.reverted_at,
        )
        return _Files(data, config, record, state)

    def _known_to_proxy(self) -> ServerConfig | None:
        address = self._balancer.load()
        if address is None or is_proxy(address, self.settings.proxy):
            return None
        return ServerConfig(f"https://{address}")

    def _move(self, files: _Files, target: ServerConfig, reverted_at: float | None = None) -> None:
        """Edit the kubeconfig and restart the kubelet. Until both are done the record says so."""
        content = kubelet.edited(files.data, files.config.cluster_name, target)
        now = time.time()
        record = Record(
            original=files.state.original,
            proxy=self._proxy.server if target == self._proxy else files.record.proxy,
            pending=target,
            restarts=recent(files.record.restarts, now),
            reverted_at=reverted_at or files.record.reverted_at,
        )
        self._records.save(record)
        if content != files.data:
            _on_disk(kubelet.replace, self.settings.kubeconfig, files.data, content)
        record = replace(record, restarts=(*record.restarts, now))
        self._records.save(record)
        log.info("restarting the kubelet", server=target.server)
        kubelet.restart(self.settings.restart_command)
        self._records.save(replace(record, pending=None, unconfirmed=True))

    def _confirm(self, result: RoundResult) -> RoundResult:
        """Wait for the restarted kubelet's heartbeat, and take it off the proxy if none comes.

        A path that works for us can still fail the kubelet, which has flags and a sandbox of its
        own.
        """
        files = _on_disk(self._read)
        state = files.state
        try:
            renewed = self._await_heartbeat(state.current)
        except (PathError, BusyError):  # Not the kubelet's fault. The next round looks again.
            return result
        if renewed is None:
            return RoundResult(RoundOutcome.PROXY_LEAVING)
        if renewed:
            self._records.save(replace(files.record, unconfirmed=False))
            return result
        log.warning("the kubelet has sent no heartbeat", server=state.current.server)
        original = state.original
        if state.on_proxy and original and PathProbe(self._credentials).works(original):
            self._move(files, original, reverted_at=time.time())
            return RoundResult(RoundOutcome.REVERTED)
        return RoundResult(RoundOutcome.NO_HEARTBEAT)

    def _await_heartbeat(self, path: ServerConfig) -> bool | None:
        """Whether the kubelet renews its Lease in time. With no Lease to go by, True.

        None once there is a hold, since setup then waits for this round to end.
        """
        began, wait = time.monotonic(), self.settings.confirm_within
        first = read_lease(self._credentials, path) if wait else None
        if first is None:
            return True
        # A kubelet renews four times in a lease's duration, which an operator may have raised.
        wait = max(wait, min(first.lease_seconds / 2, MAX_CONFIRM_WITHIN))
        while time.monotonic() - began < wait:
            if self._is_held():
                return None
            gevent.sleep(min(HEARTBEAT_POLL, self.settings.interval))
            if read_lease(self._credentials, path) != first:
                return True
        return False


def _on_disk(work: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Run a file operation off the event loop. Raises TimeoutError if the disk has stalled."""
    return DISK.call("using the kubelet's kubeconfig", work, *args, timeout=DISK_TIMEOUT)


@contextmanager
def _locked(kubeconfig: Path) -> Iterator[None]:
    """Exclude other runs of repoint. The lock is on the folder, since the file gets replaced."""
    try:
        folder = _on_disk(os.open, kubeconfig.parent, os.O_RDONLY)
    except OSError as error:
        raise SettingError(f"cannot read {kubeconfig}: {describe(error)}") from error
    try:
        wait_until(lambda: try_lock(folder), LOCK_TIMEOUT)
        if not try_lock(folder):
            raise RepointError("another kubegate repoint is at work")
        yield
    finally:
        os.close(folder)
