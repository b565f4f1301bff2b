"""The link's tests use the sockets and the leak checks of the wire's."""

from tests.wire.conftest import bench

__all__ = ["bench"]
