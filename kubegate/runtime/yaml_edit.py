"""Changes one value in YAML or JSON text, and leaves comments and layout as they are."""

import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

KeyPath = Sequence[str | int]
_Pair = tuple[yaml.Node, yaml.Node]

_BOM = "\ufeff"
_PLAIN = re.compile(r"[A-Za-z/][\w./:-]*[\w/]", re.ASCII)
_INDENT = "  "


class YamlEditError(ValueError):
    """The text cannot be edited safely. The message quotes none of it, since it may hold a key."""


class SharedValueError(YamlEditError):
    """The edit would change other values too, as when a YAML anchor shares them."""


def load(text: str) -> Any:
    """The document, as `set_value` sees it. Raises YamlEditError."""
    try:
        return yaml.safe_load(_scannable(text.removeprefix(_BOM)))
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, TypeError):
        raise YamlEditError("it is not plain YAML or JSON") from None


def set_value(text: str, path: KeyPath, value: object, *, after: str | None = None) -> str:
    """Return `text` with `value` at `path`, or without that key if `value` is None.

    `path` is mapping keys and list indexes, and ends in a key. Missing mappings are created. A new
    key follows the key `after`, or else the last. The result is parsed again, and YamlEditError is
    raised unless exactly this one value differs.
    """
    body = text.removeprefix(_BOM)
    document = load(body) or {}
    try:
        expected = _replaced(document, path, value)
        if expected == document:
            return text
        root = yaml.compose(_scannable(body), yaml.SafeLoader)
        edited = _edit(body, root, path, value, after)
    except (LookupError, TypeError, RecursionError):
        raise YamlEditError("it does not have the expected structure") from None
    if (load(edited) or {}) != expected:
        raise SharedValueError("it shares values through YAML anchors")
    return text[: len(text) - len(body)] + edited


def _scannable(text: str) -> str:
    """JSON may be indented with tabs, which YAML forbids. Offsets stay the same."""
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _replaced(parent: Any, path: KeyPath, value: object) -> Any:
    """A copy of `parent` with the change. What does not lie on the path is shared with it."""
    step, *rest = path
    if isinstance(step, int):
        return [*parent[:step], _replaced(parent[step], rest, value), *parent[step + 1 :]]
    mapping = {**({} if parent is None else parent)}
    if value is None and mapping.get(step) is None and rest:
        return parent
    if rest or value is not None:
        return mapping | {step: _replaced(mapping.get(step), rest, value) if rest else value}
    return {key: each for key, each in mapping.items() if key != step}


def _edit(text: str, node: Any, path: KeyPath, value: object, after: str | None) -> str:
    step, *rest = path
    if isinstance(step, int):
        return _edit(text, node.value[step], rest, value, after)
    if node is None:  # Nothing but comments so far.
        line_break = _line_break(text)
        start = text + line_break if text and not text.endswith("\n") else text
        return start + _block_pair(step, _nested(rest, value), "", line_break) + line_break
    if not isinstance(node, yaml.MappingNode):
        raise TypeError
    pair = _find(node, step)
    if pair and rest and isinstance(pair[1], yaml.CollectionNode):
        return _edit(text, pair[1], rest, value, after)
    if pair is None:
        return _insert(text, node, step, _nested(rest, value), after)
    if value is None:
        return _remove(text, node, pair)
    return _replace(text, node, pair, _nested(rest, value))


def _nested(path: KeyPath, value: object) -> object:
    return {path[0]: _nested(path[1:], value)} if path else value


def _find(mapping: yaml.MappingNode, key: str | None) -> _Pair | None:
    return next((pair for pair in reversed(mapping.value) if pair[0].value == key), None)


def _replace(text: str, mapping: yaml.MappingNode, pair: _Pair, value: object) -> str:
    key, old = pair
    start, end = old.start_mark.index, _end(text, old)
    if start == end and isinstance(value, dict) and not mapping.flow_style:
        at, indent = _line_end(text, end), " " * key.start_mark.column + _INDENT
        return text[:at] + _block(value, indent, _line_break(text)) + text[at:]
    spelled = _spell(value, mapping, like=old)
    if start == end or _is_block(old):
        return f"{text[: key.end_mark.index]}: {spelled}{text[end:]}"
    return text[:start] + spelled + text[end:]


def _insert(
    text: str, mapping: yaml.MappingNode, key: str, value: object, after: str | None
) -> str:
    """Add a pair, written in the same way as the one before it."""
    if not mapping.value:
        at = mapping.start_mark.index + 1
        return f"{text[:at]}{json.dumps(key)}: {json.dumps(value)}{text[at:]}"
    last_key, last = _find(mapping, after) or mapping.value[-1]
    at, line_break = _end(text, last), _line_break(text)
    if mapping.flow_style:
        indent = text[_line_start(text, last_key.start_mark.index) : last_key.start_mark.index]
        gap = " " if indent.strip() else line_break + indent
        pair = f"{_spell(key, mapping, like=last_key)}: {_spell(value, mapping, like=last)}"
        return f"{text[:at]},{gap}{pair}{text[at:]}"
    at, indent = _line_end(text, at), " " * last_key.start_mark.column
    return text[:at] + _block({key: value}, indent, line_break) + text[at:]


def _remove(text: str, mapping: yaml.MappingNode, pair: _Pair) -> str:
    start, end = pair[0].start_mark.index, _end(text, pair[1])
    if not mapping.flow_style:
        before, rest = text[: _line_start(text, start)], text[_line_end(text, end) :]
        if not before:
            return rest.removeprefix("\r").removeprefix("\n")
        return before.removesuffix("\n").removesuffix("\r") + rest
    position = mapping.value.index(pair)
    if position > 0:
        return text[: _end(text, mapping.value[position - 1][1])] + text[end:]
    return text[:start] + text[mapping.value[1][0].start_mark.index if mapping.value[1:] else end :]


def _block(pairs: dict[Any, object], indent: str, line_break: str) -> str:
    """Pairs in block style, each behind a line break."""
    return "".join(
        line_break + _block_pair(key, value, indent, line_break) for key, value in pairs.items()
    )


def _block_pair(key: str, value: object, indent: str, line_break: str) -> str:
    if isinstance(value, dict) and value:
        return f"{indent}{_spell(key)}:{_block(value, indent + _INDENT, line_break)}"
    return f"{indent}{_spell(key)}: {_spell(value)}"


def _spell(
    value: object, within: yaml.MappingNode | None = None, like: yaml.Node | None = None
) -> str:
    """A value on one line: as JSON within JSON, and otherwise quoted as its neighbour is."""
    style = getattr(like, "style", None)
    is_json = within and within.flow_style and within.value[0][0].style == '"'
    if is_json or (style == '"' and isinstance(value, str)):
        return json.dumps(value)
    if isinstance(value, str) and style == "'":
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump([value], default_flow_style=True, width=1 << 30).strip()[1:-1]


def _is_block(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _end(text: str, node: yaml.Node) -> int:
    """The offset after a value's last character. A block's own end mark lies further on."""
    if _is_block(node):
        last = node.value[-1]
        return _end(text, last[1] if isinstance(node, yaml.MappingNode) else last)
    start = node.start_mark.index
    return int(start + len(text[start : node.end_mark.index].rstrip()))


def _line_break(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _line_start(text: str, index: int) -> int:
    return text.rfind("\n", 0, index) + 1


def _line_end(text: str, index: int) -> int:
    found = re.compile(r"\r?\n|\Z").search(text, index)
    assert found
    return found.start()
