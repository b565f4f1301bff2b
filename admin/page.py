"""A daemon's page: a report rendered on the server, where Jinja escapes every value."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from jinja2 import DictLoader, Environment, StrictUndefined

from admin import formatting, markup
from admin.assets import TEMPLATES
from admin.history import Plot
from admin.layout import Count, Layout
from admin.report import expires_soon
from admin.tables import arrange
from kubegate.runtime.problem import Severity
from kubegate.runtime.status import Row

# States whose mark is not the plain tick or cross that the row's `ok` would give.
_STATE_TONES = {
    "retired": "idle",
    "unverified": "warn",
    "recovering": "warn",
    "expiring": "warn",
    "draining": "warn",
    "dialling": "unknown",
    "connecting": "unknown",
}


def render(
    report: Mapping[str, Any],
    layout: Layout,
    plots: Sequence[Plot],
    query: Mapping[str, str],
    *,
    root: str = "",
    age: float = 0.0,
) -> str:
    """The page. `root` leads to the cluster's page from one that `kubegate ui` serves."""
    tone, headline = verdict_of(report)
    tables = report["tables"]
    return fill(
        "page.html",
        query,
        root=root,
        age=age,
        tone=tone,
        headline=headline,
        subject=report["daemon"],
        place=f"on {report['node'] or report['host']}",
        source=f"the {report['daemon']}",
        report=report,
        now=report["reported_at"],
        layout=layout,
        plots=plots,
        tables=[arrange(name, tables[name], query) for name in layout.in_order(tables)],
        badges={
            name: layout.counts.get(name, Count()).of(rows, report["figures"])
            for name, rows in tables.items()
        },
    )


def verdict_of(report: Mapping[str, Any]) -> tuple[str, str]:
    """The page's tone and headline. A daemon that passes /readyz can still be failing."""
    if not report["ready"]:
        return "bad", "Not ready"
    if any(problem["severity"] == Severity.CRITICAL for problem in report["problems"]):
        return "bad", "Failing"
    return ("warn", "Needs attention") if report["problems"] else ("good", "Ready")


def fill(template: str, query: Mapping[str, str], **values: object) -> str:
    """Render a template that extends base.html. `query` holds the settings of its tables."""
    found = _templates().get_template(template)
    return found.render(query=query, link=partial(_link, query), **values)


def _link(query: Mapping[str, str], table: str, **changes: object) -> dict[str, str]:
    """The attributes of a link that changes one table's settings. An empty value removes one."""
    own = {f"{table}.{name}": value for name, value in changes.items()}
    kept = {name: value for name, value in {**query, **own}.items() if value}
    return {"href": f"?{urlencode(kept)}", "data-set": urlencode(own)}


def _tone_of(row: Row) -> str:
    if row.get("state") == "standby" and not row.get("checked_at"):
        return "unknown"
    return _STATE_TONES.get(str(row.get("state")), "good" if row["ok"] else "bad")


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
    templates.globals.update(show=formatting.show, expires_soon=expires_soon, tone_of=_tone_of)
    templates.tests["moment"] = formatting.is_moment
    for phrase in (
        formatting.absolute,
        formatting.heading,
        formatting.number,
        formatting.escaped,
        formatting.relative,
        formatting.time_left,
        markup.words,
        markup.with_commands,
    ):
        templates.filters[phrase.__name__] = phrase
    return templates
