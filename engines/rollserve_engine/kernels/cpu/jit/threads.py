"""Runs a whole program of kernels on several threads in one call from Python.

Each thread starts on its own share of an operation's tasks and then takes what the others have left, so a thread that
the operating system has descheduled holds up only the task that it is in. Nothing here needs OpenMP, whose
runtime would be a second one beside torch's, spinning on the same cores.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial

from llvmlite import binding, ir

from .code import ADDRESS, I32, I64, VOID, Code, Pointer, Value, Variable
from .compiler import COLUMNS, COUNT, FUNCTION, GRAIN, RECORD_WORDS, TASK_SIGNATURE, NativeOp, load_function
from .target import host_target

LINE = 16  # words between two counters, so that no two share a cache line
# Words of the control block. OPEN is the number of the run in progress, or 0; INSIDE counts the helpers in it.
OPEN, INSIDE, SLEEPERS, PROGRAM = (index * LINE for index in range(4))
LENGTH, COUNTERS, RUNS, THREADS, WAKE_READ, WAKE_WRITE, WAKE_BYTES = range(PROGRAM + 1, PROGRAM + 8)

SPINS_BEFORE_YIELD = 2000
YIELDS_BEFORE_SLEEP = 4000  # outlasts the Python between two steps, so a busy worker's helpers stay awake


def pause(code: Code) -> None:
    """Tell the processor that this loop only waits."""
    if binding.get_process_triple().startswith("x86"):
        code.call("llvm.x86.sse2.pause", VOID)


def _wait_while(code: Code, condition: Callable[[], Value]) -> None:
    spins = Variable(code.value(0))
    with code.repeat_while(condition):
        spins.set(spins + 1)
        pause(code)
        with code.when(spins > SPINS_BEFORE_YIELD):
            code.call("sched_yield", I32)


def _work(code: Code, control: Pointer, thread: Value) -> None:
    """Take tasks, operation by operation. An operation has a claim counter per thread, then one of finished tasks."""
    threads = control[THREADS]
    with code.loop(0, control[LENGTH]) as index:
        record = (control + PROGRAM).follow(I64) + index * RECORD_WORDS
        counters = (control + COUNTERS).follow(I64) + index * (threads + 1) * LINE
        finished = counters + threads * LINE
        count, grain, columns = (record + COUNT).follow(I64).load(), record[GRAIN], record[COLUMNS]
        tasks = (count + grain - 1) // grain * columns
        function = record[FUNCTION].convert("inttoptr", TASK_SIGNATURE.as_pointer())
        done = Variable(code.value(0))
        with code.loop(0, threads) as turn:
            owner = (thread + turn) % threads
            claims = counters + owner * LINE
            first, end = ((tasks * share + threads - 1) // threads for share in (owner, owner + 1))
            with code.repeat_while(lambda: first + claims.atomic_load() < end):
                task = first + claims.atomic("add", 1)
                with code.when(task < end):
                    start = task // columns * grain
                    arguments = [start, (start + grain).at_most(count), task % columns, thread]
                    code.builder.call(function.node, [record.node, *(argument.node for argument in arguments)])
                    done.set(done + 1)
        with code.when(done > 0):
            finished.atomic("add", done)
        _wait_while(code, lambda: finished.atomic_load() < tasks)


def _lead(code: Code, control: Pointer, program: Value, length: Value, counters: Value) -> None:
    """The calling thread: opens a run, wakes the helper threads, and works with them."""
    control[PROGRAM], control[LENGTH], control[COUNTERS] = program, length, counters
    with code.loop(0, length * (control[THREADS] + 1)) as counter:
        (control + COUNTERS).follow(I64)[counter * LINE] = 0
    control[RUNS] = control[RUNS] + 1
    (control + OPEN).atomic("xchg", control[RUNS])
    sleepers = (control + SLEEPERS).atomic("xchg", 0)
    with code.when(sleepers > 0):
        code.call(
            "write", I64, control[WAKE_WRITE].convert("trunc", I32).node, (control + WAKE_BYTES).node, sleepers.node
        )
    _work(code, control, code.value(0))
    (control + OPEN).atomic("xchg", 0)
    _wait_while(code, lambda: (control + INSIDE).atomic_load() > 0)


def _help(code: Code, control: Pointer, thread: Value) -> None:
    """A helper thread: joins each run that opens, and sleeps on a pipe when none has for a while."""
    last_run, idle = Variable(code.value(0)), Variable(code.value(0))
    with code.repeat_while(lambda: thread > 0):
        run = (control + OPEN).atomic_load()
        with code.when(run > last_run):
            (control + INSIDE).atomic("add", 1)
            # The run may have closed meanwhile, and its counters may already be the next one's.
            with code.when((control + OPEN).atomic_load().equals(run)):
                _work(code, control, thread)
            (control + INSIDE).atomic("add", -1)
            last_run.set(run)
            idle.set(0)
        idle.set(idle + 1)
        code.call("sched_yield", I32)
        with code.when(idle > YIELDS_BEFORE_SLEEP):
            # A wake-up lost just here costs one run its helper, and nothing else.
            (control + SLEEPERS).atomic("add", 1)
            code.call("read", I64, control[WAKE_READ].convert("trunc", I32).node, (control + WAKE_BYTES).node, I64(1))
            idle.set(0)


@cache
def _entry_point(write: Callable[..., None], integers: int) -> Callable[..., None]:
    """It takes the control block, and so many words."""

    def write_task(module: ir.Module) -> dict[str, str]:
        code = Code(ir.Function(module, ir.FunctionType(VOID, [ADDRESS, *[I64] * integers]), "task"))
        control, *rest = code.function.args
        write(code, Pointer(code, control, I64), *(Value(code, argument) for argument in rest))
        code.builder.ret_void()
        return {}

    address, _ = load_function(write.__name__, host_target(), write_task)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + integers))(address)


class ThreadPool:
    """The calling thread plus helpers, which sleep when there is no work. One caller at a time."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lead, self._help = _entry_point(_lead, 3), _entry_point(_help, 1)
        self._counters = (ctypes.c_int64 * 0)()
        self._control = (ctypes.c_int64 * (WAKE_BYTES + size))()
        self._control[THREADS] = size
        self._control[WAKE_READ], self._control[WAKE_WRITE] = os.pipe()
        for thread in range(1, size):
            threading.Thread(target=self._help, args=(self._control, thread), name="kernels", daemon=True).start()

    def run(self, records: bytes | int, length: int) -> None:
        words = length * (self._size + 1) * LINE
        if len(self._counters) < words:
            self._counters = (ctypes.c_int64 * words)()
        self._lead(self._control, records, length, self._counters)


_shared_pool = cache(ThreadPool)  # Helper threads never end, so those of each size are started once.


class ThreadTeam:
    """Runs lists of bound kernels on `size` threads. The size may change between runs, up to `max_size`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.max_size = max(size, os.cpu_count() or 1)

    def program(self, ops: Sequence[NativeOp]) -> Callable[[], None]:
        records = b"".join([op.record for op in ops])
        length = len(records) // (RECORD_WORDS * 8)
        return partial(self._run, records, length, ops)

    def reusable(self, op: NativeOp, *names: str) -> Callable[..., None]:
        """A function that runs `op` with other addresses for these arguments, which is quicker than binding anew."""
        words = array("q", op.record)
        places = [(place, names.index(name)) for place, name in enumerate(op.names) if name in names]

        def run(*addresses: int) -> None:
            for place, index in places:
                words[place] = addresses[index]
            self._run(words.buffer_info()[0], len(words) // RECORD_WORDS, op)

        return run

    def _run(self, records: bytes | int, length: int, owners: object) -> None:
        """`owners` keeps alive every buffer that the records point to."""
        _shared_pool(self.size).run(records, length)
