"""Where a setting comes from: a flag, else the environment, else the config file.

Commands declare plain click options. `configurable` fills click's default map from the other two
sources, so every value passes through the option's own type, wherever it was written.
"""

import copy
import difflib
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from kubegate.runtime import log
from kubegate.runtime.documents import read_document
from kubegate.runtime.errors import SettingError

DEFAULT_FILE = Path("/etc/kubegate/config.yaml")
# These write the shared settings. Were they to read them too, a `mode: enforce` at the top level
# would count as a request, and overwrite the `audit` that an operator gave the gate.
_UNSHARED = frozenset({"setup"})
_FILE, _ORIGINS = "kubegate.file", "kubegate.origins"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")  # Tabs and newlines are text.

Section = Mapping[Any, Any]


@dataclass(frozen=True)
class Setting:
    """An option's value from the environment or the file, and where it was written."""

    value: str | list[str]
    origin: str  # As the user knows it, for errors: "KUBEGATE_MODE", "gate.mode in FILE".


class Entry(NamedTuple):
    """One key of the config file."""

    key: str
    value: Any
    depth: int  # 0 at the top level, 1 in a command's section, and so on.
    origin: str


class RenamedOption(click.Option):
    """An option whose earlier name still works as a flag, a variable and a key in the file.

    The new name counts only where it is addressed to this command. At the top level of the file, or
    in a general variable, it was meant for the commands that had that name first.
    """

    def __init__(self, *args: Any, formerly: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.old_key = formerly.lstrip("-")
        self._formerly = formerly

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        both = copy.copy(self)  # Help, completion and errors keep to the new name.
        both.opts = [*self.opts, self._formerly]
        click.Option.add_to_parser(both, parser, ctx)


def configurable(command: click.Command, *, daemon: bool = False) -> click.Command:
    """A copy of the command that reads the environment and the config file, and sets up the log.

    A `daemon` never waits for the reader of its log, not even while it starts.
    """
    command = copy.copy(command)
    if isinstance(command, click.Group):
        command.commands = {name: configurable(inner) for name, inner in command.commands.items()}
        return command
    callback = command.callback
    assert callback is not None

    def run(log_format: str, log_level: str, **options: Any) -> Any:
        log.configure(log_format, log_level)
        with log.queued() if daemon else nullcontext():
            return callback(**options)

    command.callback = run
    command.params = [*command.params, *_common_options()]
    return command


def _common_options() -> list[click.Option]:
    return [
        click.Option(
            ["--config"],
            type=click.Path(path_type=Path),
            metavar="FILE",
            envvar="KUBEGATE_CONFIG",
            is_eager=True,
            expose_value=False,
            callback=_load,
            help=f"Settings in YAML or JSON.  [default: {DEFAULT_FILE}, if it exists]",
        ),
        click.Option(
            ["--log-format"],
            type=click.Choice(log.FORMATS),
            default="text",
            help="The form of each log line.",
        ),
        click.Option(
            ["--log-level"],
            type=click.Choice(log.LEVELS),
            default="info",
            help="The least important lines to log.",
        ),
    ]


def options_of(command: click.Command) -> dict[str, click.Option]:
    """The options that the environment and the file can set, by their flag without its dashes."""
    return {
        max(option.opts, key=len).lstrip("-"): option
        for option in command.params
        if isinstance(option, click.Option) and option.expose_value
    }


def settings_of(
    name: str, arguments: Sequence[str] | None = None, *, strict: bool = False
) -> dict[str, Any]:
    """The options that another command would run with on this host, given these arguments.

    "config" is the file that it would read. A bad value is left out, or with `strict` raises
    SettingError.
    """
    with context_of(name, arguments, strict=strict) as ctx:
        return ctx.params | {"config": ctx.meta[_FILE] or DEFAULT_FILE}


@contextmanager
def context_of(
    name: str, arguments: Sequence[str] | None = None, *, strict: bool = False
) -> Iterator[click.Context]:
    """Within the block, the current context is the one that `settings_of` describes."""
    root = click.get_current_context().find_root()
    command = _command(root, name)
    file = root.meta[_FILE]
    if arguments is None:
        arguments = [f"--config={file}"] if file else []
    try:
        with command.make_context(name, list(arguments), root, resilient_parsing=not strict) as ctx:
            yield ctx
    except click.UsageError as error:
        bad_value = isinstance(error, click.BadParameter) and bad_value_message(error)
        raise SettingError(bad_value or error.format_message()) from None
    finally:
        root.meta[_FILE] = file


def own_options(ctx: click.Context) -> dict[str, Any]:
    """A command's options, without those that all commands have."""
    common = {option.name for option in _common_options()}
    return {name: value for name, value in ctx.params.items() if name not in common}


def check_file(file: Path, name: str) -> None:
    """Raise SettingError for a key or value in the file that this command would refuse."""
    root = click.get_current_context().find_root()
    ctx = click.Context(_command(root, name), root, name)
    options = options_of(ctx.command)
    for key, setting in _from_file(file, [root, ctx], options).items():
        try:
            options[key].type_cast_value(ctx, setting.value)
        except click.BadParameter as error:
            raise SettingError(f"{setting.origin}: {error.message}") from None


def keys_of(name: str) -> set[str]:
    """The keys that another command's section of the file may hold."""
    root = click.get_current_context().find_root()
    return set(_keys_below(root, _command(root, name)))


def _command(root: click.Context, name: str) -> click.Command:
    assert isinstance(root.command, click.Group)
    command = root.command.get_command(root, name)
    assert command is not None
    return command


def bad_value_message(error: click.BadParameter) -> str:
    """The error as one sentence that names the flag, variable or key that holds the bad value."""
    ctx, option = error.ctx, error.param
    if ctx is None or option is None or isinstance(error, click.MissingParameter):
        return error.format_message()
    origin = max(option.opts, key=len) if isinstance(option, click.Option) else option.name.upper()
    if ctx.get_parameter_source(option.name) is ParameterSource.DEFAULT_MAP:
        origin = ctx.meta[_ORIGINS][option.name]
    return f"{origin}: {error.message}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """ "; did you mean 'x'?" if a known word is close to this one, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _load(ctx: click.Context, _: click.Parameter, file: Path | None) -> None:
    ctx.meta[_FILE] = file
    lineage = _lineage(ctx)
    names = [str(step.info_name) for step in lineage[1:]]
    options = options_of(ctx.command)
    if file is None and os.path.lexists(DEFAULT_FILE):
        file = DEFAULT_FILE
    first_depth = 1 if names[0] in _UNSHARED else 0
    settings = _from_file(file, lineage[first_depth:], options) if file else {}
    settings |= _from_environment(os.environ, names, options, first_depth)
    ctx.default_map = {options[key].name: setting.value for key, setting in settings.items()}
    ctx.meta[_ORIGINS] = {options[key].name: setting.origin for key, setting in settings.items()}


def _lineage(ctx: click.Context) -> list[click.Context]:
    """The contexts from `kubegate` down to the command that runs."""
    return [*_lineage(ctx.parent), ctx] if ctx.parent else [ctx]


def _from_environment(
    environment: Mapping[str, str],
    names: Sequence[str],
    options: Mapping[str, click.Option],
    first_depth: int,
) -> dict[str, Setting]:
    """Read the variables. KUBEGATE_GATE_MODE beats KUBEGATE_MODE, and an empty one is unset."""
    settings = {}
    for depth in range(first_depth, len(names) + 1):
        for spelling, key in _spellings(options, depth).items():
            variable = "_".join(["kubegate", *names[:depth], spelling]).replace("-", "_").upper()
            if text := environment.get(variable, "").strip():
                value = re.findall(r"[^,\s]+", text) if options[key].multiple else text
                settings[key] = Setting(value, variable)
    return settings


def _spellings(options: Mapping[str, click.Option], depth: int) -> dict[str, str]:
    """The names that set each option at this depth of sections. A later one beats an earlier."""
    renamed = {key: each for key, each in options.items() if isinstance(each, RenamedOption)}
    old = {option.old_key: key for key, option in renamed.items()}
    return old | {key: key for key in options if depth or key not in renamed}


def entries_for(
    document: Section, file: object, names: Sequence[str], options: Container[str] = ()
) -> Iterator[Entry]:
    """What a config file holds for the command `names`, so ordered that a later entry wins.

    That is the top level, then each section on the way to the command. Other commands' sections
    are not read, so a mistake in the gate's cannot stop the proxy.
    """
    section, prefix = document, ""
    for depth in range(len(names) + 1):
        if depth:
            name = names[depth - 1]
            inner, prefix = section.get(name), f"{prefix}{name}."
            # `kubeconfig` is both an option and a command under `ticket`.
            if name in options and not isinstance(inner, Mapping):
                return
            section = _as_section(inner, f"{prefix[:-1]} in {file}")
        for written, value in section.items():
            yield Entry(key_of(written), value, depth, f"{prefix}{written} in {file}")


def key_of(written: object) -> str:
    """The setting that a key in the file names: `state_dir` and `state-dir` are the same."""
    return str(written).replace("_", "-")


def _from_file(
    file: Path, lineage: Sequence[click.Context], options: Mapping[str, click.Option]
) -> dict[str, Setting]:
    """Read the file for the last command of `lineage`, and refuse a key that no command has."""
    names = [str(ctx.info_name) for ctx in lineage if ctx.parent]
    contexts = dict(enumerate(lineage, start=1 if lineage[0].parent else 0))
    entries = entries_for(read_document(file), file, names, options)
    settings = {}
    for entry in sorted(entries, key=lambda entry: (entry.depth, entry.key in options)):
        if (ctx := contexts.get(entry.depth)) is None:
            continue
        commands, key = _subcommands(ctx), _spellings(options, entry.depth).get(entry.key)
        if entry.key in commands and (key is None or isinstance(entry.value, Mapping)):
            continue
        if key is None:
            _require_known(entry.key, entry.origin, ctx, [*options, *commands])
        elif entry.value is not None:
            text = _as_text(entry.value, options[key], file, entry.origin)
            settings[key] = Setting(text, entry.origin)
    return settings


def _as_section(value: object, origin: str) -> Section:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise SettingError(f"{origin} must hold `key: value` settings")
    return value


def _subcommands(ctx: click.Context) -> list[str]:
    return ctx.command.list_commands(ctx) if isinstance(ctx.command, click.Group) else []


def _require_known(key: str, origin: str, ctx: click.Context, nearby: Sequence[str]) -> None:
    """Raise SettingError unless some command under this section has the key."""
    if key not in _keys_below(ctx, ctx.command):
        known = [*nearby, *_keys_below(ctx, ctx.command)]
        raise SettingError(f"{origin} is not a setting{suggestion(key, known)}")


def _keys_below(ctx: click.Context, command: click.Command) -> Iterator[str]:
    """The keys of a command and its subcommands. Lazy, since each command is imported for it."""
    yield from _spellings(options_of(command), depth=1)
    if isinstance(command, click.Group):
        for name in command.list_commands(ctx):
            if inner := command.get_command(ctx, name):
                yield from _keys_below(ctx, inner)


def _as_text(value: object, option: click.Option, file: Path, origin: str) -> str | list[str]:
    """A YAML value as it would have been typed after the flag."""
    if option.multiple:
        values = value if isinstance(value, list) else [value]
        return [_scalar(item, option, file, origin) for item in values]
    return _scalar(value, option, file, origin)


def _scalar(value: object, option: click.Option, file: Path, origin: str) -> str:
    if value is None or isinstance(value, Mapping | list):
        expected = "a list of plain values" if option.multiple else "one plain value"
        raise SettingError(f"{origin} takes {expected}")
    if isinstance(value, bool) and not option.is_flag:
        raise SettingError(f"{origin} is not a yes-or-no setting; put its value in quotes")
    text = str(value).strip()
    if not text:
        raise SettingError(f"{origin} is empty; give a value or leave the key out")
    if _CONTROL_CHARACTER.search(text):
        raise SettingError(f"{origin} holds a control character")
    if isinstance(option.type, click.Path) and text != "-":
        return str(file.absolute().parent / os.path.expanduser(text))
    return text
