"""The routes of --probe: a kubelet's probes, answered with a word and nothing about the cluster."""

from collections.abc import Callable, Sequence

from flask import Flask, Response, request

from kubegate.runtime.status import Check


def create_probe_app(checks: Callable[[], Sequence[Check]]) -> Flask:
    app = Flask(__name__, static_folder=None)

    @app.get("/livez")
    def livez() -> Response:
        return Response("ok", mimetype="text/plain")

    @app.get("/readyz")
    def readyz() -> Response:
        left_out = request.args.getlist("exclude")
        failed = [check.name for check in checks() if not (check.ok or check.name in left_out)]
        body = f"failed: {', '.join(failed)}" if failed else "ok"
        return Response(body, 503 if failed else 200, mimetype="text/plain")

    return app
