"""Hangs a Python process's disk and name lookups for as long as the file $HANG_WHILE exists.

A test puts this folder on a daemon's PYTHONPATH. Other threads really hang. The main thread, which
runs the event loop, goes on after printing where it would have hung, so one run lists every place.
"""

import os
import sys
import threading
import time

FLAG = os.environ["HANG_WHILE"]
AUDITED = {"open", "import", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename"}
AUDITED |= {"os.chmod", "socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


def block(event, target):
    if str(target).startswith(("/proc/", "/dev/", "/sys/")) or not os.access(FLAG, os.F_OK):
        return
    if threading.get_ident() != threading.main_thread().ident:
        while os.access(FLAG, os.F_OK):
            time.sleep(0.05)
        return
    frame, places = sys._getframe(2), []
    while frame:
        if not frame.f_code.co_filename.startswith(("<", sys.base_prefix + "/lib/")):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    os.write(2, f"THE LOOP WAITS: {event} {target} at {' < '.join(places[:3])}\n".encode())


def audit(event, args):
    if event in AUDITED and not isinstance(args[0], int):
        block(event, args[0])


def intercept(name):
    real = getattr(os, name)

    def call(target, *args, **kwargs):
        block(name, target)
        return real(target, *args, **kwargs)

    setattr(os, name, call)


sys.addaudithook(audit)
for unaudited in ("stat", "lstat", "fsync"):
    intercept(unaudited)
