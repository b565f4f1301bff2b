import json
import logging

import gevent
import pytest

from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff, TokenBucket

HOSTILE = 'x\n2026-01-01 INFO forged \x1b[2J" \u202e'


@pytest.fixture
def lines(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    return lambda: capsys.readouterr().err.splitlines()


def test_outside_text_stays_one_quoted_value(lines):
    log.configure("text")
    log.info("seen", name=HOSTILE, port=443, nothing=None)
    log.debug("hidden")
    (line,) = lines()
    assert line.endswith(f"INFO    seen name={json.dumps(HOSTILE)} port=443")
    assert line.isascii()
    assert line.isprintable()


def test_json_lines_hold_the_fields_and_a_librarys_text(lines):
    log.configure("json")
    log.warning("seen", name=HOSTILE, long="y" * 10**6)
    logging.getLogger("library").warning("100%s", HOSTILE)
    ours, theirs = map(json.loads, lines())
    assert (ours["level"], ours["event"], ours["name"]) == ("warning", "seen", HOSTILE)
    assert len(ours["long"]) == log.MAX_VALUE_LENGTH
    assert (theirs["event"], theirs["text"]) == ("library message", f"100{HOSTILE}")


def test_noise_becomes_a_few_lines_and_an_exact_count(lines):
    log.configure("json")
    noise = log.RateLimited("noise", burst=2, interval=0.01)
    for number in range(1000):
        noise.add("odd" if number % 2 else "even")
    gevent.sleep(0.05)
    *first, summary = [line for line in map(json.loads, lines()) if "noise" in line["event"]]
    assert [line["reason"] for line in first] == ["even", "odd"]
    assert (summary["count"], summary["reasons"]) == (998, "even:499,odd:499")


def test_backoff_doubles_to_its_ceiling_and_starts_over():
    backoff = Backoff(1, 4)
    for ceiling in (1, 2, 4, 4):
        assert ceiling / 2 <= backoff.next() <= ceiling
    backoff.reset()
    assert backoff.next() <= 1


def test_a_bucket_allows_a_burst_and_then_its_rate():
    bucket = TokenBucket(rate=1, burst=2)
    taken = [bucket.take(now) for now in (100, 100, 100, 101, 101, 999, 999, 999)]
    assert taken == [True, True, False, True, False, True, True, False]
