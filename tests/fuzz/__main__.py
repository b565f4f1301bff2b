import math
import re
import subprocess
import sys
from pathlib import Path

import click

from cli import options
from tests.fuzz.targets import TARGETS

FOLDER = Path(".fuzz")


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)), metavar="[TARGET]...")
@click.option("--duration", type=options.DURATION, default="30s", help="For each target.")
def main(names, duration):
    """Fuzz these parsers, or all. What it learns stays in .fuzz/ for the next run."""
    if failed := [name for name in names or TARGETS if not fuzz(name, duration)]:
        raise click.ClickException(f"faults in {', '.join(failed)}")


def fuzz(name, seconds):
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={math.ceil(seconds)}", "-timeout=20", f"-artifact_prefix={corpus}-"]
    command = [sys.executable, "-m", "tests.fuzz.one", name, *flags, corpus]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = run.stdout.decode(errors="replace")
    # An exception in a greenlet or a loop callback is printed, and does not stop the fuzzer.
    if run.returncode or "Traceback" in output:
        said = [line for line in output.splitlines() if not line.startswith(("#", "INFO"))]
        click.echo("\n".join([f"{name}: FAILED", *said[-40:]]))
        click.echo(f"Replay a saved input with: python -m tests.fuzz.one {name} FILE")
        return False
    runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", output)[-1]
    click.echo(f"{name:18}{runs:>9} inputs {edges:>6} edges")
    return True


main()
