"""The option tables of docs/configuration.md. `make docs` runs this to rewrite them."""

import re
from pathlib import Path

import click

from cli.config import options_of
from tests.cli.commands import leaves

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARKER = "<!-- `make docs` writes the rest of this page from the commands themselves. -->\n"
COMMON = ("log-format", "log-level")


def reference():
    commands = leaves()
    common = [options_of(commands["status"])[key] for key in COMMON]
    sections = [_section("Every command", common)]
    for name, command in commands.items():
        if own := [option for key, option in options_of(command).items() if key not in COMMON]:
            sections.append(_section(f"kubegate {name}", own))
    return "".join(sections)


def _section(title, options):
    rows = [_row(option) for option in options if not option.hidden]
    lines = ["", f"### {title}", "", "| Option | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


def _row(option):
    ctx = click.Context(click.Command("kubegate"), show_default=True)
    flags = " / ".join([max(option.opts, key=len), *option.secondary_opts])
    usage = flags if option.is_flag else f"{flags} {option.make_metavar(ctx)}"
    meaning, _, described = " ".join((option.help or "").split()).partition(" [default: ")
    if option.required:
        default = "required"
    elif value := option.get_help_extra(ctx).get("default"):
        default = value.strip("()") if value.startswith("(") else f"`{value}`"
    else:
        default = described.removesuffix("]")
    meaning = re.sub(r"`([^`]*)`|(--[a-z-]+)", r"`\1\2`", meaning)
    cells = (cell.replace("|", r"\|") for cell in (f"`{usage}`", default, meaning))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + reference())
