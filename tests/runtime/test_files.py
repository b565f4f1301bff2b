import errno
import json
import os
import stat
import threading
from weakref import WeakValueDictionary

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubegate.runtime import files
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.files import Reloading, write_atomically
from kubegate.runtime.state import StateFile, decode_state
from kubegate.runtime.tasks import wait_until
from kubegate.runtime.threads import DISK


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path, monkeypatch):
    path = tmp_path / "file"
    write_atomically(path, b"old", mode=0o640)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"old", 0o640)
    assert os.listdir(tmp_path) == ["file"]


def test_reloading_follows_a_symlink_swap_and_keeps_the_last_good_value(tmp_path):
    current = tmp_path / "current"
    number = Reloading([current], lambda: int(current.read_text()))

    def swap(text):
        (tmp_path / text).write_text(text)
        (tmp_path / "next").symlink_to(text)
        (tmp_path / "next").replace(current)
        return number.get(), number.problem is None

    assert number.get() is None
    assert "no such file" in number.problem
    assert [swap("1"), swap("broken"), swap("2")] == [(1, True), (1, False), (2, True)]


def test_reloading_tries_again_after_running_out_of_descriptors(tmp_path):
    outcomes = [OSError(errno.EMFILE, "Too many open files"), "loaded"]

    def load():
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    value = Reloading([tmp_path], load)
    assert [value.get(), value.get(), value.get()] == [None, "loaded", "loaded"]


def test_state_comes_back_and_a_missing_file_is_no_problem(tmp_path):
    state = StateFile(tmp_path / "new" / "state.json", 1)
    assert (state.load(dict), state.problem) == (None, None)
    assert state.save({"a": 1})
    assert StateFile(state.path, 2).load(dict) == {"version": 1, "a": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "Expecting value"), ("[]", "expected fields"), ('{"version": 2}', "version 2")],
)
def test_damaged_state_is_reported_and_ignored(tmp_path, content, cause):
    state = StateFile(tmp_path / "state.json", 1)
    state.path.write_text(content)
    assert state.load(dict) is None
    assert cause in state.problem


def test_a_save_that_failed_is_reported_and_works_later(tmp_path):
    (tmp_path / "folder").write_text("in the way")
    state = StateFile(tmp_path / "folder" / "state.json", 1)
    assert not state.save({"a": 1})
    assert "cannot write" in state.problem
    (tmp_path / "folder").unlink()
    assert (state.save({"a": 1}), state.problem) == (True, None)


KEYS = st.sampled_from(["version", "items"])
JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@given(JSON.map(lambda value: json.dumps(value).encode()) | st.binary())
def test_any_file_gives_state_or_a_value_error(data):
    try:
        items = decode_state(data, 1, lambda document: list(document["items"]))
    except ValueError:
        return
    assert json.loads(data)["version"] == 1
    assert isinstance(items, list)


def test_a_slow_disk_starves_no_value_that_shares_its_file_with_another(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_instances", WeakValueDictionary())
    path = tmp_path / "kubeconfig"
    path.write_text("old")
    values = [Reloading([path], path.read_text) for _ in range(3)]
    files.poll_files(30)
    path.write_text("rotated")

    disk_answers, stamp = threading.Event(), files._stamp
    monkeypatch.setattr(files, "_stamp", lambda path: disk_answers.wait(30) and stamp(path))
    for _ in values:  # In each round, the first check outlasts the poll.
        disk_answers.clear()
        files.poll_files(0)
        disk_answers.set()
        wait_until(lambda: not DISK.is_busy(f"reading {path}"), 30)
    assert [value.get() for value in values] == ["rotated"] * 3


def test_an_impossible_file_name_is_a_problem_and_stops_no_poll(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_instances", WeakValueDictionary())
    path = tmp_path / "a\0b"  # A kubeconfig can name one.
    value = Reloading([path], lambda: read_bytes(path))
    files.poll_files(30)
    assert "not a usable file name" in value.problem
