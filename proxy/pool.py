"""The set of backends: one for each member and one for the balancer, kept current."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kubegate.cluster.members import Members
from kubegate.runtime.tasks import Greenlet, Tasks
from kubegate.runtime.threads import DISK
from kubegate.wire.address import HostPort
from proxy.backend import Backend, BackendPath
from proxy.balancer import SavedBalancer, is_proxy, named_balancer
from proxy.credentials import ProxyCredentials
from proxy.health import ANSWERING, SERVING
from proxy.monitor import BackendMonitor
from proxy.settings import ProxySettings

REFRESH_INTERVAL = 2.0


class BackendPool:
    """Starts and stops a BackendMonitor for each backend, as members come and go."""

    def __init__(
        self,
        settings: ProxySettings,
        credentials: ProxyCredentials,
        on_change: Callable[[BackendPath], None],
    ) -> None:
        self.backends: list[Backend] = []
        self._settings, self._credentials, self._on_change = settings, credentials, on_change
        self._members = Members(
            settings.state_dir / "proxy-members.json", settings.servers, self._reconcile
        )
        self._saved_balancer = SavedBalancer(settings.state_dir)
        self._balancer = settings.balancer or self._saved_balancer.load()
        self._config: object = None
        self._monitors: dict[tuple[HostPort, bool], tuple[BackendMonitor, Greenlet]] = {}
        self._tasks: Tasks | None = None

    @property
    def problems(self) -> list[str]:
        return list(filter(None, (self._members.problem, self._saved_balancer.file.problem)))

    @property
    def fleet_size(self) -> int:
        return max((monitor.fleet_size for monitor, _ in self._monitors.values()), default=0)

    def start(self, tasks: Tasks) -> None:
        self._tasks = tasks
        tasks.every("members", REFRESH_INTERVAL, self.refresh)

    def refresh(self) -> None:
        """Take up new credentials, and bring the backends and what is saved up to date."""
        if self._credentials.changed():
            for monitor, _ in self._monitors.values():
                monitor.reconnect()
        config = self._credentials.node.kubeconfig()
        if config is not None and config is not self._config and not self._settings.balancer:
            with suppress(TimeoutError):  # The next refresh asks again.
                label, listen = f"reading repoint's record of {config.path}", self._settings.listen
                named = DISK.call(label, named_balancer, config, listen, timeout=REFRESH_INTERVAL)
                self._config, self._balancer = config, named or self._balancer
        self._reconcile()
        if self._balancer is not None:
            self._saved_balancer.save(self._balancer)
        self._members.age({b.address for b in self.backends if b.health.state in ANSWERING})
        self._mark_unlisted()

    def _mark_unlisted(self) -> None:
        for backend in self.backends:
            backend.unlisted = self._members.is_retired(backend.address)

    def _reconcile(self) -> None:
        names = {(member.address, False): member.name for member in self._members.all()}
        # A kubeconfig may name a control plane itself, which is then no last resort.
        if self._balancer is not None and (self._balancer, False) not in names:
            names[self._balancer, True] = ""
        for key in self._monitors.keys() - names.keys():
            monitor, task = self._monitors[key]
            if not monitor.backend.load:  # Its clients are still judged by its health.
                del self._monitors[key]
                task.kill(block=False)
        for key, name in names.items():
            if key not in self._monitors and not is_proxy(key[0], self._settings.listen):
                self._add(*key)
            if name and key in self._monitors:
                self._monitors[key][0].backend.name = name
        self.backends = [monitor.backend for monitor, _ in self._monitors.values()]
        self._mark_unlisted()

    def _add(self, address: HostPort, is_balancer: bool) -> None:
        assert self._tasks
        backend = Backend(address, self._settings, self._changed, is_balancer=is_balancer)
        on_members = partial(self._members.learn, address)
        monitor = BackendMonitor(
            backend, self._credentials, on_members, partial(self._is_wanted, backend)
        )
        task = self._tasks.spawn_for_peer(f"monitor {address}", monitor.run)
        self._monitors[address, is_balancer] = monitor, task

    def _is_wanted(self, backend: Backend) -> bool:
        """Whether to stay connected to it. The balancer is wanted only while it is needed.

        A link from every node through the balancer would load the gates for nothing.
        """
        if not backend.is_balancer or backend.load:
            return True
        return not any(b.health.state in SERVING and not b.is_balancer for b in self.backends)

    def _changed(self, changed: BackendPath) -> None:
        if not changed.backend.is_balancer:
            for backend in self.backends:
                if backend.is_balancer:
                    backend.probe_now()
        self._on_change(changed)
