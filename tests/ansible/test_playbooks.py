"""What the playbooks do before they reach a node. tests/cluster/test_ansible.py has the rest."""

import re
import shutil
import sys

import pytest
import yaml

from tests.ansible.playbooks import FOLDER, Run, write_inventory
from tests.support import REPOSITORY

ROLE = FOLDER / "roles/kubegate"
PUBLIC = "-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEA\n-----END PUBLIC KEY-----\n"
SECRET = "bm90IGEgcmVhbCBrZXk"
PRIVATE = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
GOOD = {"kubegate_load_balancers": ["192.0.2.2", "2001:db8::/64"], "kubegate_public_key": "key.pub"}


def install(folder, variables, worker="w1", **worker_variables):
    """Run the playbook on hosts that are all down."""
    (folder / "key.pub").write_text(PUBLIC)
    (folder / "key").write_text(PRIVATE)
    (ssh := folder / "ssh").write_text("#!/bin/sh\necho the host is down >&2; exit 255\n")
    ssh.chmod(0o755)
    groups = {"cp1": None}, {worker: worker_variables}
    settings = GOOD | variables | {"ansible_ssh_executable": str(ssh)}
    return Run("install.yml", write_inventory(folder, *groups, settings), "-v")


@pytest.mark.parametrize("playbook", ["install.yml", "remove.yml"])
def test_the_syntax_with_the_example_inventory(tmp_path, playbook):
    inventory = tmp_path / "inventory.yml"
    shutil.copy(FOLDER / "example/inventory.yml", inventory)
    Run(playbook, inventory, "--syntax-check").ends(0)


def test_only_builtin_modules_are_used():
    text = "".join(path.read_text() for path in FOLDER.rglob("*.yml") if path.stem != "inventory")
    assert set(re.findall(r"(?m)^[ -]*(\w+\.\w+)\.\w+:", text)) == {"ansible.builtin"}


def test_each_variable_is_known_to_the_check_and_to_the_manual():
    defaults = yaml.safe_load((ROLE / "defaults/main.yml").read_text())
    known = yaml.safe_load((ROLE / "vars/main.yml").read_text())["_kubegate_variables"]
    page = (REPOSITORY / "docs/ansible.md").read_text()
    described = re.findall(r"(?m)^\| `(kubegate_\w+)` \|", page)
    assert set(known) == set(described) == {*defaults, "kubegate_batches"}


@pytest.mark.parametrize(
    "variables",
    [{}, {"kubegate_load_balancers": "none", "kubegate_enforce": "no", "kubegate_public_key": ""}],
)
def test_good_variables_get_as_far_as_the_nodes(tmp_path, variables):
    assert install(tmp_path, variables).ends(4).says("the host is down")


def test_every_bad_variable_is_named_before_any_node_is_reached(tmp_path):
    causes = [
        ("load_balancers", None, "Set kubegate_load_balancers"),
        ("pod_cidrs", ["pods"], "kubegate_pod_cidrs: pods is not an IP address or range"),
        ("lockdwon", True, "There is no variable kubegate_lockdwon"),
        ("lockdown", "maybe", "kubegate_lockdown must be true or false"),
        ("balancer_tasks", "lb.yml", "kubegate_balancer_tasks: there is no file"),
        ("balancer_timeout", "5m", "must be a number of seconds"),
        ("control_plane_flags", ["--mode=audit"], "must leave --mode"),
        ("public_key", "", "Set kubegate_public_key"),
    ]
    variables = {f"kubegate_{name}": value for name, value, _ in causes}
    run = install(tmp_path, variables, worker="cp1").ends(2)
    assert [cause for _, _, cause in causes if not run.says(cause)] == [], run.output
    assert run.says("cp1 is in both")
    assert not run.says("Reach the nodes")


@pytest.mark.parametrize("given", ["key", PRIVATE], ids=["as a file", "as the value"])
def test_a_private_key_is_refused_and_not_logged(tmp_path, given):
    run = install(tmp_path, {"kubegate_public_key": given}).ends(2)
    assert run.says("The private key stays on your machine")
    assert SECRET not in run.output


def test_a_slip_in_one_hosts_variables_is_named_too(tmp_path):
    run = install(tmp_path, {}, kubegate_lockdwon=True).ends(2)
    assert run.says("There is no variable kubegate_lockdwon")
    assert not run.says("Reach the nodes")


SHARED_HAPROXY = """\
backend api-staging
    server s1 198.51.100.1:6443 check
backend api
    server cp1 192.0.2.11:6443 check inter 2s weight 3{0}
  # server old 192.0.2.10:6443 check
\tserver cp2 192.0.2.12:6443 check backup{0}  # In the other zone.

listen other
    server o1 198.51.100.2:6443 check
"""


def test_the_haproxy_example_edits_one_backend_and_takes_that_back(tmp_path):
    edit, _reload = yaml.safe_load((FOLDER / "example/haproxy.yml").read_text())
    file = tmp_path / "haproxy.cfg"
    file.write_text(SHARED_HAPROXY.format(""))
    edit["ansible.builtin.replace"] |= {"path": str(file), "validate": "test -s %s"}

    def task(backend, to_gates):
        settings = {"haproxy_backend": backend, "kubegate_to_gates": to_gates}
        return edit | {"vars": edit["vars"] | settings}

    keep = {"ansible.builtin.copy": {"src": str(file), "dest": str(tmp_path / "switched")}}
    tasks = [task("api", True), task("api", True), keep, task("api", False), task("apj", True)]
    playbook = tmp_path / "playbook.yml"
    playbook.write_text(yaml.safe_dump([{"hosts": "lb", "gather_facts": False, "tasks": tasks}]))
    here = {
        "ansible_connection": "local",
        "ansible_become": False,
        "ansible_python_interpreter": sys.executable,
        "ansible_remote_tmp": str(tmp_path),
    }
    run = Run(playbook, write_inventory(tmp_path, {}, {}, {}, balancers={"lb": here})).ends(2)

    assert run.says("ok=4"), run.output
    switched = SHARED_HAPROXY.format(" send-proxy-v2 port 9443")
    assert (tmp_path / "switched").read_text() == switched
    assert file.read_text() == SHARED_HAPROXY.format("")
