import pytest

from cli.setup import services


@pytest.mark.parametrize(("main_pid", "replaced"), [("8", True), ("7", False), ("0", False)])
def test_only_a_new_main_process_is_a_successor(machine, monkeypatch, main_pid, replaced):
    monkeypatch.setattr(services, "HANDOVER_SECONDS", 0)
    machine.units["kubegate-gate.service"]["MainPID"] = main_pid
    assert services.await_successor(machine, "kubegate-gate.service", "7") is replaced
