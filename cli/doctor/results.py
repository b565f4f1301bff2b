"""What a check can say."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

_NAMES_SHOWN = 5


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


def some(names: Collection[object]) -> str:
    shown = ", ".join(map(str, list(names)[:_NAMES_SHOWN]))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown
