"""Looking at the real commands without running them."""

import click

from cli.main import kubegate


def leaves(command=kubegate, path=()):
    """Every command that can be run, by its words."""
    if not isinstance(command, click.Group):
        return {" ".join(path): command}
    ctx = click.Context(command)
    return {
        name: leaf
        for word in command.list_commands(ctx)
        for name, leaf in leaves(command.get_command(ctx, word), (*path, word)).items()
    }


def settings(line):
    """What the command line's function would be called with."""
    words = line.split()
    ctx = click.Context(kubegate, info_name="kubegate")
    while True:
        name = words.pop(0)
        command = ctx.command.get_command(ctx, name)
        if not isinstance(command, click.Group):
            return command.make_context(name, words, ctx).params
        ctx = click.Context(command, ctx, name)
