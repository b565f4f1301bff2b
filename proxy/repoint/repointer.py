"""One round of repoint: look, decide, and carry it out so that a crash at any point is mended."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import gevent

from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime import log
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.files import try_lock
from kubegate.runtime.tasks import wait_until
from kubegate.runtime.threads import DISK
from kubegate.wire.address import HostPort
from proxy.balancer import SavedBalancer, is_proxy
from proxy.repoint import kubelet
from proxy.repoint.decision import Decision, Outcome, Situation, decide, recent
from proxy.repoint.edit import EditError, Endpoint
from proxy.repoint.proof import Proofs
from proxy.repoint.record import Record, RecordFile

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Every kubeadm certificate has this name, and none has 127.0.0.1 unless it was asked for.
SERVER_NAME = "kubernetes"
# A proxy that is only being restarted is back within this time, and costs no kubelet restart.
SECOND_LOOK = 5.0
LOCK_TIMEOUT = 30.0


class RepointError(Exception):
    """A round could not be completed. The message is a sentence for the operator."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    kubeconfig: Path
    state_dir: Path
    proxy: HostPort
    restart_command: str
    interval: float


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    failures: tuple[str, ...] = ()
    """Why each path that was tried did not work."""


@dataclass(frozen=True)
class _Files:
    data: bytes
    config: Kubeconfig
    record: Record
    situation: Situation


class Repointer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._credentials = Credentials(settings.kubeconfig)
        self._records = RecordFile(settings.kubeconfig)
        self._balancer = SavedBalancer(settings.state_dir)
        self._proxy = Endpoint(f"https://{settings.proxy}", SERVER_NAME)

    def reconcile(self) -> Result:
        """Raises RepointError, or SettingError if the kubeconfig cannot be read."""
        if _on_disk((self.settings.kubeconfig.parent / "manifests/kube-apiserver.yaml").exists):
            return Result(Outcome.CONTROL_PLANE)
        with self._round():
            files, decision, proofs = self._look()
            if decision.outcome is Outcome.TO_ORIGINAL:
                gevent.sleep(min(SECOND_LOOK, self.settings.interval))
                files, decision, proofs = self._look()
            if proofs.control_plane:
                return Result(Outcome.CONTROL_PLANE)
            if decision.target is not None:
                self._move(files, decision.target)
            return Result(decision.outcome, tuple(proofs.failures))

    def undo(self) -> Endpoint | None:
        """Put the original back and forget it. Returns it, or None if nothing had to change."""
        with self._round():
            files = self._read()
            original = files.situation.original
            if original is None:
                raise RepointError(
                    f"{self.settings.kubeconfig} points at the proxy and its original server is "
                    "not known; write the balancer's URL into it by hand"
                )
            changes = original != files.situation.current or files.situation.restart_owed
            if changes:
                self._move(files, original)
            self._records.path.unlink(missing_ok=True)
            return original if changes else None

    @contextmanager
    def _round(self) -> Iterator[None]:
        try:
            with _locked(self.settings.kubeconfig):
                yield
        except EditError as error:
            raise RepointError(f"cannot edit {self.settings.kubeconfig}: {error}") from error
        except (OSError, kubelet.RestartError) as error:
            raise RepointError(describe(error)) from error

    def _look(self) -> tuple[_Files, Decision, Proofs]:
        files, proofs = _on_disk(self._read), Proofs(self._credentials)
        return files, decide(files.situation, proofs.works, time.time()), proofs

    def _read(self) -> _Files:
        data = read_bytes(self.settings.kubeconfig)
        config, record = Kubeconfig.parse(data, self.settings.kubeconfig), self._records.load()
        current = Endpoint(config.server, config.tls_server_name)
        on_proxy = is_proxy(config.address, self.settings.proxy)
        ours = on_proxy or config.server == record.proxy
        situation = Situation(
            current=current,
            on_proxy=on_proxy,
            proxy=self._proxy,
            original=(record.original or self._known_to_proxy()) if ours else current,
            restart_owed=record.pending == current,
            restarts=record.restarts,
        )
        return _Files(data, config, record, situation)

    def _known_to_proxy(self) -> Endpoint | None:
        address = self._balancer.load()
        if address is None or is_proxy(address, self.settings.proxy):
            return None
        return Endpoint(f"https://{address}")

    def _move(self, files: _Files, target: Endpoint) -> None:
        """Note the intent, edit, restart, and only then strike the note."""
        content = kubelet.edited(files.data, files.config.cluster_name, target)
        now = time.time()
        record = Record(
            original=files.situation.original,
            proxy=self._proxy.server if target == self._proxy else files.record.proxy,
            pending=target,
            restarts=recent(files.record.restarts, now),
        )
        self._records.save(record)
        if content != files.data:
            _on_disk(kubelet.replace, self.settings.kubeconfig, files.data, content)
        record = replace(record, restarts=(*record.restarts, now))
        self._records.save(record)
        log.info("restarting the kubelet", server=target.server)
        kubelet.restart(self.settings.restart_command)
        self._records.save(replace(record, pending=None))


def _on_disk(work: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Run a file operation off the event loop. A round can do nothing until the disk answers."""
    return DISK.call("using the kubelet's kubeconfig", work, *args, timeout=None)


@contextmanager
def _locked(kubeconfig: Path) -> Iterator[None]:
    """Keep the service and a run by hand apart. The lock is the folder's: the file is replaced."""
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
