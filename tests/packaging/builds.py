"""The builds that the tests of `make dist` share. Each is made once in a run."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from distribution import archives, tree
from distribution.inputs import Lock
from kubegate import __version__

NEXT_VERSION = "99.0.0"
TIMESTAMP = 1_700_000_000
ONLY_IN_THIS_VERSION = f"{tree.SITE_PACKAGES}/demo/__init__.py"


@cache
def _folder():
    folder = Path(tempfile.mkdtemp(prefix="kubegate-builds-"))
    atexit.register(shutil.rmtree, folder)
    return folder


@cache
def built_tree(version):
    """Today's tree, or for another version a copy that says so and has one file fewer."""
    folder = _folder() / version
    if version == __version__:
        tree.build(folder, Lock.read())
    else:
        shutil.copytree(built_tree(__version__), folder)
        module = folder / tree.SITE_PACKAGES / "kubegate/__init__.py"
        module.write_text(module.read_text().replace(__version__, version))
        (folder / ONLY_IN_THIS_VERSION).unlink()
    return folder


@cache
def built(kind, version=__version__):
    """The "tar", "deb" or "rpm" of a version."""
    release = archives.Release(built_tree(version), version, TIMESTAMP, quick=True)
    return archives.FORMATS[kind](release, _folder())
