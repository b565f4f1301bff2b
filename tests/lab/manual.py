"""Follows a page of the docs on a lab cluster, so that the page cannot drift from the product.

Each `sh` block starts with a comment that says where it runs, and runs on all of those at once
unless the comment adds "one at a time".
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.lab.control_plane import POD_CIDR
from tests.lab.kubeadm import IGNORED, KubeadmCluster

DOCS = Path(__file__).parents[2] / "docs"

# All that differs from what an operator types: the lab has no registry, and nobody to say yes.
LAB_FLAG = f"--ignore-preflight-errors={','.join(IGNORED)},ImagePull"
_LAB_KUBEADM = f"""\
kubeadm() {{
    local more=()
    [[ $1 =~ token|certs ]] || more+=({LAB_FLAG})
    [[ $2 != apply ]] || more+=(--yes)
    command kubeadm "$@" "${{more[@]}}"
}}
"""


class Manual:
    def __init__(self, cluster: KubeadmCluster, page: str) -> None:
        self._cluster = cluster
        self._text = (DOCS / page).read_text()
        self.variables = {
            "BALANCER": cluster.host("lb").ip,
            "ENDPOINT": cluster.endpoint,
            "PODS": POD_CIDR,
            "VERSION": cluster.version,
        }

    def follow(self, chapter: str, section: str, **variables: str) -> str:
        """Run the blocks under two headings, and return all that they printed."""
        text = _under(_under(self._text, f"## {chapter}"), f"### {section}")
        blocks = re.findall(r"^```sh\n# On ([^,\n]+)(.*)\n((?:.*\n)*?)```", text, re.MULTILINE)
        assert blocks, f"{section!r} has no commands"
        env = self.variables | variables
        return "".join(
            result.stdout
            for place, rest, script in blocks
            for hosts in self._batches(place, one_at_a_time="one at a time" in rest)
            for result in self._cluster.shell_on_all(hosts, _LAB_KUBEADM + script, env=env)
        )

    def _batches(self, place: str, *, one_at_a_time: bool) -> list[Sequence[str]]:
        hosts = self._places()[place]
        return [[host] for host in hosts] if one_at_a_time else [hosts]

    def _places(self) -> Mapping[str, Sequence[str]]:
        control_planes, workers = self._cluster.cp_names, self._cluster.worker_names
        return {
            "your machine": ["client"],
            "every node": [*control_planes, *workers],
            "every worker": workers,
            "every control plane": control_planes,
            "the first control plane": control_planes[:1],
            "every other control plane": control_planes[1:],
            "the new control plane": control_planes[-1:],
            "the control plane that goes": control_planes[-1:],
            "that worker": workers[-1:],
            "the new worker": workers[-1:],
        }


def _under(text: str, heading: str) -> str:
    level = heading.split()[0]
    _, found, rest = text.partition(f"\n{heading}\n")
    assert found, f"there is no heading {heading!r}"
    return rest.partition(f"\n{level} ")[0]
