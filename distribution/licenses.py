"""Finds the licence of each thing in the tree. A thing without one stops the build."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from distribution.inputs import Pin
from distribution.tools import BuildError

_LICENSE_FILE = re.compile(r"LICEN[CS]E|COPYING|NOTICE|AUTHORS", re.IGNORECASE)
_HEAD = """\
KubeGate is under the Apache-2.0 licence. Below is all else that this build holds, with the SHA-256
of the conda-forge package or the wheel that it came from. Each has its licence in the folder of its
name. The source of each is where that package or wheel is published.

"""


@dataclass(frozen=True)
class Component:
    pin: Pin
    license: str
    texts: Mapping[str, Path]
    """The files to ship, by the name that each gets."""

    def __post_init__(self) -> None:
        if not self.texts:
            raise BuildError(f"{self.pin.name} comes with no licence text")


def of_conda_package(pin: Pin, record: Mapping[str, Any]) -> Component:
    folder = Path(record["extracted_package_dir"])
    texts = _files_in(folder / "info/licenses") | _files_in(folder / "share/licenses")
    return Component(pin, record["license"], texts)


def of_wheel(pin: Pin, site: Path) -> Component:
    (installed,) = distributions(name=pin.name, path=[str(site)])
    spelling = pin.name.replace("-", "[-_.]")
    (folder,) = (
        path for path in site.glob("*.dist-info") if re.match(f"(?i){spelling}-", path.name)
    )
    beside = {path.name: path for path in folder.iterdir() if _LICENSE_FILE.match(path.name)}
    beside.pop("licenses", None)
    # A wheel's bill of materials names what is compiled into it, with each one's licence.
    texts = beside | _files_in(folder / "licenses") | _files_in(folder / "sboms")
    fields = ("License-Expression", "License")
    named = [value for field in fields for value in installed.metadata.get_all(field, [])]
    return Component(pin, named[0].splitlines()[0] if named else "see its folder", texts)


def index(components: Iterable[Component]) -> str:
    return _HEAD + "".join(
        f"{each.pin.name} {each.pin.version}: {each.license}\n    {each.pin.sha256}\n"
        for each in components
    )


def _files_in(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
