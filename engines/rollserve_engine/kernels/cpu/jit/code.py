"""A thin layer over llvmlite's builder, so that a kernel reads like the loop that it compiles to.

Python's own loops and conditions run while a kernel is written: they unroll and specialise it. `Code.loop` and
`Code.when` are the ones that run in the compiled kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()


def shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _arithmetic(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(value: Value, other: Operand) -> Value:
        left, right = value.pair(other)
        emit = getattr(value.code.builder, on_floats if value.is_float else on_integers)
        return Value(value.code, emit(right, left) if reflected else emit(left, right))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(value: Value, other: Operand) -> Value:
        builder = value.code.builder
        emit = builder.fcmp_ordered if value.is_float else builder.icmp_signed
        return Value(value.code, emit(symbol, *value.pair(other)))

    return apply


class Value:
    """A scalar or a vector. Numbers and scalars are broadcast to match the other operand."""

    def __init__(self, code: Code, node: ir.Value) -> None:
        self.code = code
        self._node = node
        self.lanes: int | None = getattr(node.type, "count", None)
        self.element: ir.Type = node.type.element if self.lanes else node.type

    @property
    def node(self) -> ir.Value:
        return self._node

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32, F64)

    def pair(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        other = self.code.value(other, self.element)
        lanes = self.lanes or other.lanes
        return self.broadcast(lanes).node, other.broadcast(lanes).node

    def broadcast(self, lanes: int | None) -> Value:
        """Broadcast a scalar."""
        if lanes == self.lanes:
            return self
        builder, blank = self.code.builder, ir.Constant(shaped(self.element, lanes), ir.Undefined)
        first = builder.insert_element(blank, self.node, I32(0))
        return Value(self.code, builder.shuffle_vector(first, blank, ir.Constant(shaped(I32, lanes), None)))

    def pad(self, lanes: int, fill: float) -> Value:
        assert self.lanes
        order = ir.Constant(shaped(I32, lanes), [min(lane, self.lanes) for lane in range(lanes)])
        return Value(self.code, self.code.builder.shuffle_vector(*self.pair(fill), order))

    def every_other(self, first: int) -> Value:
        assert self.lanes
        return self.shuffle(range(first, self.lanes, 2))

    def shuffle(self, lanes: Sequence[int]) -> Value:
        order = ir.Constant(shaped(I32, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.node, self.node, order))

    def any(self) -> Value:
        """Of a vector of conditions."""
        return Value(self.code, self.code.builder.bitcast(self.node, ir.IntType(self.lanes))).differs(0)

    def reinterpret(self, element: ir.Type, lanes: int) -> Value:
        return Value(self.code, self.code.builder.bitcast(self.node, shaped(element, lanes)))

    def convert(self, instruction: str, element: ir.Type) -> Value:
        return Value(self.code, getattr(self.code.builder, instruction)(self.node, shaped(element, self.lanes)))

    def lane(self, index: Value | int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.node, self.code.value(index).node))

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return Value(self.code, self.code.builder.select(condition.node, *self.pair(otherwise)))

    def at_most(self, limit: Operand) -> Value:
        """A NaN stays a NaN, here and in `at_least`."""
        return self.code.value(limit, self.element).where(self > limit, self)

    def at_least(self, limit: Operand) -> Value:
        return self.code.value(limit, self.element).where(self < limit, self)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector whose length is a power of two."""
        assert self.lanes
        if self.lanes == 1:
            return self.lane(0)
        half, node = self.lanes // 2, self.node
        masks = (ir.Constant(shaped(I32, half), list(range(first, first + half))) for first in (0, half))
        low, high = (Value(self.code, self.code.builder.shuffle_vector(node, node, mask)) for mask in masks)
        return combine(low, high).reduce(combine)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Fused multiply-add."""
        left, right = self.pair(factor)
        third = Value(self.code, left).pair(addend)[1]
        return self.code.call(f"llvm.fmuladd.{Value(self.code, left).suffix}", left.type, left, right, third)

    @property
    def suffix(self) -> str:
        """The type as LLVM writes it in the name of an intrinsic."""
        return f"v{self.lanes}{self.element.intrinsic_name}" if self.lanes else str(self.element.intrinsic_name)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __lshift__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("shl")
    __xor__, __rshift__ = _arithmetic("xor"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")


Operand = Value | int | float


class Variable(Value):
    """A value that a loop can change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.code, initial.node)
        self._slot = self.code.stack(1, shaped(self.element, self.lanes))
        self.set(initial)

    @property
    def node(self) -> ir.Value:
        return self._slot.to(self.element).load(self.lanes).node

    def set(self, value: Operand) -> None:
        self._slot.store(self.code.value(value, self.element).broadcast(self.lanes))


class Pointer:
    def __init__(self, code: Code, node: ir.Value, element: ir.Type) -> None:
        self.code, self.node, self.element = code, node, element

    def __add__(self, offset: Value | int) -> Pointer:
        node = self.code.builder.gep(self.node, [self.code.value(offset).node], source_etype=self.element)
        return Pointer(self.code, node, self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(self.code.value(value, self.element))

    def load(self, lanes: int | None = None) -> Value:
        return Value(self.code, self.code.builder.load(self.node, align=1, typ=shaped(self.element, lanes)))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.node, self.node, align=1)

    def to(self, element: ir.Type) -> Pointer:
        return Pointer(self.code, self.node, element)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.code, self.code.builder.select(condition.node, self.node, otherwise.node), self.element)

    def follow(self, element: ir.Type) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.code, self.to(ADDRESS).load().node, element)

    def prefetch(self) -> None:
        """Start to bring this address into the second-level cache."""
        read, second_level, data = I32(0), I32(2), I32(1)
        self.code.call("llvm.prefetch.p0", VOID, self.node, read, second_level, data)

    def atomic_load(self) -> Value:
        return Value(self.code, self.code.builder.load_atomic(self.node, "seq_cst", 8, typ=I64))

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """Apply `add` or `xchg`, and give the value from before."""
        return Value(
            self.code, self.code.builder.atomic_rmw(operation, self.node, self.code.value(operand).node, "seq_cst")
        )


class Code:
    """The body of one function."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.builder = ir.IRBuilder(function.append_basic_block("variables"))
        body = function.append_basic_block("body")
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def value(self, value: Operand, element: ir.Type = I64) -> Value:
        return value if isinstance(value, Value) else Value(self, ir.Constant(element, value))

    def floats(self, fill: float, lanes: int | None) -> Value:
        return self.value(fill, F32).broadcast(lanes)

    def iota(self, lanes: int) -> Value:
        return Value(self, ir.Constant(shaped(I32, lanes), list(range(lanes))))

    def stack(self, count: int, element: ir.Type = F32) -> Pointer:
        with self.builder.goto_entry_block():
            node = self.builder.alloca(ir.ArrayType(element, count))
        node.type, node.align = ADDRESS, 64
        return Pointer(self, node, element)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        """Call an LLVM intrinsic or a function of the C library."""
        module = self.function.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return Value(
            self, self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)
        )

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.node):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().node, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = Variable(self.value(start))
        with self.repeat_while(lambda: index < stop):
            yield Value(self, index.node)
            index.set(index + step)

    def each_case(self, selector: Value, cases: range) -> Iterator[int]:
        """Write the caller's loop body once per case; at run time only the selected one executes."""
        for case in cases:
            with self.when(selector.equals(case)):
                yield case

    def each_vector(self, width: int, lanes: int) -> Iterator[tuple[Any, int]]:
        """Cover `width` elements, giving offset and lanes: a loop over whole vectors, then one short vector."""
        whole = width - width % lanes
        with self.loop(0, whole, lanes) as offset:
            yield offset, lanes
        if whole < width:
            yield whole, width - whole
