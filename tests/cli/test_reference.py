import re

from cli.config import options_of
from tests.cli.commands import leaves, settings
from tests.cli.reference import MARKER, PAGE, reference


def test_the_page_lists_the_real_options():
    assert PAGE.read_text().partition(MARKER)[2] == reference(), "run `make docs`"


def test_every_option_is_explained():
    unexplained = [
        f"{name} --{key}"
        for name, command in leaves().items()
        for key, option in options_of(command).items()
        if not option.help and not option.hidden
    ]
    assert not unexplained


def test_the_example_file_is_read_as_the_page_says(config_file):
    config_file.write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    assert settings("gate")["mode"] == "audit"
    assert settings("tunnel")["accept_relays"] is False
    assert settings("agent")["log_format"] == "json"
    assert settings("proxy")["log_level"] == "warning"
    assert settings("ticket issue --key k --subject s")["ttl"] == 8 * 3600
