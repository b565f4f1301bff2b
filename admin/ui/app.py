"""The routes of `kubegate ui`. All are read-only, and all lie under a secret path.

The path keeps other users of the machine out. A cookie would not: browsers send it to every port of
127.0.0.1, and so to any server that such a user runs.
"""

import hmac
import json
import time

from flask import Flask, Response, request
from werkzeug.exceptions import Forbidden, NotFound

from admin import page
from admin.app import add_request_hooks, static_file
from admin.layout import LAYOUTS, Layout
from admin.ui.feed import Feed
from kubegate.view.client import ViewError
from kubegate.view.model import PartName

_UP_FROM_DAEMON = "../../"


def create_app(feed: Feed, secret: str) -> Flask:
    """The app, whose page is at /SECRET/."""
    app = Flask(__name__, static_folder=None)
    add_request_hooks(app, ())

    @app.before_request
    def require_secret() -> None:
        given = request.path.removeprefix("/").partition("/")[0]
        if not hmac.compare_digest(given.encode(errors="replace"), secret.encode()):
            raise Forbidden("Open the address that kubegate ui printed. It is new at each start.")

    @app.get(f"/{secret}/")
    def index() -> str:
        cluster, seen = feed.latest(), feed.last_seen
        if seen and request.args.get("last"):
            cluster = seen
        if cluster is None:
            return _notice("cluster", feed.place, "Reading the cluster", "This takes a moment.")
        age = time.time() - cluster.view.taken_at
        return cluster.render(request.args.to_dict(), age, seen.view.taken_at if seen else None)

    @app.get(f"/{secret}/status")
    def status() -> Response:
        cluster = feed.latest()
        if cluster is None:
            return Response("The first view is not there yet.\n", 503, mimetype="text/plain")
        return Response(json.dumps(cluster.view.to_json()), mimetype="application/json")

    @app.get(f"/{secret}/nodes/<node>/<part>")
    def daemon(node: str, part: str) -> tuple[str, int]:
        cluster = feed.latest() and feed.last_seen
        if cluster is None or node not in cluster.nodes or part not in list(PartName):
            raise NotFound("The cluster's view has no such daemon.")
        try:
            report = feed.report_of(node, PartName(part))
        except (ViewError, ValueError) as error:
            return _notice(part, f"on {node}", "No status", str(error), _UP_FROM_DAEMON), 502
        layout, query = LAYOUTS.get(part, Layout()), request.args.to_dict()
        return page.render(report, layout, (), query, root=_UP_FROM_DAEMON), 200

    app.add_url_rule(f"/{secret}/static/<name>", view_func=static_file)
    return app


def _notice(subject: str, place: str, headline: str, reason: str, root: str = "") -> str:
    return page.fill(
        "notice.html",
        {},
        root=root,
        tone="unknown",
        headline=headline,
        subject=subject,
        place=place,
        source=f"the {subject}" if root else "kubegate ui",
        reason=reason,
    )
