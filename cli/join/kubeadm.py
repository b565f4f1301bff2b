"""Running kubeadm. The token goes into a private file that lasts only as long as it runs.

A control plane's certificate key is useless without that token. It is an argument unless there is
a --config, since kubeadm takes few of the operator's flags beside one.
"""

import base64
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from cli.setup import api_server
from cli.setup.steps import Machine, StepError
from kubegate.cluster.objects import Object
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

# kubeadm bounds each of its own waits by minutes, but not the pulling of images.
JOIN_TIMEOUT_SECONDS = 3600
UPLOAD_SECONDS = 2 * 3600  # After this long, the cluster deletes the certificates of an upload.
_OWN_FLAGS = ("--token", "--discovery-file", "--discovery-token", "--tls-bootstrap-token")


@dataclass(frozen=True)
class ControlPlane:
    certificate_key: str
    port: int
    patches: str | None


def require_installed() -> None:
    if shutil.which("kubeadm") is None:
        raise SettingError("there is no kubeadm on PATH; install it, the kubelet and a runtime")


class Arguments:
    """What the operator added for `kubeadm join`. A slip in it raises SettingError."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = [word for word in words if word != "--"]
        if flag := next((flag for flag in _OWN_FLAGS if self._values(flag)), None):
            raise SettingError(f"leave out {flag}: the line brings its own token and discovery")
        if any(word.partition("=")[0] == "--dry-run" for word in self._words):
            raise SettingError("leave out --dry-run: the daemons would be set up for real")
        files = self._values("--config")
        self._documents = _read_configuration(Path(files[-1])) if files else []

    @property
    def advertise_address(self) -> str | None:
        endpoint = (self._join().get("controlPlane") or {}).get("localAPIEndpoint") or {}
        flags = self._values("--apiserver-advertise-address")
        return flags[-1] if flags else endpoint.get("advertiseAddress")

    def complete(
        self, folder: Path, discovery: Path, ignored: Sequence[str], role: ControlPlane | None
    ) -> list[str]:
        """All arguments. kubeadm takes few flags beside --config, so a copy of that gets ours."""
        listed = (self._join().get("nodeRegistration") or {}).get("ignorePreflightErrors") or []
        theirs = [*listed, *",".join(self._values("--ignore-preflight-errors")).split(",")]
        ours = [] if "all" in theirs else [f"--ignore-preflight-errors={name}" for name in ignored]
        if self._documents:
            return [*ours, *self._words, f"--config={self._amended(folder, discovery, role)}"]
        ours.append(f"--discovery-file={discovery}")
        if role:
            ours += ["--control-plane", f"--apiserver-bind-port={role.port}"]
            ours += [f"--patches={role.patches}"] if role.patches else []
            ours += [f"--certificate-key={role.certificate_key}"] if role.certificate_key else []
        return [*ours, *self._words]

    def _amended(self, folder: Path, discovery: Path, role: ControlPlane | None) -> Path:
        join = self._join()
        join["discovery"] = {"file": {"kubeConfigPath": str(discovery)}}
        if role:
            own = join["controlPlane"] = join.get("controlPlane") or {}
            own["localAPIEndpoint"] = {"bindPort": role.port} | (own.get("localAPIEndpoint") or {})
            if role.certificate_key:
                own["certificateKey"] = role.certificate_key
            if role.patches:
                join.setdefault("patches", {"directory": role.patches})
        return _write(folder / "kubeadm.yaml", *self._documents)

    def _join(self) -> Object:
        return next((each for each in self._documents if each["kind"] == "JoinConfiguration"), {})

    def _values(self, flag: str) -> list[str]:
        pairs = zip(self._words, [*self._words[1:], ""], strict=False)
        return [
            following if word == flag else word.partition("=")[2]
            for word, following in pairs
            if word.partition("=")[0] == flag
        ]


def join(
    arguments: Arguments,
    server: HostPort,
    ca: bytes,
    token: str,
    ignored: Sequence[str] = (),
    role: ControlPlane | None = None,
) -> None:
    """Run `kubeadm join` with file discovery. Token discovery would go back to the balancer."""
    authority = base64.b64encode(ca).decode()
    cluster = {"server": f"https://{server}", "certificate-authority-data": authority}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kubernetes", "cluster": cluster}],
        "users": [{"name": "bootstrap", "user": {"token": token}}],
        "contexts": [{"name": "join", "context": {"cluster": "kubernetes", "user": "bootstrap"}}],
        "current-context": "join",
    }
    with _private_folder() as folder:
        discovery = _write(folder / "discovery.conf", kubeconfig)
        command = ["kubeadm", "join", *arguments.complete(folder, discovery, ignored, role)]
        try:
            code = subprocess.run(command, timeout=JOIN_TIMEOUT_SECONDS).returncode
        except subprocess.TimeoutExpired:
            raise StepError(f"kubeadm has not finished in {JOIN_TIMEOUT_SECONDS} s") from None
    if code:
        raise StepError("kubeadm failed; mend what it says above, and run the line again")


def upload_certificates(machine: Machine, kubeconfig: Path, cluster_configuration: str) -> str:
    """Store this control plane's CAs in the cluster, and return the key that encrypts them."""
    key = secrets.token_hex(32)
    # Without the cluster's settings, kubeadm would miss an external etcd's files.
    cluster = yaml.safe_load(cluster_configuration)
    init = {"apiVersion": cluster["apiVersion"], "kind": "InitConfiguration", "certificateKey": key}
    if pod := api_server.read_pod(machine):
        init["localAPIEndpoint"] = {"advertiseAddress": pod.advertise_address}
    with _private_folder() as folder:
        config = _write(folder / "kubeadm.yaml", init, cluster)
        flags = ["--upload-certs", "--skip-certificate-key-print", f"--kubeconfig={kubeconfig}"]
        machine.run("kubeadm", "init", "phase", "upload-certs", *flags, f"--config={config}")
    return key


def _read_configuration(path: Path) -> list[Object]:
    try:
        documents = [each for each in yaml.safe_load_all(read_text(path)) if each]
        joins = [each for each in documents if each["kind"] == "JoinConfiguration"]
        sections = [each.get(key) for each in joins for key in ("controlPlane", "nodeRegistration")]
        usable = len(joins) == 1 and all(isinstance(each, dict | None) for each in sections)
    except (yaml.YAMLError, LookupError, TypeError):
        usable = False
    if not usable:
        raise SettingError(f"--config: {path} is not YAML with one JoinConfiguration")
    return documents


@contextmanager
def _private_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kubegate-join-") as name:
        yield Path(name)


def _write(path: Path, *documents: object) -> Path:
    path.write_text(api_server.dump(*documents))
    return path
