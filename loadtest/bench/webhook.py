"""A validating webhook that allows everything, run as a process of its own.

python -m loadtest.bench.webhook PORT CERTIFICATE KEY
"""

import json
import ssl
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WARNING = "the webhook was called"


class _Allowing(BaseHTTPRequestHandler):
    protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        verdict = {"uid": review.pop("request")["uid"], "allowed": True, "warnings": [WARNING]}
        body = json.dumps(review | {"response": verdict}).encode()
        self.send_response_only(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2], sys.argv[3])
    server = ThreadingHTTPServer(("", int(sys.argv[1])), _Allowing)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
