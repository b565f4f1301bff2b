"""Old names of what the daemons share, the admin app and the demo."""

MODULES: dict[str, list[str]] = {}

NAMES: dict[str, str] = {}

MEMBERS: dict[str, dict[str, str]] = {}

ARGUMENTS: dict[str, dict[str, str | None]] = {}

CALLS: dict[str, str] = {}
