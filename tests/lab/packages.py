"""Installing software on a lab host without installing it on this machine."""

import os
import subprocess
import sys
from pathlib import Path

from tests.lab import tools
from tests.lab.hosts import Host, LabError

_PRIVATE_FOLDERS = ("/usr", "/opt")
_MOUNTS = f"""
for folder in {" ".join(_PRIVATE_FOLDERS)}; do
    layer=/run/.layers$folder
    mkdir -p $layer/upper $layer/scratch
    mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/scratch layer $folder
done
mount -t tmpfs -o mode=755 tmpfs /var/cache
mkdir -p /var/lib/dpkg/info /var/lib/dpkg/updates /var/lib/apt/lists/partial /var/log/apt
# Owned by another package, these are safe from the removal of ours.
printf "%s\\n" /. /opt /usr /usr/bin /usr/share /usr/share/doc >/var/lib/dpkg/info/libc6.list
"""
_FIELDS = ("Package", "Status", "Maintainer", "Architecture", "Version")


def make_installable(host: Host) -> None:
    """Give a host a /usr and an /opt that are copied on write, and a dpkg database of its own.

    The database knows only libc6. Call this before starting what should see the installed files.
    """
    host.run(["sh", "-ec", _MOUNTS])
    if shares_programs(host):
        raise LabError(f"{host.name} still shares /usr or /opt with this machine")
    stanza = "".join(f"{field}: ${{{field}}}\n" for field in _FIELDS) + "Description: libc\n"
    query = ["dpkg-query", "--show", f"--showformat={stanza}", "libc6"]
    host.write("/var/lib/dpkg/status", subprocess.check_output(query))


def shares_programs(host: Host) -> bool:
    """Whether software that is installed on the host would land on this machine."""
    return any(host.path(each).stat().st_dev == os.stat(each).st_dev for each in _PRIVATE_FOLDERS)


def without_checkout() -> dict[str, str]:
    """The `env` for a command on such a host, so that `kubegate` is the one installed there."""
    ours = str(Path(sys.executable).parent)
    lab = [folder for folder in tools.environment()["PATH"].split(":") if folder != ours]
    return {"PATH": ":".join(lab), "PYTHONPATH": ""}
