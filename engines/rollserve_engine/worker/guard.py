"""Makes sure that nothing which a worker has started outlives it, even if it and its parent are killed together."""

import os


def guard_process_group() -> None:
    """A shell waits for the end of a pipe that only this process holds, and then kills the group."""
    if os.getpgrp() != os.getpid():
        return
    theirs, ours = os.pipe()
    held = [ours]

    def let_go() -> None:
        while held:
            os.close(held.pop())

    os.posix_spawn("/bin/sh", ["sh", "-c", "read line; kill -9 0"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)])
    os.close(theirs)
    os.register_at_fork(after_in_child=let_go)
