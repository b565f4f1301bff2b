"""What the playbooks do before they reach a node. tests/cluster/test_ansible.py has the rest."""

import re
import shutil

import pytest
import yaml

from tests.ansible.playbooks import FOLDER, Run, write_inventory
from tests.support import REPOSITORY

ROLE = FOLDER / "roles/kubegate"
PUBLIC = "-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEA\n-----END PUBLIC KEY-----\n"
SECRET = "bm90IGEgcmVhbCBrZXk"
PRIVATE = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
GOOD = {"kubegate_load_balancers": ["192.0.2.2", "2001:db8::/64"], "kubegate_public_key": "key.pub"}


def install(folder, variables, control_planes=("cp1",), workers=("w1",)):
    (folder / "key.pub").write_text(PUBLIC)
    (folder / "key").write_text(PRIVATE)
    groups = dict.fromkeys(control_planes), dict.fromkeys(workers)
    return Run("install.yml", write_inventory(folder, *groups, GOOD | variables), "-v")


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
    run = install(tmp_path, variables, workers=["cp1"]).ends(2)
    assert [cause for _, _, cause in causes if not run.says(cause)] == [], run.output
    assert run.says("cp1 is in both")
    assert not run.says("Reach the nodes")


@pytest.mark.parametrize("given", ["key", PRIVATE], ids=["as a file", "as the value"])
def test_a_private_key_is_refused_and_not_logged(tmp_path, given):
    run = install(tmp_path, {"kubegate_public_key": given}).ends(2)
    assert run.says("The private key stays on your machine")
    assert SECRET not in run.output
