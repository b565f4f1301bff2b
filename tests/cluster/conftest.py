import os

import pytest

from tests.lab import Network, tools


@pytest.fixture(scope="session", autouse=True)
def _lab_can_run():
    if obstacle := tools.obstacle():
        message = f"the lab cannot run here: {obstacle}"
        if os.environ.get("CI") == "true":
            pytest.fail(message, pytrace=False)
        pytest.skip(message)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for network in Network.recent:
            report.sections.extend(network.log_tails())
    return report
