import os

import pytest

from tests.lab import Network, tools

# Started first, so that no worker begins one of them when the others are nearly done.
LONGEST = [
    "test_install",
    "test_failover_faults",
    "test_chaos",
    "test_lockdown",
    "test_joining",
]


def pytest_collection_modifyitems(items):
    rank = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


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
