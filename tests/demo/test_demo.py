"""`kubegate demo`, as a user runs it."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil

from demo.daemon import KUBEGATE
from tests.support import eventually, gone

# Root runs the demo as nobody. The one capability left lets it read an interpreter or a checkout
# in root's home; it can write nothing there and has no privilege on the network.
AS_NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


class Run:
    def __init__(self, process, scratch):
        self.process, self.scratch = process, scratch
        self.output = ""
        self.children = []

    def read_until(self, text):
        while text not in self.output:
            line = self.process.stdout.readline()
            assert line, f"the demo ended before it said {text!r}:\n{self.output}"
            self.output += line
        self.children = psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        self.output += self.process.stdout.read()
        return self.process.wait()

    def left_behind(self):
        alive = [child.pid for child in self.children if not gone(child.pid)]
        return [*alive, *self.scratch.iterdir()]


@contextmanager
def demo(*flags):
    scratch = Path(tempfile.mkdtemp())
    scratch.chmod(0o777)
    process = subprocess.Popen(
        [*(AS_NOBODY if os.geteuid() == 0 else ()), *KUBEGATE, "demo", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=scratch,
        # A setting meant for the host's own daemons must not reach the demo's.
        env={**os.environ, "TMPDIR": str(scratch), "KUBEGATE_GATE_MODE": "audit"},
        process_group=0,
    )
    with process:
        try:
            yield Run(process, scratch)
        finally:
            process.kill()
            shutil.rmtree(scratch, ignore_errors=True)


def test_it_runs_every_step_without_root_and_keeps_running_until_ctrl_c():
    with demo("--keep") as run:
        run.read_until("Ctrl-C stops it all")
        assert all(child.uids().effective != 0 for child in run.children)
        output = " ".join(run.output.split())
        for claim in (
            r"13 real daemons .* stand-ins",
            r"Refused with 403: .*ticket",
            r"Admitted: it lists 5 pods in [\d.]+ ms",
            r"Each of 3 control planes read from each of 5 nodes",
            r"forbidden target Refused with 403: .* saw 0 connections",
            r"made \d+ requests; none failed",
            r"cp\d answered [\d.]+ s after the freeze",
            r"All 8 steps passed",
        ):
            assert re.search(claim, output), run.output

        urls = re.findall(r"http://127\.\S+", run.output)
        assert len(urls) == 13
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for url in urls:
            with browser.open(url, timeout=60) as page:
                assert page.headers.get_content_type() == "text/html"

        os.killpg(run.process.pid, signal.SIGINT)
        assert run.finish() == 0
        assert run.left_behind() == []


def test_ctrl_c_in_the_middle_leaves_nothing_behind():
    with demo() as run:
        run.read_until("1. Start")
        eventually(lambda: len(psutil.Process(run.process.pid).children()) > 3)
        run.read_until("1. Start")
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.finish() == 130
        assert "Traceback" not in run.output
        assert list(run.scratch.iterdir()) == []
        # A daemon that was just being started is killed by the cleanup process, which cannot wait.
        eventually(lambda: run.left_behind() == [], "the killed processes to end")


def test_a_step_that_fails_is_named_and_gives_exit_code_1():
    with demo() as run:
        run.read_until("1. Start")

        def a_tunnel():
            children = psutil.Process(run.process.pid).children()
            return next((child for child in children if "tunnel" in child.cmdline()), None)

        eventually(a_tunnel).kill()
        run.read_until("1. Start")
        assert run.finish() == 1, run.output
        assert re.search(r"step \d failed: .*cp\d-tunnel", run.output), run.output
        assert "steps passed" not in run.output
        assert run.left_behind() == []
