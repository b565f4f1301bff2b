"""Reads the YAML and JSON files that people write, in any encoding that an editor uses.

These files hold keys and tokens, so an error names a line and never quotes one.
"""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from kubegate.runtime.errors import SettingError

# A kubeconfig with a thousand clusters and embedded certificates is about 6 MiB.
MAX_DOCUMENT_BYTES = 16 * 1024 * 1024

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What pasting from a web page or a chat leaves behind.
_PASTE_MISTAKES = {
    "```": "remove the ``` lines",
    "\N{NO-BREAK SPACE}": "replace the no-break spaces there with plain ones",
    "\t": "use spaces, not tabs",
}
_YAML_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """A loader that infers only JSON's types. YAML 1.1 reads `off` as false, `1:2` as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _YAML_TAG + "merge":
                continue
            if key.value in seen and not _same_scalar(seen[key.value], value):
                raise _RepeatedKeyError(key.value, key.start_mark.line + 1)
            seen[key.value] = value
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _kind, _pattern in (
    ("null", r"~|null|Null|NULL|"),
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"-?(0|[1-9][0-9]{0,18})"),
    ("float", r"-?(0|[1-9][0-9]*)\.[0-9]+"),
    ("merge", r"<<"),
):
    _Loader.add_implicit_resolver(_YAML_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)


class _RepeatedKeyError(Exception):
    def __init__(self, key: str, line: int | None = None) -> None:
        where = f" (again on line {line})" if line else ""
        super().__init__(f"sets {key[:40]!r} twice{where}; keep one")


def read_bytes(path: Path) -> bytes:
    """Read a small file whole, in one pass, so that a swapped symlink cannot mix two versions."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
    except FileNotFoundError:
        raise SettingError(f"{path} does not exist") from None
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise SettingError(f"{str(path)!r} is not a usable file name") from None
    if len(data) > MAX_DOCUMENT_BYTES:
        raise SettingError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_document(path: Path) -> dict[str, Any]:
    return parse_document(read_bytes(path), str(path))


def text_encoding(data: bytes) -> str:
    """Name the codec that reads `data`, a byte order mark included."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) >= 2 and data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def decode_text(data: bytes, name: str) -> str:
    """Decode with no byte order mark and with plain newlines."""
    encoding = text_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingError(f"{name} is not UTF-8 text (line {line}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_document(data: bytes, name: str) -> dict[str, Any]:
    """Parse one YAML or JSON mapping. A file of nothing but comments is an empty one."""
    text = decode_text(data, name)
    try:
        documents = _parse(text)
    except _RepeatedKeyError as error:
        raise SettingError(f"{name} {error}") from None
    except RecursionError:
        raise SettingError(f"{name} is nested too deeply") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        # PyYAML lets the others out for an explicit tag on a value that does not fit it.
        raise SettingError(f"{name} is not valid YAML or JSON{_locate(error)}") from None
    if len(documents) > 1:
        raise SettingError(f"{name} holds {len(documents)} YAML documents; keep one")
    document = documents[0] if documents else {}
    if not isinstance(document, dict):
        raise SettingError(f"{name} must hold a mapping of keys to values")
    return {str(key): value for key, value in document.items()}


def _parse(text: str) -> list[Any]:
    try:
        # JSON may be indented with tabs, which YAML forbids, and have lines of comment.
        bare = re.sub(r"(?m)^[ \t]*(//|#).*", "", text)
        documents = [json.loads(bare, object_pairs_hook=_unique_pairs)]
    except json.JSONDecodeError:
        documents = list(yaml.load_all(re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text), _Loader))
    return [document for document in documents if document is not None]


def _unique_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise _RepeatedKeyError(key)
        mapping[key] = value
    return mapping


def _same_scalar(first: yaml.Node, second: yaml.Node) -> bool:
    return isinstance(first, yaml.ScalarNode) and first.value == second.value


def _locate(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ""
    lines = mark.buffer.split("\n")
    nearby = "".join(lines[max(0, mark.line - 1) : mark.line + 1])
    hint = next(
        (f"; {advice}" for mistake, advice in _PASTE_MISTAKES.items() if mistake in nearby), ""
    )
    return f" at line {mark.line + 1}, column {mark.column + 1}{hint}"
