"""Prints, as JSON, the bytes and the operations a second that the cores reach together. Argument: how many cores."""

import ctypes
import json
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import torch
from llvmlite import ir

from rollserve_engine.kernels.cpu.jit.code import F32, I8, I16, I32, Pointer, Value, Variable
from rollserve_engine.kernels.cpu.jit.compiler import TASK_SIGNATURE, KernelBody, load_function
from rollserve_engine.kernels.cpu.jit.target import host_target
from rollserve_engine.kernels.cpu.matmul.dot_products import Operands
from rollserve_engine.kernels.cpu.memory import reserve

BYTES = 1 << 30  # far more than any cache holds
ITERATIONS = 3_000_000
PASSES = 5  # in each try, so that starting the threads counts for little
TRIES = 3
LINE = 64
TARGET = host_target()

Loop = Callable[[int, int], None]  # (address, count)


def _compile(write: Callable[[KernelBody, Pointer], None]) -> Loop:
    def write_task(module: ir.Module) -> dict[str, str]:
        task = KernelBody(ir.Function(module, TASK_SIGNATURE, "task"), TARGET)
        write(task, Pointer(task, task.function.args[0], I32))
        task.builder.ret_void()
        return {}

    loop = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(load_function(repr(write), TARGET, write_task)[0])
    return lambda address, count: loop(address, 0, count, 0, 0)


def _read(streams: int, ahead: int, task: KernelBody, data: Pointer) -> None:
    """Reads `stop` bytes, as so many runs side by side. Which way is fastest depends on the processor."""
    words, lanes = LINE // 4, TARGET.lanes
    length, total = task.stop // (4 * streams), Variable(task.value(0, I32).broadcast(lanes))
    with task.loop(0, length, words) as offset:
        for stream in range(streams):
            line = data + (offset + length * stream)
            if ahead:
                (line + ahead // 4).prefetch()
            for first in range(0, words, lanes):
                total.set(total + (line + first).load(lanes))
    data.store(total)


def _chains(
    step: Callable[[KernelBody, Value, Value], Value], element: ir.Type, task: KernelBody, data: Pointer
) -> None:
    """Independent sums in registers. Each feeds itself, so that the compiler can move no work out of the loop."""
    data, lanes = data.to(element), TARGET.lanes
    sums = [Variable((data + index * lanes).load(lanes)) for index in range(TARGET.accumulators)]
    factor = data[len(sums) * lanes]
    with task.loop(0, task.stop):
        for total in sums:
            total.set(step(task, total, factor))
    for index, total in enumerate(sums):
        (data + index * lanes).store(total)


def _float_step(_task: KernelBody, total: Value, factor: Value) -> Value:
    return total.fma(factor, total)


def _integer_step(operands: Operands, task: KernelBody, total: Value, factor: Value) -> Value:
    weights = total.reinterpret(I16 if operands.per_word == 2 else I8, TARGET.lanes * operands.per_word)
    return operands.add_products(task, total, weights, factor)


def _shortest_time(loop: Loop, addresses: list[int], count: int) -> float:
    """For one pass, with a thread at each address."""

    def work(address: int) -> None:
        for _ in range(PASSES):
            loop(address, count)

    times = []
    for _ in range(TRIES):
        threads = [threading.Thread(target=work, args=[address]) for address in addresses]
        began = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        times.append(time.perf_counter() - began)
    return min(times) / PASSES


def measure(cores: int) -> dict[str, float]:
    memory = reserve(BYTES).zero_()  # Written, or every page would be the kernel's one page of zeros.
    share = BYTES // cores // (8 * 4096) * (8 * 4096)
    addresses = [memory.data_ptr() + core * share for core in range(cores)]
    length = share - 8 * 17 * LINE  # so that the runs do not fall on the same cache sets
    readers = (_compile(partial(_read, streams, ahead)) for streams in (1, 2, 4, 8) for ahead in (0, 4096))
    rates = {"read": cores * length / min(_shortest_time(loop, addresses, length) for loop in readers)}

    def operations(step: Callable[[KernelBody, Value, Value], Value], element: ir.Type, per_word: int) -> float:
        seconds = _shortest_time(_compile(partial(_chains, step, element)), addresses, ITERATIONS)
        return cores * ITERATIONS * TARGET.accumulators * TARGET.lanes * per_word * 2 / seconds

    rates["float32"] = operations(_float_step, F32, 1)
    for name, weight in (("int16", torch.int16), ("int8", torch.int8)):
        operands = Operands.fastest(weight, TARGET)
        rates[name] = operations(partial(_integer_step, operands), I32, operands.per_word)
    return rates


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
