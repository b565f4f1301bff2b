"""Writing a kubeconfig: YAML that kubectl reads as we mean it, kubectl's lock, a private file."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from kubegate.runtime import yaml_edit
from kubegate.runtime.documents import decode_text, parse_document
from kubegate.runtime.errors import SettingError
from kubegate.runtime.files import write_atomically

# kubectl holds its lock for one write. One that stays longer was left by a program that died.
LOCK_SECONDS = 3.0
_LOCK_POLL_SECONDS = 0.05

# In these fields kubectl takes YAML 1.1's words for true and false, which we read as text.
_FLAGS = ("insecure-skip-tls-verify", "disable-compression", "provideClusterInfo", "colors")
_WORDS = {"y": True, "yes": True, "on": True, "n": False, "no": False, "off": False}


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only Go would read as a number or a flag, such as 0189 and y."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_dict(self, data: Any) -> yaml.MappingNode:
        flags = {
            key: _WORDS.get(str(data[key]).lower(), data[key]) for key in _FLAGS if key in data
        }
        return super().represent_dict(data | flags)


_Dumper.add_representer(dict, _Dumper.represent_dict)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"([yYnN]|[-+.0-9][-+._0-9a-fA-FoOxX]*)\Z"), None
)


def dump(document: Any) -> str:
    """A document as YAML."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=float("inf"))


def revise(old: bytes, document: dict[str, Any]) -> str:
    """The text of a file that held `old` and is to hold `document`.

    Comments and layout stay if only values change. A new entry, or a change to a value that a YAML
    anchor shares, has the file written anew, which is what kubectl does for every change.
    """
    text = decode_text(old, "the kubeconfig")
    with suppress(yaml_edit.YamlEditError):
        for path, value in _differences(parse_document(old, "the kubeconfig"), document, ()):
            text = yaml_edit.set_value(text, path, value)
        return text
    return dump(document)


def _differences(
    old: Any, new: Any, path: yaml_edit.KeyPath
) -> Iterator[tuple[yaml_edit.KeyPath, Any]]:
    """Each value that differs. Raises YamlEditError for one that `set_value` would write badly."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old and new:
        for key in new | old:
            yield from _differences(old.get(key), new.get(key), (*path, key))
    elif len(path) == 1 and isinstance(old, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, index))
    elif new is None or (isinstance(new, str) and dump([new]) == _plain_dump([new])):
        yield path, new
    else:
        raise yaml_edit.YamlEditError("more than a line changes")


def _plain_dump(value: Any) -> str:
    return yaml.safe_dump(value, width=float("inf"))


@contextmanager
def locked(paths: Iterable[Path]) -> Iterator[None]:
    """Hold the lock files that kubectl takes before it writes. Raises SettingError."""
    with ExitStack() as held:
        for path in sorted(paths):
            if os.path.exists(path) and not os.path.isfile(path):
                raise SettingError(f"cannot write {path}: it is not a regular file")
            lock = Path(f"{path}.lock")
            with _writing(path):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                _create_lock(lock)
            held.callback(lock.unlink, missing_ok=True)
        yield


def _create_lock(lock: Path) -> None:
    give_up_at = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(FileExistsError):
            lock.touch(0o600, exist_ok=False)
            return
        time.sleep(_LOCK_POLL_SECONDS)
    raise SettingError(f"{lock} exists; remove it if no other program is changing the kubeconfig")


def write_private(path: Path, data: bytes) -> None:
    """Replace a file, or a symlink's target, with mode 0600. Raises SettingError.

    Under sudo, the file still belongs to its owner afterwards.
    """
    target, owner = Path(os.path.realpath(path)), None
    with _writing(path):
        if target.exists():
            old = target.stat()
            if not old.st_mode & stat.S_IWUSR:
                raise SettingError(f"cannot write {path}: it is read-only")
            if hasattr(os, "geteuid") and old.st_uid != os.geteuid():
                owner = old.st_uid, old.st_gid
        write_atomically(target, data, owner=owner)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # Its own text would name a scratch file.
        raise SettingError(f"cannot write {path}: {error.strerror}") from None
