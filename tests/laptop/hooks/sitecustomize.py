"""Shows KubeGate's own code the standard library as the system in $PRETEND_TO_BE has it.

A test puts this folder on a command's PYTHONPATH. Libraries still see Linux, since each has its own
port to those systems. So this finds what we use and they lack, and is no run on either.
"""

import builtins
import os
import re
import sys
import types

SYSTEM = os.environ["PRETEND_TO_BE"]
OURS = {"admin", "agent", "cli", "demo", "gateway", "kubegate", "proxy", "__main__"}

NOT_ON_MACOS = {
    "socket": "TCP_(?!NODELAY).*|SOCK_(NONBLOCK|CLOEXEC)|AF_(NETLINK|PACKET)|NETLINK_.*|MSG_MORE"
    "|SO_(PEERCRED|PASSCRED|MARK|BINDTODEVICE|DOMAIN|PROTOCOL)|IP_TRANSPARENT",
    "os": "splice|SPLICE_.*|pipe2|pidfd_open|memfd_create|eventfd|sched_.etaffinity|waitid|.*xattr"
    "|O_(TMPFILE|PATH|DIRECT)|fdatasync|getrandom|.etres.id|posix_fa.*",
    "select": "epoll|EPOLL.*|POLLRDHUP",
    "signal": "sigwaitinfo|sigtimedwait|pidfd_send_signal|SIG(RTM..|PWR|POLL|CLD|STKFLT)",
    "fcntl": "F_(.ETPIPE_SZ|OFD_.*)",
    "resource": "prlimit",
    "time": "CLOCK_BOOTTIME",
}
NOT_ON_WINDOWS = {
    "socket": "AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT|SCM_.*|CMSG_.*|(send|recv)_fds",
    "os": "fork.*|register_at_fork|gete?[ug]id|[gs]et(sid|pgid|pgrp)|killpg|tc.etpgrp|[fl]?chown"
    "|fchmod|uname|mkfifo|ttyname|ctermid|wait[34]?|W[A-Z]+|posix_spawnp?|sysconf|statvfs|pread"
    "|O_(NONBLOCK|CLOEXEC|NOFOLLOW|DIRECTORY|NOCTTY)|[gs]et_blocking|lockf|nice",
    "select": "poll|POLL.*|PIPE_BUF",
    "signal": "SIG(?!INT$|TERM$|ABRT$|FPE$|ILL$|SEGV$|_DFL|_IGN).*|pthread_.*|sig(wait|pending)"
    "|alarm|pause|.etitimer|siginterrupt",
    "time": "clock_.*|CLOCK_.*|tzset",
}
MISSING = [NOT_ON_MACOS, *([NOT_ON_WINDOWS] if SYSTEM == "win32" else [])]
MISSING_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "syslog"}


def exit_if_open(watcher):
    """libuv goes on writing to a watcher that was freed unclosed. This makes the crash sure."""
    if watcher._watcher and not sys.is_finalizing():
        os.write(2, f"a {type(watcher).__name__} watcher was dropped without close()\n".encode())
        os._exit(70)


if SYSTEM == "win32":
    os.environ["GEVENT_LOOP"] = "libuv"  # The only one that gevent has there.
    import gevent.libuv.watcher

    gevent.libuv.watcher.watcher.__del__ = exit_if_open


class Reduced(types.ModuleType):
    """A module without the names that the system lacks."""

    def __getattr__(self, name):
        module = self.__name__
        if any(re.fullmatch(names.get(module, ""), name) for names in MISSING):
            raise AttributeError(f"on {SYSTEM}, module {module!r} has no attribute {name!r}")
        if (module, name) == ("sys", "platform"):
            return SYSTEM
        return getattr(sys.modules[module], name)

    def __setattr__(self, name, value):
        setattr(sys.modules[self.__name__], name, value)


def is_ours(names):
    return (names or {}).get("__name__", "").partition(".")[0] in OURS


def reducing_import(name, names=None, local_names=None, fromlist=(), level=0):
    if is_ours(names) and SYSTEM == "win32" and name in MISSING_MODULES:
        raise ModuleNotFoundError(f"on {SYSTEM}, there is no module named {name!r}")
    module = real_import(name, names, local_names, fromlist, level)
    if not is_ours(names) or name not in ("sys", *NOT_ON_MACOS):
        return module
    for wanted in fromlist or ():  # Python would otherwise look for it among the submodules.
        getattr(Reduced(name), wanted)
    return Reduced(name)


def hide_proc(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith(("/proc", "/sys")):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if is_ours(frame.f_globals):
            raise FileNotFoundError(2, f"No such file on {SYSTEM}", args[0])


real_import, builtins.__import__ = builtins.__import__, reducing_import
sys.addaudithook(hide_proc)
