"""Turns a sentence into HTML in which a line never ends inside a name, an address or an option."""

import re

from markupsafe import Markup, escape

from admin.formatting import escaped

# Browsers break after a hyphen or a slash, and so inside kube-apiserver, --pod-cidr and 10.0.0.0/8.
_BREAKABLE = re.compile(r"[-/:]\S")
_AFTER_SLASH = re.compile(r"(?<=\w/)(?=\D)")
_PHONE_LINE_LENGTH = 30
_SPACE = re.compile("( )")
_COMMAND = re.compile("`([^`]+)`")


def words(text: str) -> Markup:
    """The text, escaped, with each word that a browser would break in a span of its own."""
    return Markup().join(map(_word, _SPACE.split(escaped(str(text)))))


def _word(word: str) -> Markup:
    if not _BREAKABLE.search(word):
        return escape(word)
    # A path that is longer than a phone's line has to break, and does so after a slash.
    pieces = _AFTER_SLASH.split(word) if len(word) > _PHONE_LINE_LENGTH else [word]
    return Markup('<span class="word">{}</span>').format(Markup("<wbr>").join(pieces))


def with_commands(text: str) -> Markup:
    """As `words`, with what stands between backticks as code."""
    return Markup().join(
        Markup("<code>{}</code>").format(words(part)) if index % 2 else words(part)
        for index, part in enumerate(_COMMAND.split(text))
    )
