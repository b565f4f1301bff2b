"""The entry point of the self-contained build."""

import os
import signal
import sys

# This build's OpenSSL does not know where the host keeps its CA roots.
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Flatcar
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL, Fedora, Amazon Linux
    "/etc/ssl/ca-bundle.pem",  # SUSE
)

if __name__ == "__main__":
    # The kernel drops a signal for which process 1 has no handler, and a daemon sets its own only
    # after its imports. A pod that is deleted meanwhile would wait out its grace period.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    for bundle in filter(os.path.isfile, CA_BUNDLES):
        os.environ.setdefault("SSL_CERT_FILE", bundle)
    # The command's own path, however it was called: `setup` writes this into the units.
    sys.argv[0] = os.path.join(os.path.dirname(os.path.dirname(sys.executable)), "bin", "kubegate")

    from cli.start import main

    sys.exit(main())
