"""A user's machine: a home folder of its own, on which the real commands run as processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

# What pip writes for the entry point. An environment may have an older one, or none on PATH.
COMMAND = f"#!{sys.executable} -P\nimport sys\nfrom cli.start import main\nsys.exit(main())\n"
_NOT_INHERITED = ("KUBE", "XDG_", "SSH_", "BROWSER", "DISPLAY", "WAYLAND_", "ACTIONS_")
TIMEOUT = 120


class Laptop:
    def __init__(self, home, inherited=os.environ):
        self.home = Path(home)
        self.kubeconfig = self.home / ".kube/config"
        self.cache = self.home / ".cache/kubegate"
        self.env = {
            name: value
            for name, value in inherited.items()
            if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
        } | {
            "HOME": str(home),
            "PATH": f"{home}/bin:{inherited['PATH']}",
            "KUBEGATE_CONFIG": os.devnull,
        }
        (self.home / "bin").mkdir(parents=True)
        self.program("kubegate", COMMAND)

    def program(self, name, text):
        path = self.home / "bin" / name
        path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def start(self, *command, env=None, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": -1, "stderr": -1, **streams}
        words = list(map(str, command))
        return subprocess.Popen(
            words, env=self.env | (env or {}), cwd=self.home, text=True, **streams
        )

    def run(self, *command, code=0, **options):
        return finish(self.start(*command, **options), code)

    def write_kubeconfig(self, user, server="https://127.0.0.1:1", ca=None):
        cluster = {"server": server} | ({"certificate-authority": str(ca)} if ca else {})
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "prod",
            "clusters": [{"name": "prod", "cluster": cluster}],
            "users": [{"name": "me", "user": user}],
            "contexts": [{"name": "prod", "context": {"cluster": "prod", "user": "me"}}],
        }
        self.kubeconfig.parent.mkdir(exist_ok=True)
        self.kubeconfig.write_text(json.dumps(document))

    def document(self):
        return yaml.safe_load(self.kubeconfig.read_text())

    def start_plugin(self, env=None, interactive=False, **streams):
        """Run the last user's exec entry as client-go does, though with no word of the cluster."""
        plugin = self.document()["users"][-1]["user"]["exec"]
        asked = {"apiVersion": plugin["apiVersion"], "spec": {"interactive": interactive}}
        variables = {each["name"]: each["value"] for each in plugin.get("env", [])}
        variables |= {"KUBERNETES_EXEC_INFO": json.dumps(asked), **(env or {})}
        return self.start(plugin["command"], *plugin["args"], env=variables, **streams)

    def credential(self, **options):
        return json.loads(finish(self.start_plugin(**options)).stdout)["status"]

    def refusal(self, **options):
        result = finish(self.start_plugin(**options), code=2)
        assert not result.stdout
        return result.stderr


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == code, f"{out}\n{err}"
    assert "Traceback" not in (err or "")
    return subprocess.CompletedProcess(process.args, code, out, err)
