"""A network namespace with only loopback, in which a test can start processes.

`python namespace.py` makes one, says whether it could, and keeps it until its input closes.
`python namespace.py PID COMMAND...` becomes the command, in that process's namespace.
"""

import ctypes
import fcntl
import os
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
    assert [name for _, name in socket.if_nameindex()] == ["lo"]


if __name__ == "__main__":
    if sys.argv[1:]:
        enter(sys.argv[1])
        os.execv(sys.argv[2], sys.argv[2:])
    try:
        print("isolated" if create() else "refused", flush=True)
    except PermissionError:
        print("refused", flush=True)
    sys.stdin.read()
