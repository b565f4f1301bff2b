"""The program's entry point. It runs the exec plugin without loading click or any command."""

import sys


def main() -> int:
    if sys.argv[1:2] == ["credential"]:
        from cli.plugin import credential

        # Arguments in any other form than the one that we write, such as --help, go to click.
        if (settings := credential.settings_in(sys.argv[2:])) is not None:
            return credential.main(settings)
    from cli.main import main as run_command

    return run_command()
