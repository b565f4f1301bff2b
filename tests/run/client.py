"""A Kubernetes client that knows no proxies: the standard library, and the file in KUBECONFIG.

usage: python client.py PATH
"""

import base64
import json
import os
import socket
import ssl
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import yaml


def connect(kubeconfig):
    with open(kubeconfig) as file:
        document = yaml.safe_load(file)
    cluster, user = document["clusters"][0]["cluster"], document["users"][0]["user"]
    ca = base64.b64decode(cluster["certificate-authority-data"]).decode()
    context = ssl.create_default_context(cadata=ca)
    if "client-certificate" in user:
        context.load_cert_chain(user["client-certificate"], user["client-key"])
    server = urlsplit(cluster["server"])
    http = HTTPConnection(server.hostname, server.port)
    with socket.create_connection((server.hostname, server.port), timeout=60) as sock:
        http.sock = context.wrap_socket(sock, server_hostname=cluster["tls-server-name"])
    return http


def call(http, path, method="GET", body=None):
    http.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    return json.load(http.getresponse())


if __name__ == "__main__":
    print(json.dumps(call(connect(os.environ["KUBECONFIG"]), sys.argv[1])))
