"""Old names of the link, the tunnel and the agent."""

MODULES: dict[str, list[str]] = {
    "kubegate.cluster.control": ["kubegate.link.control"],
    "kubegate.cluster.dials": ["kubegate.link.dials"],
    "kubegate.cluster.messages": ["kubegate.link.messages"],
    "kubegate.cluster.roster": ["kubegate.cluster.member_watcher"],
    "kubegate.cluster.stopping": ["kubegate.link.connection"],
    "kubegate.wire.flow": ["kubegate.link.flow"],
    "kubegate.wire.frames": ["kubegate.link.frames"],
    "kubegate.wire.inlet": ["kubegate.link.receiver"],
    "kubegate.wire.lines": ["kubegate.link.lines"],
    "kubegate.wire.link": ["kubegate.link.connection"],
    "kubegate.wire.liveness": ["kubegate.link.keepalive"],
    "kubegate.wire.outlet": ["kubegate.link.sender"],
    "kubegate.wire.session": ["kubegate.link.h2_state"],
    "kubegate.wire.stream": ["kubegate.link.stream"],
}

NAMES: dict[str, str] = {
    "kubegate.cluster.control:Control": "kubegate.link.control:ControlStream",
    "kubegate.cluster.dials:Route": "kubegate.link.dials:DialRoute",
    "kubegate.cluster.dials:agent_pace": "kubegate.link.dials:agent_keepalive",
    "kubegate.cluster.dials:tunnel_pace": "kubegate.link.dials:tunnel_keepalive",
    "kubegate.cluster.roster:Roster": "kubegate.cluster.member_watcher:MemberWatcher",
    "kubegate.wire.flow:BRISK_SECONDS": "kubegate.link.flow:FAST_READER_SECONDS",
    "kubegate.wire.flow:FAR_WINDOW": "kubegate.link.flow:MAX_STREAM_WINDOW",
    "kubegate.wire.flow:Growth": "kubegate.link.flow:WindowBudget",
    "kubegate.wire.flow:Holding": "kubegate.link.flow:BufferBudget",
    "kubegate.wire.flow:LINK_GROWTH": "kubegate.link.flow:LINK_WINDOW_BUDGET",
    "kubegate.wire.flow:MAX_HELD_BYTES": "kubegate.link.flow:MAX_BUFFERED_BYTES",
    "kubegate.wire.flow:NEAR_WINDOW": "kubegate.link.flow:SHORT_PATH_WINDOW",
    "kubegate.wire.flow:TRIAL_BYTES": "kubegate.link.flow:PREAUTH_BYTES",
    "kubegate.wire.flow:TRIAL_FRAMES": "kubegate.link.flow:PREAUTH_FRAMES",
    "kubegate.wire.flow:Trial": "kubegate.link.flow:PreauthLimit",
    "kubegate.wire.flow:Window": "kubegate.link.flow:ReceiveWindow",
    "kubegate.wire.inlet:Inlet": "kubegate.link.receiver:Receiver",
    "kubegate.wire.inlet:SIGN_OF_LIFE_BYTES": "kubegate.link.receiver:WINDOW_UPDATE_BYTES",
    "kubegate.wire.inlet:SIGN_OF_LIFE_SECONDS": "kubegate.link.receiver:WINDOW_UPDATE_SECONDS",
    "kubegate.wire.lines:Lines": "kubegate.link.lines:LineChannel",
    "kubegate.wire.link:FAREWELL_SECONDS": "kubegate.link.connection:LINGER_SECONDS",
    "kubegate.wire.liveness:Liveness": "kubegate.link.keepalive:Keepalive",
    "kubegate.wire.liveness:Pace": "kubegate.link.keepalive:KeepaliveConfig",
    "kubegate.wire.outlet:Outlet": "kubegate.link.sender:Sender",
    "kubegate.wire.session:Session": "kubegate.link.h2_state:H2State",
    "kubegate.wire.stream:Shared": "kubegate.link.stream:LinkContext",
}

MEMBERS: dict[str, dict[str, str]] = {
    "kubegate.link.connection:Link": {"held": "buffered", "trust": "lift_preauth_limit"},
    "kubegate.link.flow:WindowBudget": {"measured": "note_round_trip"},
    "kubegate.link.h2_state:H2State": {"first_credit": "initial_window"},
    "kubegate.link.keepalive:Keepalive": {"answered": "receive_pong"},
    "kubegate.link.receiver:Receiver": {"heard_at": "received_at", "trial": "preauth_limit"},
    "kubegate.link.sender:Sender": {"forget": "stop_waiting"},
    "kubegate.link.stream:LinkContext": {
        "growth": "window_budget",
        "holding": "buffer_budget",
        "outlet": "sender",
        "session": "h2_state",
    },
}

ARGUMENTS: dict[str, dict[str, str | None]] = {
    "kubegate.link.connection:Link": {"on_trial": "preauth", "pace": "keepalive"},
    "kubegate.link.flow:ReceiveWindow": {"growth": "budget"},
    "kubegate.link.h2_state:H2State": {"outlet": "sender"},
    "kubegate.link.keepalive:Keepalive": {
        "inlet": "receiver",
        "outlet": "sender",
        "pace": "config",
    },
    "kubegate.link.receiver:Receiver": {"outlet": "sender"},
}

CALLS: dict[str, str] = {}
