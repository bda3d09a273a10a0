"""Turns kernel descriptions into machine code, and binds it to arguments."""

import struct
from collections.abc import Callable
from ctypes import addressof
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from torch import Tensor

from ...interface import Rows
from .code import ADDRESS, F32, I64, VOID, Code, Pointer, Value
from .object_cache import OBJECT_CACHE, Compiled
from .target import Target

# An operation is a record of 64-bit words: this header, then the kernel's arguments.
FUNCTION, COUNT, GRAIN, COLUMNS, FIRST_ARGUMENT = range(5)
RECORD_WORDS = 24

# function(record, first row, end row, column, thread)
TASK_SIGNATURE = ir.FunctionType(VOID, [ADDRESS, I64, I64, I64, I64])


def _machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )


def _compile(module: ir.Module, target: Target) -> bytes:
    """To an object file."""
    module.triple, machine = binding.get_process_triple(), _machine(target)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # Kernels are vectorised and unrolled as written; a second attempt by LLVM only costs compile time.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def load_function(key: str, target: Target, write: Callable[[ir.Module], dict[str, str]]) -> tuple[int, dict[str, str]]:
    """The address and the parameters of the function `task`, which `write` adds to a module unless it is cached."""
    key = f"{key} {target}"
    if (compiled := OBJECT_CACHE.read(key)) is None:
        parameters = write(module := ir.Module())
        OBJECT_CACHE.write(key, compiled := Compiled(_compile(module, target), parameters))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(compiled.code))
    engine.finalize_object()
    address: int = engine.get_function_address("task")
    engine.detach()  # Never freed: a helper thread may still be in this code when the interpreter exits.
    return address, compiled.parameters


class Grid(NamedTuple):
    """An operation's tasks: one for each `grain` of its `units` (often rows) and each of its `columns`."""

    units: Rows
    grain: int
    columns: int = 1


class NativeOp(NamedTuple):
    """A kernel bound to its arguments."""

    record: bytes  # several, end to end, after `then`
    owners: object  # keeps alive what the record points to
    names: tuple[str, ...]  # of the record's words

    def then(self, other: "NativeOp") -> "NativeOp":
        return NativeOp(self.record + other.record, (self.owners, other.owners), self.names + other.names)

    def keeping(self, owners: object) -> "NativeOp":
        """For what it reaches through an address that is no tensor's."""
        return self._replace(owners=(self.owners, owners))


class KernelBody(Code):
    """The body of a kernel. It handles rows `start` to `stop` of one `column` of its grid."""

    def __init__(self, function: ir.Function, target: Target) -> None:
        super().__init__(function)
        self.target = target
        self.parameters: dict[str, str] = {}
        self._record = Pointer(self, function.args[0], I64)
        self.start, self.stop, self.column, self.thread = (Value(self, argument) for argument in function.args[1:])

    def _declare(self, name: str, layout: str) -> Pointer:
        self.parameters.setdefault(name, layout)
        return self._record + (FIRST_ARGUMENT + list(self.parameters).index(name))

    def integer(self, name: str) -> Value:
        return self._declare(name, "q").load()

    def real(self, name: str) -> Value:
        return self._declare(name, "f4x").to(F32).load()

    def pointer(self, name: str, element: ir.Type = F32) -> Pointer:
        return self._declare(name, "q").follow(element)


class Kernel:
    def __init__(self, address: int, parameters: dict[str, str]) -> None:
        self._address = address
        self._names = list(parameters)
        spare = RECORD_WORDS - FIRST_ARGUMENT - len(parameters)
        self._word_names = (*[""] * FIRST_ARGUMENT, *parameters, *[""] * spare)
        self._layout = struct.Struct(f"={FIRST_ARGUMENT}q{''.join(parameters.values())}{spare * 8}x")

    def bind(self, grid: Grid, **arguments: Tensor | float) -> NativeOp:
        values = [arguments[name] for name in self._names]
        words = [value.data_ptr() if isinstance(value, Tensor) else value for value in values]
        record = self._layout.pack(self._address, addressof(grid.units), grid.grain, grid.columns, *words)
        return NativeOp(record, (grid, values), self._word_names)


@cache
def kernel(write: Callable[..., None], target: Target, *constants: Any) -> Kernel:
    """Compile `write(task, *constants)`, once for each choice of constants."""

    def write_task(module: ir.Module) -> dict[str, str]:
        task = KernelBody(ir.Function(module, TASK_SIGNATURE, "task"), target)
        write(task, *constants)
        task.builder.ret_void()
        return task.parameters

    return Kernel(*load_function(f"{write.__module__}.{write.__qualname__}{constants}", target, write_task))
