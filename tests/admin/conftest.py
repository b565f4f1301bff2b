import pytest

from demo.workspace import Workspace
from tests.admin.specimen import Specimen


@pytest.fixture(scope="module")
def workspace():
    with Workspace() as workspace:
        yield workspace


@pytest.fixture(scope="module")
def _running(workspace):
    return Specimen(workspace).start().wait_live()


@pytest.fixture
def daemon(_running):
    return _running.says()
