"""Our own credentials, reloaded as their files rotate, and a peer's identity in a certificate."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.x509.oid import NameOID

from kubegate.cluster.kubeconfig import DataOrPath, Kubeconfig
from kubegate.cluster.plugin import run_credential_plugin
from kubegate.runtime.documents import decode_text, read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.runtime.files import Reloading
from kubegate.runtime.status import CertificateInfo
from kubegate.wire.certificates import TlsBundle

NODES_GROUP = "system:nodes"
NODE_PREFIX = "system:node:"
RELAYS_GROUP = "kubegate:relays"


def groups(certificate: x509.Certificate) -> list[str]:
    """The Kubernetes groups of a certificate, which are its organizations."""
    return _subject(certificate, NameOID.ORGANIZATION_NAME)


def common_name(certificate: x509.Certificate) -> str:
    """The certificate's common name. Of several it is the last, as in Kubernetes."""
    return "".join(_subject(certificate, NameOID.COMMON_NAME)[-1:])


def node_name(certificate: x509.Certificate | None) -> str | None:
    """The Node that a verified certificate belongs to, if it is a kubelet's."""
    if certificate is None or NODES_GROUP not in groups(certificate) or relay_name(certificate):
        return None
    user = common_name(certificate)
    return user.removeprefix(NODE_PREFIX) or None if user.startswith(NODE_PREFIX) else None


def relay_name(certificate: x509.Certificate | None) -> str | None:
    """The name of the relay agent that a verified certificate belongs to, if it is one's."""
    if certificate is None or RELAYS_GROUP not in groups(certificate):
        return None
    return common_name(certificate) or None


def is_current(certificate: x509.Certificate, now: float) -> bool:
    """Whether `now` lies within the certificate's validity."""
    begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return begins.timestamp() <= now < ends.timestamp()


def _subject(certificate: x509.Certificate, part: x509.ObjectIdentifier) -> list[str]:
    try:
        return [str(found.value) for found in certificate.subject.get_attributes_for_oid(part)]
    except (ValueError, TypeError):  # cryptography parses a name only when asked for it.
        return []


class Credentials:
    """A CA bundle, a certificate with its key, and a token, reloaded when their files change.

    Each keeps its last good value. A missing or bad file sets `problem`, and raises nothing. `cert`
    and `key` take the place of the kubeconfig's pair; `ca_file` adds to its CA. `loaded` takes the
    place of the kubeconfig's file, which is then not read.
    """

    def __init__(
        self,
        kubeconfig: Path | None,
        cert: DataOrPath | None = None,
        key: DataOrPath | None = None,
        ca_file: Path | None = None,
        *,
        context: str | None = None,
        token: DataOrPath | None = None,
        loaded: Kubeconfig | None = None,
    ) -> None:
        self._path = loaded.path if loaded else kubeconfig
        self.impersonation = loaded.impersonation if loaded else []
        self._cert, self._key, self._ca_file, self._given_token = cert, key, ca_file, token
        self._kubeconfig = Reloading(
            _files(kubeconfig),
            lambda: Kubeconfig.load(kubeconfig, context) if kubeconfig else loaded,
        )
        self._authorities = Reloading(lambda: self._watched(*self._ca_sources()), self._load_ca)
        self._pair = Reloading(lambda: self._watched(*self._pair_sources()), self._load_pair)
        self._token = Reloading(lambda: self._watched(self._token_source()), self._load_token)
        # TLS contexts are cached by the identity of their TlsBundle, so these are made only once.
        self._parts: tuple[object, object] = (None, None)
        self._bundle: TlsBundle | None = None
        self._anonymous: TlsBundle | None = None

    @classmethod
    def for_command(cls, path: Path, context: str | None = None) -> Self:
        """Load a person's kubeconfig, and run its credential plugin. Raises SettingError."""
        kubeconfig = Kubeconfig.load(path, context)
        given = run_credential_plugin(kubeconfig)
        return cls(path, given.cert, given.key, context=context, token=given.token)._checked()

    @classmethod
    def of(cls, kubeconfig: Kubeconfig) -> Self:
        """As `for_command`, for the context that `load_kubeconfig` has found."""
        given = run_credential_plugin(kubeconfig)
        return cls(None, given.cert, given.key, token=given.token, loaded=kubeconfig)._checked()

    def _checked(self) -> Self:
        self._load_ca()
        self._load_pair()
        self._load_token()
        return self

    @property
    def problem(self) -> str | None:
        """Why one of the files cannot be used as it is now, or None."""
        self.bundle()
        self.token()
        parts = (self._kubeconfig, self._authorities, self._pair, self._token)
        return next((part.problem for part in parts if part.problem), None)

    @property
    def kubeconfig_missing(self) -> bool:
        """Whether the kubeconfig's file does not exist, as before the node has joined."""
        self.kubeconfig()
        return self._kubeconfig.missing

    def kubeconfig(self) -> Kubeconfig | None:
        return self._kubeconfig.get()

    def bundle(self) -> TlsBundle | None:
        """The CAs and our certificate, either of which may be missing. None if both are."""
        authorities, pair = self._authorities.get(), self._pair.get()
        if (authorities, pair) != self._parts:
            self._parts = (authorities, pair)
            chain, key = (pair.chain, pair.key) if pair else ((), None)
            self._anonymous = TlsBundle(authorities) if authorities else None
            self._bundle = TlsBundle(authorities or (), chain, key) if pair else self._anonymous
        return self._bundle

    def client_bundle(self, *, anonymous: bool = False) -> TlsBundle | None:
        """The bundle to dial with. It omits an expired certificate, so a ticket still works."""
        bundle = self.bundle()
        if anonymous or bundle is None or bundle.certificate is None:
            return self._anonymous
        usable = bundle.authorities and is_current(bundle.certificate, time.time())
        return bundle if usable else self._anonymous

    def certificate(self) -> x509.Certificate | None:
        bundle = self.bundle()
        return bundle.certificate if bundle else None

    def token(self) -> str | None:
        return self._token.get()

    def certificates(self, name: str, *, with_ca: bool = True) -> list[CertificateInfo]:
        """For a status page: our certificate as `name`, and the CA that lasts longest as "ca"."""
        bundle = self.bundle() or TlsBundle()
        by_expiry = sorted(bundle.authorities, key=lambda ca: ca.not_valid_after_utc)
        shown = {name: bundle.certificate, "ca": by_expiry[-1] if by_expiry and with_ca else None}
        return [
            CertificateInfo(
                use,
                common_name(found),
                found.not_valid_before_utc.timestamp(),
                found.not_valid_after_utc.timestamp(),
            )
            for use, found in shown.items()
            if found is not None
        ]

    def _watched(self, *sources: DataOrPath | None) -> list[Path]:
        # Embedded data changes with the kubeconfig, but counts only once that has been read.
        is_read = self.kubeconfig() and not self._kubeconfig.problem
        return _files(self._path if is_read else None, *sources)

    def _ca_sources(self) -> list[DataOrPath]:
        kubeconfig = self.kubeconfig()
        return [ca for ca in (kubeconfig.ca if kubeconfig else None, self._ca_file) if ca]

    def _pair_sources(self) -> tuple[DataOrPath | None, DataOrPath | None]:
        kubeconfig = None if self._cert else self.kubeconfig()
        return (kubeconfig.certificate, kubeconfig.key) if kubeconfig else (self._cert, self._key)

    def _token_source(self) -> DataOrPath | None:
        kubeconfig = self.kubeconfig()
        return self._given_token or (kubeconfig.token if kubeconfig else None)

    def _load_ca(self) -> Sequence[x509.Certificate]:
        sources = self._ca_sources()
        # --ca-file may have stood in until the kubeconfig came, and been removed since.
        present = [ca for ca in sources if isinstance(ca, bytes) or ca.exists()] or sources
        return tuple(
            authority
            for source in present
            for authority in self._parse(source, ca=self._read(source)).authorities
        )

    def _load_pair(self) -> TlsBundle | None:
        cert, key = self._pair_sources()
        if cert is None:
            return None
        # The kubelet keeps both in one file behind a symlink, which a second read might find moved.
        apart = None if key is None or key == cert else self._read(key)
        return self._parse(cert, cert=self._read(cert), key=apart)

    def _load_token(self) -> str | None:
        source = self._token_source()
        if source is None:
            return None
        token = self._read(source).decode().strip()
        if not token or not all("!" <= character <= "~" for character in token):
            raise SettingError(f"{self._origin(source)}: the token is not one word of ASCII")
        return token

    def _parse(
        self,
        source: DataOrPath,
        *,
        ca: bytes | None = None,
        cert: bytes | None = None,
        key: bytes | None = None,
    ) -> TlsBundle:
        try:
            return TlsBundle.parse(ca, cert, key)
        except ValueError as error:
            raise SettingError(f"{self._origin(source)}: {error}") from None

    def _read(self, source: DataOrPath) -> bytes:
        data = source if isinstance(source, bytes) else read_bytes(source)
        return decode_text(data, self._origin(source)).encode()

    def _origin(self, source: DataOrPath) -> str:
        return str(source if isinstance(source, Path) else self._path)


def _files(*sources: DataOrPath | None) -> list[Path]:
    return [source for source in sources if isinstance(source, Path)]
