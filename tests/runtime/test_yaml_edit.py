import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kubegate.runtime.yaml_edit import SharedValueError, YamlEditError, set_value

KEYS = st.sampled_from(["a", "b", "on"])
SCALARS = st.sampled_from([1, True, "word", "off", "::1", "it's: #1", "/a/path", "http://a:1"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2)
DOCUMENTS = st.dictionaries(KEYS, st.dictionaries(KEYS, VALUES))
WRITERS = {
    "block": yaml.safe_dump,
    "flow": lambda document: yaml.safe_dump(document, default_flow_style=True),
    "crlf": lambda document: yaml.safe_dump(document).replace("\n", "\r\n"),
    "json": lambda document: json.dumps(document, indent="\t"),
}


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=40)
@given(DOCUMENTS, KEYS, KEYS, VALUES)
def test_any_key_of_any_document_can_be_set(form, document, section, key, value):
    edited = set_value(WRITERS[form](document), [section, key], value)
    read = json.loads if form == "json" else yaml.safe_load
    assert read(edited) == document | {section: document.get(section, {}) | {key: value}}


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=40)
@given(DOCUMENTS.filter(bool), VALUES)
def test_adding_a_key_and_removing_it_gives_the_same_text(form, document, value):
    text = WRITERS[form](document)
    assert set_value(set_value(text, ["new"], value), ["new"], None) == text


def test_comments_stay_and_a_new_key_follows_the_one_named():
    text = "# Ours.\nlist:\n- a: 1  # one\n  # two\n  b: 2\n"
    edited = set_value(text, ["list", 0, "c"], "x", after="a")
    assert edited == "# Ours.\nlist:\n- a: 1  # one\n  c: x\n  # two\n  b: 2\n"


def test_a_shared_value_is_left_alone():
    with pytest.raises(SharedValueError):
        set_value("a: &both {key: 1}\nb: *both\n", ["b", "key"], 2)


@pytest.mark.parametrize("text", ["a: [hunter2", "a: hunter2", "[hunter2]"])
def test_an_error_does_not_quote_the_text(text):
    with pytest.raises(YamlEditError) as caught:
        set_value(text, ["a", "key"], 1)
    assert "hunter2" not in str(caught.value)
