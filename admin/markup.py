"""Turns a sentence into HTML in which a line never ends inside a name, an address or an option."""

import re

from markupsafe import Markup, escape

from admin.formatting import escaped

# Browsers break after a hyphen or a slash, and so inside kube-apiserver, --pod-cidr and 10.0.0.0/8.
_BREAKABLE = re.compile(r"[-/:]\S")
_SPACE = re.compile("( )")
_COMMAND = re.compile("`([^`]+)`")


def words(text: str) -> Markup:
    """The text, escaped, with each word that a browser would break in a span of its own."""
    return Markup().join(
        Markup('<span class="word">{}</span>').format(word)
        if _BREAKABLE.search(word)
        else escape(word)
        for word in _SPACE.split(escaped(str(text)))
    )


def with_commands(text: str) -> Markup:
    """As `words`, with what stands between backticks as code."""
    return Markup().join(
        Markup("<code>{}</code>").format(words(part)) if index % 2 else words(part)
        for index, part in enumerate(_COMMAND.split(text))
    )
