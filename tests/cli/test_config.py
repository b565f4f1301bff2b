import codecs
from ipaddress import ip_network
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.main import main
from cli.options import parse_cidr
from kubegate.runtime.durations import parse_duration
from tests.cli.commands import settings

GATE = "gate --node-ip 127.0.0.1"


def test_flags_beat_the_environment_which_beats_the_file(config_file, monkeypatch):
    def state_dir(flags=""):
        return str(settings(f"proxy {flags}")["state_dir"])

    assert state_dir() == "/var/lib/kubegate"
    config_file.write_text("state-dir: /top\n")
    assert state_dir() == "/top"
    config_file.write_text("proxy: {state-dir: /section}\nstate-dir: /top\n")
    assert state_dir() == "/section"
    monkeypatch.setenv("KUBEGATE_STATE_DIR", "/general")
    assert state_dir() == "/general"
    monkeypatch.setenv("KUBEGATE_PROXY_STATE_DIR", "/specific")
    assert state_dir() == "/specific"
    assert state_dir("--state-dir /flag") == "/flag"


def test_a_repeatable_option_takes_its_whole_list_from_one_source(config_file, monkeypatch):
    def inside(flags=""):
        return list(map(str, settings(f"{GATE} {flags}")["inside"]))

    config_file.write_text("inside: 10.1.0.0/16\n")
    assert inside() == ["10.1.0.0/16"]
    monkeypatch.setenv("KUBEGATE_INSIDE", "10.2.0.0/16, fd00::/8 10.3.0.1")
    assert inside() == ["10.2.0.0/16", "fd00::/8", "10.3.0.1/32"]
    assert inside("--inside 10.4.0.0/16") == ["10.4.0.0/16"]


YAML = "# Ours.\ngate:\n  proxy-protocol: off  # For now.\n  workers: 2\n  ticket-key: [k.pub]\n"
JSON = '{\n\t"gate": {"proxy_protocol": " off", "workers": "2", "ticket-key": "k.pub"}\n}'


@pytest.mark.parametrize(
    "data",
    [
        YAML.encode(),
        JSON.encode(),
        codecs.BOM_UTF8 + YAML.replace("\n", "\r\n").encode(),
        YAML.encode("utf-16"),
        f"---\n{YAML}tunnel:\nproxy: {{listen: not this command's business}}\n".encode(),
    ],
    ids=["yaml", "json", "windows", "utf-16", "other sections"],
)
def test_a_file_reads_the_same_however_it_was_saved(config_file, data):
    config_file.write_bytes(data)
    read = settings(GATE)
    assert (read["proxy_protocol"], read["workers"]) == ("off", 2)
    assert (config_file.parent / "k.pub",) in read.values()


def test_sections_nest_as_commands_do(config_file):
    config_file.write_text("ticket:\n  kubeconfig: /a\n  issue:\n    ttl: 1h30m\n")
    assert settings("ticket issue --key k --subject s")["ttl"] == 5400
    assert settings("ticket kubeconfig --ticket-file t")["kubeconfig"] == Path("/a")


def test_setup_takes_no_shared_setting_for_a_request(config_file, monkeypatch):
    config_file.write_text(
        "mode: enforce\nundo: true\nnode-ip: [10.0.0.1, 'fd00::1']\nsetup: {timeout: 10m}\n"
    )
    monkeypatch.setenv("KUBEGATE_APPLY", "true")
    monkeypatch.setenv("KUBEGATE_SETUP_PROXY_PROTOCOL", "optional")
    read = settings("setup control-plane")
    assert [read[name] for name in ("mode", "undo", "node_ip", "apply")] == [
        None,
        False,
        (),
        False,
    ]
    assert (read["timeout"], read["proxy_protocol"]) == (600, "optional")


def test_a_shared_key_may_belong_to_another_command(config_file):
    config_file.write_text("node-ip: 10.0.0.1\nlog-format: json\n")
    assert settings("proxy")["log_format"] == "json"


@pytest.mark.parametrize(
    ("line", "variables", "text", "named"),
    [
        ("proxy", {}, "state-dri: /x", ["state-dri in", "did you mean 'state-dir'"]),
        ("proxy", {}, "prxy: {listen: 1}", ["prxy in", "did you mean 'proxy'"]),
        ("proxy", {}, "proxy: {mode: audit}", ["proxy.mode in", "config.yaml"]),
        ("proxy", {}, "proxy: on", ["proxy in", "key: value"]),
        ("proxy", {}, "listen: [a, b]", ["listen in", "one plain value"]),
        ("proxy", {}, "state-dir: ''", ["state-dir in", "empty"]),
        ("proxy", {}, 'state-dir: "a\\0"', ["state-dir in", "control character"]),
        ("proxy", {}, "state-dir: true", ["state-dir in", "in quotes"]),
        ("proxy", {}, "a: [", ["config.yaml", "line 1"]),
        ("proxy", {}, "proxy: {listen: '127.0.0.1:99999'}", ["proxy.listen in", "99999"]),
        ("proxy --config /nowhere.yaml", {}, "", ["/nowhere.yaml does not exist"]),
        ("proxy", {"KUBEGATE_LOG_FORMAT": "xml"}, "", ["KUBEGATE_LOG_FORMAT", "'xml'"]),
        ("agent --pod-cidr 10.0.0.0/33", {}, "", ["--pod-cidr", "10.0.0.0/33"]),
        ("agent --pod-cidr 10.0.0.1/8", {}, "", ["--pod-cidr", "write 10.0.0.0/8"]),
        ("agent --pod-cidr 10.0.0.0/8,fd00::/8", {}, "", ["--pod-cidr", "repeat the flag"]),
        ("tunnel --node-ip cp1", {}, "", ["--node-ip", "'cp1'"]),
        ("gate", {"KUBEGATE_PORT": "65536"}, "", ["KUBEGATE_PORT", "not a port"]),
        ("repoint --interval 15", {}, "", ["--interval", "'15'", "15s"]),
        ("repoint --interval 0s", {}, "", ["--interval", "more than zero"]),
        ("proxy --lisen x", {}, "", ["--lisen", "--listen"]),
        ("prox", {}, "", ["'prox'", "did you mean 'proxy'"]),
    ],
)
def test_a_bad_setting_gives_one_line_that_names_it(
    config_file, monkeypatch, capsys, line, variables, text, named
):
    config_file.write_text(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(line.split()) == 2
    [sentence] = capsys.readouterr().err.splitlines()
    assert sentence.startswith("kubegate: ")
    for words in named:
        assert words in sentence


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("500ms", 0.5), ("1.5m", 90), ("1h30m", 5400), ("7d", 604800)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "5", "-5s", "5 s", "1h30", "5S", "infs", "1e3s", "\u0665s"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_a_mapped_range_is_its_ipv4_range():
    assert parse_cidr("::ffff:10.0.0.0/104") == ip_network("10.0.0.0/8")


@given(st.text("0123456789.:/fmshd%", max_size=24) | st.ip_addresses().map(str))
def test_a_value_is_read_or_refused_by_name(text):
    for parse in (parse_cidr, parse_duration):
        try:
            parse(text)
        except ValueError as error:
            refusal = str(error)
        else:
            continue
        assert repr(text) in refusal


@pytest.mark.parametrize("command", ["agent", "tunnel --node-ip 127.0.0.1"])
@pytest.mark.parametrize(
    ("old", "new"), [("grace", "drain-timeout"), ("silence", "silence-timeout")]
)
def test_an_earlier_name_works_in_every_place(config_file, monkeypatch, command, old, new):
    name = command.split()[0]

    def seconds(flags=""):
        return settings(f"{command} {flags}")[new.replace("-", "_")]

    config_file.write_text(f"{old}: 1s\n")
    assert seconds() == 1
    config_file.write_text(f"{old}: 1s\n{name}: {{{old}: 2s}}\n")
    assert seconds() == 2
    config_file.write_text(f"{name}: {{{new}: 3s, {old}: 2s}}\n")
    assert seconds() == 3
    for number, variable in enumerate([old, f"{name}_{old}", f"{name}_{new}"], start=4):
        monkeypatch.setenv(f"kubegate_{variable}".replace("-", "_").upper(), f"{number}s")
        assert seconds() == number
    assert (seconds(f"--{old} 7s"), seconds(f"--{new}=8s")) == (7, 8)


def test_a_shared_setting_of_the_release_reaches_the_same_commands(config_file, monkeypatch):
    config_file.write_text("silence-timeout: 2s\ngrace: 3s\n")
    monkeypatch.setenv("KUBEGATE_DRAIN_TIMEOUT", "4s")
    agent, proxy = settings("agent"), settings("proxy")
    assert (agent["silence_timeout"], agent["drain_timeout"]) == (10, 3)
    assert (proxy["silence_timeout"], proxy["drain_timeout"]) == (2, 4)
