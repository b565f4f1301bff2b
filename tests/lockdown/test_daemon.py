"""When the daemon loads its table. tests/cluster runs it with the real nft."""

from types import SimpleNamespace

from gateway.lockdown import daemon, nft
from gateway.lockdown.plan import LockdownSettings, NodeRole, Peers


def test_a_table_that_is_flushed_as_soon_as_it_is_loaded_is_loaded_again(tmp_path, monkeypatch):
    loads = []
    monkeypatch.setattr(nft, "load", loads.append)
    monkeypatch.setattr(nft, "rules", lambda: "the table" if len(loads) > 1 else "")
    monkeypatch.setattr(daemon, "INSPECT_SECONDS", 0)
    view = SimpleNamespace(peers=Peers)
    lockdown = daemon.LockdownDaemon(LockdownSettings(NodeRole.WORKER), tmp_path, lambda _: view)
    for _ in range(4):
        lockdown._step()
    assert len(loads) == 2
