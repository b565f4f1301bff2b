"""What the daemons share: being a daemon, moving bytes, and the facts of a cluster."""

from kubegate import compat

__version__ = "0.2.0"

compat.install()
