"""`make dist`."""

import tempfile
from pathlib import Path

import click

from distribution import archives, tree
from distribution.inputs import Lock
from distribution.tools import REPOSITORY, run


@click.command()
@click.option(
    "--output",
    type=click.Path(path_type=Path, file_okay=False, resolve_path=True),
    default=REPOSITORY / "dist",
    help="The folder to write to.  [default: dist]",
)
@click.option(
    "--format",
    "formats",
    type=click.Choice(list(archives.FORMATS)),
    multiple=True,
    default=list(archives.FORMATS),
    help="Write only this. Repeatable.",
)
@click.option("--quick", is_flag=True, help="Compress as little as possible, for tests.")
@click.option(
    "--timestamp",
    type=click.IntRange(min=0),
    envvar="SOURCE_DATE_EPOCH",
    default=lambda: run("git", "log", "-1", "--format=%ct"),
    help="The time of every file.  [default: SOURCE_DATE_EPOCH, or the last commit's]",
)
def main(output: Path, formats: tuple[str, ...], quick: bool, timestamp: int) -> None:
    """Build the self-contained tarball, the packages and the image, with their checksums."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "kubegate")
        tree.build(folder, Lock.read())
        release = archives.Release(folder, tree.version_of(folder), timestamp, quick)
        written = [archives.FORMATS[name](release, output) for name in formats]
    archives.write_checksums(written, output / "SHA256SUMS")
    for path in written:
        click.echo(f"{path}  {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
