import secrets
from functools import partial

import click

from cli import options
from tests.chaos import schedule
from tests.chaos.run import ChaosError, run
from tests.lab import tools


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="The same seed gives the same faults.  [default: random]")
@click.option("--duration", type=options.DURATION, default="20m", help="How long to strike.")
@click.option("--longest", type=options.DURATION, default="30s", help="The longest single fault.")
@click.option(
    "--only",
    type=click.Choice(schedule.actions()),
    multiple=True,
    help="Play only the rounds with this fault. Repeatable.",
)
def main(seed, duration, longest, only):
    """Break a real cluster in every way that we know, and check KubeGate's promises."""
    if obstacle := tools.obstacle():
        raise click.ClickException(f"the lab cannot run here: {obstacle}")
    seed = secrets.randbelow(10**6) if seed is None else seed
    try:
        run(seed, duration, longest, partial(print, flush=True), only)
    except ChaosError as error:
        raise click.ClickException(str(error)) from None


main()
