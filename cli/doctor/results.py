"""What a check can say."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"  # Worth knowing, and perhaps meant.
    SKIPPED = "skipped"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    text: str
    cure: str = ""


def ok(text: str) -> Result:
    return Result(Verdict.OK, text)


def note(text: str, cure: str = "") -> Result:
    return Result(Verdict.NOTE, text, cure)


def skipped(why: str) -> Result:
    return Result(Verdict.SKIPPED, why)


def problem(text: str, cure: str) -> Result:
    return Result(Verdict.PROBLEM, text, cure)
