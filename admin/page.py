"""The page at `/`: a report rendered on the server, where Jinja escapes every value."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from jinja2 import DictLoader, Environment, StrictUndefined

from admin import formatting
from admin.assets import TEMPLATES
from admin.history import Plot
from admin.layout import Layout
from admin.report import expires_soon
from admin.tables import arrange


def render(
    report: Mapping[str, Any], layout: Layout, plots: Sequence[Plot], query: Mapping[str, str]
) -> str:
    template = _templates().get_template("page.html")
    return template.render(
        report=report,
        now=report["reported_at"],
        layout=layout,
        plots=plots,
        tables=[arrange(name, rows, query) for name, rows in report["tables"].items()],
        link=partial(_link, query),
    )


def _link(query: Mapping[str, str], table: str, **changes: object) -> str:
    """This page with one table's settings changed. An empty value removes a setting."""
    changed = {**query, **{f"{table}.{name}": value for name, value in changes.items()}}
    return "?" + urlencode({name: value for name, value in changed.items() if value})


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=DictLoader(TEMPLATES),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(show=formatting.show, expires_soon=expires_soon)
    templates.tests["moment"] = formatting.is_moment
    for phrase in (
        formatting.absolute,
        formatting.heading,
        formatting.number,
        formatting.escaped,
        formatting.relative,
        formatting.time_left,
    ):
        templates.filters[phrase.__name__] = phrase
    return templates
