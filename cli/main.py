"""The `kubegate` command: finds the subcommand, runs it, and turns failures into one sentence."""

import importlib
import re
import sys
from collections.abc import Sequence

import click
from click.shell_completion import CompletionItem, get_completion_class

from cli import config
from kubegate import __version__
from kubegate.runtime.errors import SettingError

EXIT_BAD_SETTING = 2
EXIT_INTERRUPTED = 130

# Errors quote arguments, and a CI job may pass a ticket or a key where a file's name belongs.
_SECRET = re.compile(r"eyJ[\w-]{8,}\.[\w.-]+|-----BEGIN [A-Z ]*PRIVATE KEY.*|kubegate1\.[\w-]+")

# Each command lives in cli/<name> and is imported only when it runs, so that a daemon on every
# node does not carry the others' code. The summaries stand here to keep --help as light.
SECTIONS = {
    "Daemons": {
        "gate": "Let only ticket holders and the cluster reach the API server.",
        "tunnel": "Carry the API server's connections to nodes, pods and Services.",
        "agent": "Hold this node's end of the tunnel.",
        "proxy": "Keep this node connected to a healthy control plane.",
        "repoint": "Keep the kubelet on the proxy for as long as the proxy works.",
        "worker": "Run the agent, the proxy and repoint in one process.",
    },
    "Access": {
        "ticket": "Make signing keys; issue, inspect and revoke tickets.",
        "login": "Log in at your identity provider, so that kubectl gets through the gate.",
        "logout": "Forget the current context's login and cached ticket.",
        "run": "Run a command whose Kubernetes client cannot use an HTTPS proxy.",
        "credential": "Give kubectl a ticket and the user's credential, as its exec plugin.",
        "admit": "Let an address in without a ticket for a while.",
        "join": "Add a node through enforcing gates with one pasted line.",
        "lockdown": "Close this host's Kubernetes ports with nftables.",
    },
    "Operation": {
        "setup": "Show or write what a kubeadm node needs to run KubeGate.",
        "client-ip": "Load the rules with which the API server sees clients' addresses.",
        "restart": "Take this node's running daemons to the installed version.",
        "status": "Show the daemons on this host.",
        "ui": "Open the whole cluster as a live page.",
        "doctor": "Prove each path from this host and name the broken hop.",
        "demo": "Run the real daemons around a stand-in cluster, without root.",
        "completion": "Print the script that completes kubegate in a shell.",
    },
}
SUMMARIES = {name: text for section in SECTIONS.values() for name, text in section.items()}
# The other commands are a person's, and run on macOS and Windows too.
LINUX_ONLY = {*SECTIONS["Daemons"], "lockdown", "setup", "client-ip", "restart", "doctor", "demo"}

EXAMPLES = """\b
Examples:
  kubegate demo                     see all three paths at work
  kubegate setup worker             show what this node needs
  kubegate status                   what runs here, and is it ready?
  kubegate gate --help              one command's options and examples
\b
An option can also come from the environment (KUBEGATE_STATE_DIR for
--state-dir) or from /etc/kubegate/config.yaml, in that order.
"""


class Commands(click.Group):
    """Imports a command when it is asked for, and gives it the settings that all commands share."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUMMARIES:
            return None
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        command = importlib.import_module(f"cli.{cmd_name.replace('-', '_')}").command
        return config.configurable(command, daemon=cmd_name in SECTIONS["Daemons"])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in SUMMARIES and not name.startswith("-") and not ctx.resilient_parsing:
            raise SettingError(f"there is no command {name!r}{config.suggestion(name, SUMMARIES)}")
        if name in LINUX_ONLY and sys.platform != "linux" and not ctx.resilient_parsing:
            raise SettingError(f"`kubegate {name}` is for a cluster's hosts, and needs Linux")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUMMARIES))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [
            CompletionItem(name, help=text)
            for name, text in SUMMARIES.items()
            if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    "kubegate",
    cls=Commands,
    epilog=EXAMPLES,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(__version__, message="kubegate %(version)s")
def kubegate() -> None:
    """Keep a Kubernetes control plane on the public internet private and reachable."""


@kubegate.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes kubegate in a shell.

    \b
    Examples:
      kubegate completion bash > /etc/bash_completion.d/kubegate
      source <(kubegate completion zsh)
      kubegate completion fish > ~/.config/fish/completions/kubegate.fish
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(kubegate, {}, "kubegate", "_KUBEGATE_COMPLETE").source())


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        outcome = kubegate.main(arguments, prog_name="kubegate", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return error.exit_code
    except click.BadParameter as error:
        return _fail(config.bad_value_message(error), EXIT_BAD_SETTING)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except SettingError as error:
        return _fail(str(error), EXIT_BAD_SETTING)
    except click.Abort:
        return EXIT_INTERRUPTED
    return outcome if isinstance(outcome, int) else 0


def _fail(sentence: str, exit_code: int) -> int:
    line = _SECRET.sub("(a secret, not shown)", " ".join(sentence.split()))
    click.echo(f"kubegate: {line}", err=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
