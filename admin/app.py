"""The routes of the admin port. All are read-only."""

import json
import platform
import time
from collections.abc import Collection

from flask import Flask, Response, request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from werkzeug.exceptions import Forbidden, HTTPException, NotFound

from admin import page
from admin.assets import STATIC_FILES
from admin.history import History
from admin.layout import LAYOUTS, Layout
from admin.metrics import with_common_metrics
from admin.report import DaemonView, readiness_text, report
from kubegate.runtime import log
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_app(daemon: DaemonView, names: Collection[str], tasks: Tasks | None = None) -> Flask:
    """The admin app. `names` are the host names, beside `localhost`, that it answers to.

    It starts no task. Programs written against release 0.1.0 pass `tasks`.
    """
    app = Flask(__name__, static_folder=None)
    registry = with_common_metrics(daemon)
    layout = LAYOUTS.get(daemon.name, Layout())
    history = History(daemon.registry, layout.charts)
    add_request_hooks(app, names)

    @app.get("/")
    def index() -> str:
        history.keep_sampling()
        document = report(daemon, platform.node(), time.time())
        return page.render(document, layout, history.draw(time.monotonic()), request.args.to_dict())

    app.add_url_rule("/static/<name>", "static", static_file)

    @app.get("/healthz")
    @app.get("/livez")
    def healthz() -> Response:
        return _text("ok")

    @app.get("/readyz")
    def readyz() -> Response:
        left_out = request.args.getlist("exclude")
        checks = [check for check in daemon.checks() if check.name not in left_out]
        if not all(check.ok for check in checks):
            return _text(readiness_text(checks), 503)
        return _text(readiness_text(checks) if "verbose" in request.args else "ok")

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/status")
    def status() -> Response:
        return _json(report(daemon, platform.node(), time.time()))

    return app


def is_own_host(header: str, names: Collection[str]) -> bool:
    """Whether a Host header may be served, as a defence against DNS rebinding.

    A web page can point its own name at this port, but not an IP address. So any address passes, as
    does any port, which keeps port forwards and scrape proxies working.
    """
    try:
        asked = HostPort.parse(header, default_port=80)
    except ValueError:
        return False
    return asked.ip is not None or asked.host.lower().removesuffix(".") in ("localhost", *names)


def static_file(name: str) -> Response:
    if name not in STATIC_FILES:
        raise NotFound
    content, media_type = STATIC_FILES[name]
    return Response(content, mimetype=media_type)


def add_request_hooks(app: Flask, names: Collection[str]) -> None:
    """Refuse a foreign Host, add the security headers, and answer errors in plain text."""

    @app.before_request
    def refuse_foreign_host() -> None:
        host = request.headers.get("Host")  # Balancers' probes may send none; browsers always do.
        if host is not None and not is_own_host(host, names):
            raise Forbidden("Ask for this port by its IP address or as localhost.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            log.defect("admin route", error)
            return _text("Internal error; see the daemon's log.\n", 500)
        response = Response(f"{error.name}: {error.description}\n", error.code, error.get_headers())
        response.mimetype = "text/plain"
        return response


def _text(body: str, code: int = 200) -> Response:
    return Response(body, code, mimetype="text/plain")


def _json(document: object) -> Response:
    return Response(json.dumps(document, default=dict), mimetype="application/json")
