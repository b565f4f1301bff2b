"""An adapter for programs that read a command's parsed options by their old keys."""

from collections.abc import Callable
from typing import Any

import click

from cli.config import RenamedOption
from kubegate.compat import warn


class _Params(dict[str, Any]):
    """The parsed options of a command, in which a renamed one is also found by its old key."""

    def __init__(self, ctx: click.Context) -> None:
        super().__init__(ctx.params)
        renamed = (option for option in ctx.command.params if isinstance(option, RenamedOption))
        self._renamed = {option.old_key.replace("-", "_"): option.name for option in renamed}

    def __missing__(self, key: str) -> Any:
        new = self._renamed[key]
        warn(f"option {key}", new)
        return self[new]


def add_to_parser(
    function: Callable[..., None], option: RenamedOption, parser: object, ctx: click.Context
) -> None:
    ctx.params = _Params(ctx)
    function(option, parser, ctx)
