"""The kubeconfig edit changes two values and nothing else."""

import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.repoint.edit import EditError, ServerConfig, point_at

ORIGINAL = ServerConfig("https://lb.example:6443")
PROXY = ServerConfig("https://127.0.0.1:7443", "kubernetes")

BLOCK = """\
# Written for nœud-1.
apiVersion: v1
clusters:
- name: other
  cluster:
    server: https://lb.example:6443
- cluster:
    certificate-authority: pki/ca.crt
    server: https://lb.example:6443  # the balancer
    extensions: [{name: note, extension: {server: unrelated}}]
  name: main

current-context: main
"""
DOCUMENT = yaml.safe_load(BLOCK)
FORMS = {
    "block": BLOCK,
    "crlf": BLOCK.replace("\n", "\r\n"),
    "bom": "\ufeff" + BLOCK,
    "single quotes": BLOCK.replace(ORIGINAL.server, f"'{ORIGINAL.server}'"),
    "double quotes": BLOCK.replace(ORIGINAL.server, f'"{ORIGINAL.server}"'),
    "no last line break": f"clusters:\n- name: main\n  cluster:\n    server: {ORIGINAL.server}",
    "flow": f"clusters: [{{name: main, cluster: {{server: {ORIGINAL.server}}}}}]\n",
    "json": json.dumps(DOCUMENT),
    "indented json": json.dumps(DOCUMENT, indent=2),
    "json with tabs": json.dumps(DOCUMENT, indent="\t"),
}


def settings_of(text):
    return yaml.safe_load(text.replace("\t", " "))["clusters"][-1]["cluster"]


def test_only_two_lines_change():
    assert point_at(BLOCK, "main", PROXY) == BLOCK.replace(
        "https://lb.example:6443  # the balancer\n",
        "https://127.0.0.1:7443  # the balancer\n    tls-server-name: kubernetes\n",
    )


@pytest.mark.parametrize("form", FORMS)
def test_there_and_back_gives_the_same_bytes(form):
    moved = point_at(FORMS[form], "main", PROXY)
    assert settings_of(moved)["server"] == PROXY.server
    assert settings_of(moved)["tls-server-name"] == PROXY.server_name
    assert point_at(moved, "main", ORIGINAL) == FORMS[form]


@pytest.mark.parametrize("form", [form for form in FORMS if "json" in form])
def test_json_stays_json(form):
    assert json.loads(point_at(FORMS[form], "main", PROXY))["current-context"] == "main"


def test_line_ends_stay_crlf():
    assert "\n" not in point_at(FORMS["crlf"], "main", PROXY).replace("\r\n", "")


@pytest.mark.parametrize(
    "cluster",
    [
        "\n    tls-server-name: api.example\n    server: https://a",
        "\n    tls-server-name:\n    server: >-\n      https://a\n    proxy-url: http://b",
        " {tls-server-name: api.example, server: 'https://a'}",
    ],
)
def test_an_existing_name_is_replaced_or_removed(cluster):
    text = f"clusters:\n- name: main\n  cluster:{cluster}\n"
    assert settings_of(point_at(text, "main", PROXY))["tls-server-name"] == "kubernetes"
    assert "tls-server-name" not in settings_of(point_at(text, "main", ORIGINAL))


def test_an_ipv6_server_is_quoted():
    endpoint = ServerConfig("https://[::1]:7443", "kubernetes")
    assert settings_of(point_at(FORMS["flow"], "main", endpoint))["server"] == endpoint.server


def test_a_value_shared_with_another_cluster_is_not_touched():
    text = "clusters:\n- {name: a, cluster: &c {server: x}}\n- {name: main, cluster: *c}\n"
    with pytest.raises(EditError, match="anchors"):
        point_at(text, "main", PROXY)


def test_an_error_does_not_quote_the_file():
    with pytest.raises(EditError) as caught:
        point_at("users: [{token: hunter2", "main", PROXY)
    assert "hunter2" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(list(FORMS.values())), st.data())
def test_a_damaged_file_is_edited_rightly_or_refused(text, data):
    at = data.draw(st.integers(0, len(text)))
    noise = data.draw(st.text(":-{}[],&*!#'\"|>? \n\tx1", max_size=4))
    damaged = text[:at] + noise + text[at + data.draw(st.integers(0, 8)) :]
    with contextlib.suppress(EditError):
        assert PROXY.server in point_at(damaged, "main", PROXY)
