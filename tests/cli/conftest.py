import os

import pytest

from cli import config


@pytest.fixture(autouse=True)
def config_file(monkeypatch, tmp_path):
    """Stands for /etc/kubegate/config.yaml, and does not exist until a test writes it."""
    for name in [name for name in os.environ if name.startswith("KUBEGATE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(config, "DEFAULT_FILE", tmp_path / "config.yaml")
    return config.DEFAULT_FILE
