"""What the daemons say of themselves."""

from collections.abc import Iterator

from cli import status
from cli.doctor.host import LocalHost
from cli.doctor.results import Result, note, ok, problem
from kubegate.runtime.problem import restart_cure


def check(host: LocalHost) -> Iterator[Result]:
    if not host.reports:
        yield note("none runs on this host", "on a node, `kubegate setup` installs them")
    for name, sentence in host.bad_settings.items():
        yield problem(f"the {name} cannot start with its settings: {sentence}", "correct that one")
    for report in host.reports:
        name = report["daemon"]
        title = f"the {name}" if name else f"the daemon at {report['admin']}"
        said = "; ".join(status.problems(report))
        if "error" in report:
            yield problem(f"{title}: {report['verdict']} ({said})", restart_cure(name or "*"))
        elif said:
            yield problem(
                f"{title}: {report['verdict']}: {said}",
                f"see any other problem here first, then http://{report['admin']}/",
            )
        else:
            yield ok(f"{title} is ready")
