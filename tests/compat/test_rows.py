"""Each kind of row serves an old program. The subject is a made-up module in a real process."""

import subprocess
import sys
import textwrap

import pytest

TODAY = """
import dataclasses, enum, sys

LIMIT = 3

def limit():
    return LIMIT

def dial(host, *, timeout=1):
    return host, timeout

def scale(factor, value):
    return factor * value

class Kind(enum.Enum):
    INSIDE = "inside"

@dataclasses.dataclass(frozen=True)
class Config:
    interval: int = 1

class Limiter:
    __slots__ = ("config", "count")

    def __init__(self, count=0):
        self.count, self.config = count, Config(7)

    def acquire(self, source):
        return f"slot for {source}"

    def serve(self):
        return self.acquire(source="client")

if __name__ == "__main__":
    print("ran with", sys.argv[1:])
"""
ADAPTERS = """
def scale(function, *args, pair=None):
    return function(*(pair or args))

is_empty = property(lambda limiter: limiter.count == 0)
"""
ROWS = """
import pathlib, proxy
from kubegate.compat import tables

proxy.__path__.append(str(pathlib.Path(__file__).parent))
tables.MODULES["proxy.old"] = ["proxy.today", "proxy.other"]
tables.MODULES["proxy.other"] = ["proxy.today"]
tables.NAMES["proxy.old:Lobby"] = tables.NAMES["proxy.today:Lobby"] = "proxy.today:Limiter"
tables.NAMES["proxy.old:Pace"] = "proxy.today:Config"
tables.NAMES["proxy.old:SEATS"] = "proxy.today:LIMIT"
tables.MEMBERS["proxy.today:Limiter"] = {
    "seat": "acquire", "seated": "count", "every": "config.interval", "empty": "extra:is_empty"
}
tables.MEMBERS["proxy.today:Config"] = {"every": "interval"}
tables.MEMBERS["proxy.today:Kind"] = {"HOME": "INSIDE"}
tables.ARGUMENTS["proxy.today:dial"] = {"patience": "timeout", "loudly": None}
tables.ARGUMENTS["proxy.today:Limiter.acquire"] = {"party": "source"}
tables.CALLS["proxy.today:scale"] = "extra:scale"
"""
PROGRAMS = {
    "module that was split": "from proxy.old import dial, OTHER; assert dial(OTHER) == (5, 1)",
    "module as an attribute": "import proxy; assert proxy.old.OTHER == 5",
    "star import": "from proxy.old import *; assert (Lobby().count, OTHER) == (0, 5)",
    "name that moved out": "from proxy.other import limit; assert limit() == 3",
    "renamed class": "from proxy.today import Lobby, Limiter; assert Lobby is Limiter",
    "patched constant": """
        from unittest import mock
        with mock.patch("proxy.old.SEATS", 9):
            assert limit() == 9
        with mock.patch("proxy.old.LIMIT", 8):
            assert limit() == 8
        import proxy.old, pytest
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(proxy.old, "LIMIT", 7)
            assert limit() == 7
        assert limit() == 3
    """,
    "patched attribute": """
        from unittest import mock
        with mock.patch.object(it := Limiter(1), "seated", 9):
            assert it.count == 9
        assert it.count == 1
    """,
    "method": "assert Limiter().seat(party='a') == Limiter.seat(Limiter(), 'a') == 'slot for a'",
    "attribute": "it = Limiter(seated=2); it.seated += 1; assert it.count == 3",
    "attribute path": "assert Limiter().every == 7",
    "member adapter": "assert Limiter().empty and not Limiter(1).empty",
    "field": """
        import dataclasses
        assert dataclasses.replace(Config(every=2), every=3).interval == 3
    """,
    "enum member": "assert Kind.HOME is Kind['HOME'] is Kind.INSIDE and len(Kind) == 1",
    "keywords": "assert dial('a', patience=4, loudly=True) == ('a', 4)",
    "call adapter": "assert scale(pair=(2, 3)) == scale(2, 3) == 6; Kind.HOME",
    "override": """
        class Mine(Limiter):
            def seat(self, party):
                return super().seat(party) + "!"
        class Deeper(Mine):
            def seat(self, party):
                return super().seat(party) + "?"
        assert (Mine().serve(), Deeper().serve()) == ("slot for client!", "slot for client!?")
    """,
    "parsed option": """
        from cli.agent import command
        params = command.make_context("agent", ["--grace=3s"]).params
        assert params["grace"] == params["drain_timeout"] == 3
    """,
    "pickle": r"""
        import pickle
        released = b"cproxy.old\nPace\n)\x81}Vevery\nK\x04sb."
        assert pickle.loads(released) == Config(4)
    """,
}


@pytest.fixture
def python(tmp_path):
    files = {"today": TODAY, "other": "OTHER = 5", "extra": ADAPTERS, "rows": ROWS}
    for name, source in files.items():
        (tmp_path / f"{name}.py").write_text(source)

    def run(*arguments):
        command = [sys.executable, "-W", "always::DeprecationWarning", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_an_old_program_runs_and_is_warned_at_its_own_line(python, program):
    imports = "import rows\nfrom proxy.today import Config, Kind, Limiter, dial, limit, scale\n"
    warnings = python("-c", imports + textwrap.dedent(program)).stderr
    assert "OldNameWarning" in warnings
    assert "kubegate/compat" not in warnings


def test_a_name_that_never_existed_is_still_an_error(python):
    check = """
        import importlib.util, rows, proxy.old
        assert not hasattr(proxy.old, "nothing")
        assert importlib.util.find_spec("proxy.nothing") is None
    """
    python("-c", textwrap.dedent(check))


def test_a_removed_module_runs_as_a_program(python):
    run = "import rows, runpy; runpy._run_module_as_main('proxy.old')"
    assert python("-c", run, "--fd", "3").stdout == "ran with ['--fd', '3']\n"


@pytest.mark.parametrize(
    "imports", ["import admin.app, gateway.tickets", "import gateway.tickets, admin.app"]
)
def test_a_programs_own_package_is_left_alone_though_it_shares_a_name(python, tmp_path, imports):
    (tmp_path / "admin").mkdir()
    (tmp_path / "admin/__init__.py").touch()
    (tmp_path / "admin/app.py").touch()
    check = f"""
        {imports}
        import importlib.util, types
        assert type(admin) is type(admin.app) is types.ModuleType
        assert importlib.util.find_spec("admin.words") is None
    """
    python("-c", textwrap.dedent(check))


def test_a_program_whose_own_package_is_cli_is_served_old_names(python, tmp_path):
    (tmp_path / "cli").mkdir()
    (tmp_path / "cli/__init__.py").write_text("from gateway.tickets.ticket import Envelope")
    (tmp_path / "cli/__main__.py").touch()
    assert "Envelope is deprecated" in python("-m", "cli").stderr


@pytest.mark.parametrize("start", [("-m", "cli.main"), (f"{sys.prefix}/bin/kubegate",)])
def test_our_own_commands_load_no_table(python, start):
    imported = python("-v", *start, "agent", "--help").stderr
    assert "import 'cli.agent'" in imported
    assert "import 'kubegate.compat'" in imported
    assert "import 'kubegate.compat." not in imported
