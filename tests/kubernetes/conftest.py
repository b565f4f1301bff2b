import pytest
from hypothesis import strategies as st

from demo.api_server import ApiServer
from demo.store import Store
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort


def json_values(*words):
    """Any JSON, rich in the keys and values that the code under test looks for."""
    text = st.sampled_from(words) | st.text(max_size=4)
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=5),
        max_leaves=15,
    )


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def api_server(authority, store):
    identity = authority.api_server("cp1", "127.0.0.1")
    with ApiServer(HostPort("127.0.0.1", 0), authority, identity, store) as server:
        yield server


@pytest.fixture
def kubeconfig(authority, api_server):
    return authority.kubeconfig("operator", authority.admin(), f"https://{api_server.address}")


@pytest.fixture
def api(kubeconfig, api_server):
    return Api(Credentials(kubeconfig), api_server.address)


@pytest.fixture
def tasks():
    tasks = Tasks()
    yield tasks
    tasks.stop()
    assert not tasks.failure.ready()
