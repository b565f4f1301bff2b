"""What Helm makes of the chart. It needs Helm from the lab's tools, and no cluster."""

import subprocess

import pytest
import yaml

import cli.agent
import cli.tunnel
from kubegate import __version__
from tests.lab import tools
from tests.lab.tenant import CHART, EXAMPLE, pod_spec

SERVERS = "agent.servers={a.example:443,[fd00::1]:8180}"


def helm_template(*values):
    command = [tools.HELM, "template", "kubegate", CHART, "--namespace=kubegate"]
    command += [f"--set={value}" for value in values]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def render(*values):
    result = helm_template(SERVERS, *values)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def parsed(command, container):
    """The container's arguments, as the real command reads them."""
    arguments = [
        flag.replace("$(POD_IP)", "fd00::2").replace("$(NODE_IP)", "10.0.0.1")
        for flag in container["args"][1:]
    ]
    return command.make_context(command.name, arguments).params


def granted_to_agents(documents):
    bindings = (each for each in documents if each["kind"].endswith("Binding"))
    names = {b["roleRef"]["name"] for b in bindings if b["subjects"][0]["kind"] == "ServiceAccount"}
    return [
        rule for d in documents if d["metadata"]["name"] in names for rule in d.get("rules", [])
    ]


@pytest.mark.parametrize("kind", ["DaemonSet", "Deployment"])
def test_the_agents_of_each_kind(kind):
    documents = render(f"agent.kind={kind}", "agent.nodePorts={9100}", "agent.serverName=b.example")
    spec = pod_spec(documents)
    flags = parsed(cli.agent.command, spec["containers"][0])
    assert list(map(str, flags["servers"])) == ["a.example:443", "[fd00::1]:8180"]
    assert (flags["node_ports"], flags["server_name"]) == ((9100,), "b.example")
    assert flags["relay"] == (kind == "Deployment")
    assert {kind, "PodDisruptionBudget"} <= {each["kind"] for each in documents}
    assert spec["priorityClassName"].startswith("system-")
    assert ({"operator": "Exists"} in spec["tolerations"]) == (kind == "DaemonSet")
    assert granted_to_agents(documents) == []


def test_listing_pods_is_granted_only_on_request():
    documents = render("agent.declaredNodePorts=true")
    assert parsed(cli.agent.command, pod_spec(documents)["containers"][0])["in_cluster"]
    assert granted_to_agents(documents) == [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}
    ]


def test_the_example_and_the_chart_fit_each_other_and_this_release():
    documents, (tunnel,) = (
        render(),
        pod_spec(list(yaml.safe_load_all(EXAMPLE.read_text())))["initContainers"],
    )
    spec, flags = pod_spec(documents), parsed(cli.tunnel.command, tunnel)
    assert flags["agent_service_account"] == ("kubegate", spec["serviceAccountName"])
    token = spec["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]
    assert flags["agent_audience"] == token["audience"]
    assert tunnel["image"] == spec["containers"][0]["image"] == f"localhost/kubegate:{__version__}"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([], "agent.servers is empty"),
        (["agent.servers={https://a.example}"], "is not HOST"),
        (["agent.servers=a.example"], "/agent/servers"),
        ([SERVERS, "agent.kind=daemonset"], "/agent/kind"),
        ([SERVERS, "agent.server=a"], "'server'"),
        ([SERVERS, "agent.proxy.url=http://me:secret@proxy"], "agent.proxy.secretName"),
    ],
)
def test_a_slip_is_named(values, named):
    result = helm_template(*values)
    assert result.returncode
    assert named in result.stderr
