"""The error for a bad setting, and the wording of an error's cause for an operator."""

import os


class SettingError(Exception):
    """A flag, variable or file is wrong. The message is one sentence that names it."""


def describe(error: BaseException) -> str:
    """The cause in a few words, without the "[Errno 111]" that Python puts in front."""
    if isinstance(error, OSError) and error.strerror:
        cause = error.strerror[0].lower() + error.strerror[1:]
        named = isinstance(error.filename, str | os.PathLike)
        return f"{error.filename}: {cause}" if named else cause
    return str(error) or type(error).__name__
