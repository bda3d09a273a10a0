"""A network namespace with only loopback, in which a test can start processes.

`python namespace.py` makes one, says whether it could, and keeps it until its input closes. It then kills
whatever still runs there, so a test that is itself killed leaves nothing behind.
`python namespace.py PID COMMAND...` becomes the command, in that process's namespace.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

NEW_USER, NEW_NET = 0x10000000, 0x40000000
SET_INTERFACE_FLAGS, UP = 0x8914, 1

libc = ctypes.CDLL(None, use_errno=True)


def create():
    user, group = os.getuid(), os.getgid()
    if not hasattr(libc, "unshare"):
        return False
    if libc.unshare(NEW_NET):  # Without privileges, it takes a user namespace too.
        if libc.unshare(NEW_USER | NEW_NET):
            return False
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    return True


def enter(pid):
    for kind in ("user", "net"):
        theirs = f"/proc/{pid}/ns/{kind}"
        if os.readlink(theirs) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as file:
                if libc.setns(file.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {theirs}")


def residents():
    """The other processes of this namespace."""
    found, own = [], os.readlink("/proc/self/ns/net")
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == own:
                found.append(pid)
    return found


def hold():
    try:
        isolated = create()
    except PermissionError:
        isolated = False
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the test, which closes the input.
    print("isolated" if isolated else "refused", flush=True)
    sys.stdin.read()
    while isolated and (pids := residents()):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1:]:
        enter(sys.argv[1])
        os.environ["RES_OPTIONS"] = "attempts:0"  # The machine's name server is not in here.
        os.execvp(sys.argv[2], sys.argv[2:])
    hold()
