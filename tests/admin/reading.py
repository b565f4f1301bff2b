"""What a person would read on a page, without a browser."""

import re
from html import unescape


def text_of(html):
    inline = re.sub(r"</?(span|code|b|a|wbr)\b[^>]*>", "", html)
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", inline)).split())


def section(html, name):
    """The text of the section with this id."""
    return text_of(re.search(rf'(?s)<section id="{name}".*?</section>', html)[0])


def shown(daemon, name="verdict", query=""):
    return section(daemon.get(f"/{query}").body.decode(), name)
