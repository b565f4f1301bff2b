"""Kubeconfigs and config files read the same however they were written, or say what is wrong."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.documents import MAX_DOCUMENT_BYTES, parse_document, read_document
from kubegate.runtime.errors import SettingError
from tests.kubernetes.conftest import json_values
from tests.support import REPOSITORY

SAMPLE = (REPOSITORY / "tests/samples/kubelet.conf").read_text()
PATH = Path("/etc/kubernetes/kubelet.conf")
CA_LINE = next(line for line in SAMPLE.splitlines() if "authority" in line)


def parse(text, context=None):
    return Kubeconfig.parse(text if isinstance(text, bytes) else text.encode(), PATH, context)


def test_reads_what_the_kubelet_writes():
    config = parse(SAMPLE)
    assert config.address == ("api.example.com", 6443)
    assert config.ca.startswith(b"the cluster's CA")
    assert config.certificate == Path("/var/lib/kubelet/pki/kubelet-client-current.pem")
    assert config.cluster is config.document["clusters"][0]["cluster"]


FORMS = {
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "bom": SAMPLE.encode("utf-8-sig"),
    "utf-16": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": SAMPLE.encode("utf-16-be"),
    "utf-32": SAMPLE.encode("utf-32"),
    "comments": "# für den Kubelet\n" + SAMPLE.replace("\n", "  # why\n"),
    "trailing tabs": SAMPLE.replace("\n", " \t\n"),
    "document markers": f"---\n{SAMPLE}---\n",
    "json with tabs": json.dumps(yaml.safe_load(SAMPLE), indent="\t"),
    "json with a comment": "# kubelet\n" + json.dumps(yaml.safe_load(SAMPLE)),
    "json with slashes": "// kubelet\n" + json.dumps(yaml.safe_load(SAMPLE), indent=2),
    "a key repeated alike": SAMPLE + "kind: Config\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form):
    assert parse(FORMS[form]) == parse(SAMPLE)


def test_embedded_data_may_be_folded_and_beats_a_file():
    folded = (
        "    certificate-authority: ca.crt\n    certificate-authority-data: |\n      YW\n      I="
    )
    assert parse(SAMPLE.replace(CA_LINE, folded)).ca == b"ab"


def test_relative_names_start_from_the_kubeconfig():
    config = parse(SAMPLE.replace(CA_LINE, "    certificate-authority: pki/ca.crt"))
    assert config.ca == Path("/etc/kubernetes/pki/ca.crt")


@pytest.mark.parametrize(
    ("server", "address", "prefix"),
    [
        ("https://lb", ("lb", 443), ""),
        ("lb:6443", ("lb", 6443), ""),
        ("https://[FD00::1]:6443/", ("fd00::1", 6443), ""),
        ("https://lb/k8s/clusters/c1", ("lb", 443), "/k8s/clusters/c1"),
    ],
)
def test_server_forms(server, address, prefix):
    config = parse(SAMPLE.replace("https://api.example.com:6443", server))
    assert (config.address, config.path_prefix) == (address, prefix)


SEVERAL = """
clusters:
- {name: 1, cluster: {server: "https://one"}}
- {name: off, cluster: {server: "https://two"}}
users:
- {name: u, user: {token: abc}}
contexts:
- {name: a, context: {cluster: 1}}
- {name: b, context: {cluster: off, user: u}}
"""


def test_the_current_context_is_chosen_unless_another_is_asked_for():
    text = SEVERAL + "current-context: b"
    assert (parse(text).server, parse(text).token) == ("https://two", b"abc")
    assert (parse(text, "a").server, parse(text, "a").token) == ("https://one", None)


def test_a_discovery_file_needs_no_context():
    assert parse('clusters: [{name: "", cluster: {server: "https://lb"}}]').address.host == "lb"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a kubeconfig"),
        ("- SECRET", "must hold a mapping"),
        (SEVERAL, "current-context is not set"),
        (SEVERAL + "current-context: c", "no context named 'c' (it has 'a', 'b')"),
        (SAMPLE + "---\n" + SAMPLE, "2 YAML documents"),
        (SAMPLE + SAMPLE, "sets 'clusters' twice (again on line"),
        ('{"token": "SECRET", "token": "x"}', "sets 'token' twice"),
        (SAMPLE + "    token: 'SECRET", "not valid YAML or JSON at line 21"),
        (SAMPLE + "\ttoken: SECRET", "use spaces, not tabs"),
        (f"```yaml\n{SAMPLE}```", "remove the ``` lines"),
        (SAMPLE.replace(" ", "\N{NO-BREAK SPACE}", 1), "no-break spaces"),
        (SAMPLE + "    token: !!int SECRET", "not valid YAML"),
        (SAMPLE + "    token: [SECRET]", "token must be a single value"),
        (SAMPLE + "    client-key-data: SECRET!", "client-key-data is not base64"),
        (SAMPLE + "    client-key-data: DATA+OMITTED", "kubectl config view --raw"),
        (SAMPLE.replace("https://api.example.com:6443", "ftp://u:SECRET@h"), "server is not a URL"),
        (SAMPLE.replace(":6443", ":99999"), "server is not a URL"),
        (SAMPLE.replace("server:", "sever:"), "has no server"),
        (b"kind: Config\n# \xfc SECRET", "not UTF-8 text (line 2)"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_an_error_names_the_file_and_the_cause_and_no_secret(text, cause):
    with pytest.raises(SettingError) as caught:
        parse(text)
    message = str(caught.value)
    assert message.startswith(str(PATH))
    assert cause in message
    assert "SECRET" not in message
    assert "\n" not in message


def test_its_repr_holds_no_secret():
    assert "SECRET" not in repr(parse(SAMPLE + "    token: SECRET"))


def test_only_what_json_would_type_is_typed():
    text = b"a: off\nb: 2001:0:0:0:0:0:0:1\nc: 2030-01-01\nd: 0600\ne: true\nf: 2\ng:"
    expected = ["off", "2001:0:0:0:0:0:0:1", "2030-01-01", "0600", True, 2, None]
    assert list(parse_document(text, "config").values()) == expected


def test_files_that_cannot_be_read(tmp_path):
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(MAX_DOCUMENT_BYTES + 1)
    for name, cause in {"none": "does not exist", ".": "directory", "huge": "larger"}.items():
        with pytest.raises(SettingError, match=cause):
            read_document(tmp_path / name)


@given(st.integers(0, len(SAMPLE)), st.integers(0, 20), st.binary(max_size=8))
def test_a_damaged_file_raises_only_setting_error(at, lost, noise):
    with suppress(SettingError):
        assert parse(SAMPLE[:at].encode() + noise + SAMPLE[at + lost :].encode()).server


@given(st.sampled_from(["clusters", "users", "contexts"]), json_values("name", "cluster", "user"))
def test_any_shape_raises_only_setting_error(key, value):
    with suppress(SettingError):
        assert parse(json.dumps(yaml.safe_load(SAMPLE) | {key: value})).server
