"""The compiled kernels behind the common interface."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...metadata.roles import Role
from ..formats import split_by_format
from ..interface import CacheShape, Consumed, Gate, Kernels, Linear, Routing, Rows, StateShape, in_order, no_op
from . import rowwise
from .attention.cache import CpuCache, dense_heads
from .experts import CpuRouter
from .jit.compiler import Grid, Kernel, NativeOp, kernel
from .jit.target import Target, host_target
from .jit.threads import ThreadTeam
from .matmul.fixed_point import FixedPointLinear
from .matmul.groups.linear import GroupLinear
from .matmul.linear import PackedLinear, PanelLinear
from .matmul.stacked import StackedLinear
from .memory import CACHE_LINE, Arena
from .recurrent import CpuStateCache
from .sampling import NativeSampler


class CpuKernels(Kernels[NativeOp]):
    """Float32 activations over weights held in `weight_dtype`. With smaller weights the cache is 16-bit.

    With `fixed_point`, the weights are held and multiplied as 16-bit integers.
    """

    def __init__(
        self, weight_dtype: torch.dtype, threads: int, target: Target | None = None, *, fixed_point: bool = False
    ) -> None:
        self._target = target or host_target()
        self.team = ThreadTeam(threads)
        self._arena = Arena()
        self.precision = weight_dtype, fixed_point
        half = torch.float16 if self._target.converts_float16 else torch.float32
        self._weight_dtype = half if weight_dtype == torch.float16 else weight_dtype
        self._fixed_point = fixed_point or weight_dtype == torch.int8
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.cache_dtype = torch.float32 if weight_dtype == torch.float32 else half
        self.description = f"{self._target.lanes * 32}-bit {self._target.cpu} kernels"
        self.description += " in fixed point" if fixed_point else ""

    def set_threads(self, threads: int) -> None:
        self.team.size = min(threads, self.team.max_size)

    def sampler(self, vocabulary: int) -> NativeSampler:
        return NativeSampler(vocabulary, self._target, self.team)

    def buffer(self, rows: int, width: int) -> Tensor:
        # Rows an odd number of cache lines apart do not evict one another.
        per_line = CACHE_LINE // 4
        return self._arena.zeros(rows, (-(-width // per_line) | 1) * per_line, dtype=self.dtype)[:, :width]

    def pack(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        role: Role = Role.OTHER,
        consumed: Consumed = no_op,
    ) -> Linear[NativeOp]:
        if gated and len(weights) == 1:
            weights = weights[0].chunk(2)
        formats = split_by_format(weights)
        if len(formats) > 1:
            sizes = [sum(map(len, parts)) for _, parts in formats]
            biases = [None] * len(sizes) if bias is None else bias.split(sizes)
            pack = partial(self.pack, role=role, consumed=consumed)
            own = [pack(parts, part) for (_, parts), part in zip(formats, biases, strict=True)]
            return StackedLinear(own, gated, self._target)
        outputs = len(weights[0]) if gated else sum(len(part) for part in weights)
        inputs, resources = weights[0].shape[1], (self._target, self.team, self._arena)
        linear: PanelLinear
        if quantized := formats[0][0]:
            linear = GroupLinear(outputs, gated, quantized, *resources)
        elif role is Role.ROUTER:  # It is small, and rounding it would send tokens to other experts.
            exact = torch.bfloat16 if weights[0].dtype == torch.bfloat16 else torch.float32
            linear = PackedLinear(inputs, outputs, gated, exact, *resources)
        elif self._fixed_point:
            linear = FixedPointLinear(inputs, outputs, gated, self._weight_dtype, *resources, role)
        else:
            linear = PackedLinear(inputs, outputs, gated, self._weight_dtype, *resources)
        linear.fill(weights, bias, consumed)
        return linear

    def _on_rows(self, code: Kernel, x: Tensor, out: Tensor, rows: Rows, **arguments: Tensor | float) -> NativeOp:
        strides = {"x_stride": x.stride(0), "out_stride": out.stride(0)}
        return code.bind(
            Grid(rows, rowwise.ROWS_PER_TASK), x=dense_heads(x), out=dense_heads(out), **strides, **arguments
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, rows: Rows) -> NativeOp:
        norm = kernel(rowwise.norm, self._target, *x.shape[1:], False)
        return self._on_rows(norm, x, out, rows, weight=weight.to(self.dtype, copy=True), epsilon=epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, rows: Rows) -> NativeOp:
        weight, bias = (vector.to(self.dtype, copy=True) for vector in (weight, bias))
        norm = kernel(rowwise.norm, self._target, *x.shape[1:], True)
        return self._on_rows(norm, x, out, rows, weight=weight, bias=bias, epsilon=epsilon)

    def gelu(self, x: Tensor, out: Tensor, rows: Rows, *, exact: bool) -> NativeOp:
        return self._on_rows(kernel(rowwise.gelu, self._target, x.shape[1], exact), x[:, None], out[:, None], rows)

    def gate(self, gate: Tensor, x: Tensor, out: Tensor, rows: Rows, function: Gate) -> NativeOp:
        code = kernel(rowwise.gated, self._target, x.shape[1], function, gate.shape[1] == 1)
        return self._on_rows(code, x[:, None], out[:, None], rows, gate=gate, gate_stride=gate.stride(0))

    def clamped_swiglu(self, x: Tensor, out: Tensor, rows: Rows, alpha: float, limit: float) -> NativeOp:
        code = kernel(rowwise.clamped_swiglu, self._target, out.shape[1])
        return self._on_rows(code, x[:, None], out[:, None], rows, alpha=alpha, limit=limit)

    def add(self, x: Tensor, out: Tensor, rows: Rows, scale: float = 1.0) -> NativeOp:
        return self._on_rows(kernel(rowwise.add, self._target, x.shape[1]), x[:, None], out[:, None], rows, scale=scale)

    def softcap(self, x: Tensor, cap: float, rows: Rows) -> NativeOp:
        return self._on_rows(kernel(rowwise.softcap, self._target, x.shape[1]), x[:, None], x[:, None], rows, cap=cap)

    def router(self, routing: Routing, max_rows: int) -> CpuRouter:
        return CpuRouter(routing, max_rows, self._target)

    def gather(self, x: Tensor, columns: Tensor, out: Tensor, rows: Rows) -> NativeOp:
        code = kernel(rowwise.gather, self._target, len(columns))
        return self._on_rows(code, x[:, None], out[:, None], rows, columns=columns.int())

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Rows) -> NativeOp:
        rotation = kernel(rowwise.rotate, self._target, *x.shape[1:], cos.shape[1])
        return self._on_rows(rotation, x, x, rows, cos=cos, sin=sin)

    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> CpuCache:
        return CpuCache(shapes, blocks, self.cache_dtype, self._target, self.team.max_size)

    def state_cache(self, shapes: Sequence[StateShape], slots: int) -> CpuStateCache:
        return CpuStateCache(shapes, slots, self._target)

    def program(self, ops: Sequence[NativeOp | Callable[[], object]]) -> Callable[[], None]:
        """Each run of native operations is one call."""
        parts: list[Callable[[], object]] = []
        native: list[NativeOp] = []
        for op in ops:
            if isinstance(op, NativeOp):
                native.append(op)
            else:
                parts += [self.team.program(native), op]
                native = []
        return in_order([*parts, self.team.program(native)])

    def argmax_with_logprob(self, logits: Tensor) -> tuple[list[int], list[float]]:
        rows, width = logits.shape
        tokens, totals = torch.empty(rows, dtype=torch.int64), torch.empty(rows)
        op = kernel(rowwise.argmax_with_logprob, self._target, width).bind(
            Grid(Rows(rows), 1), logits=logits, stride=logits.stride(0), tokens=tokens, totals=totals
        )
        self.team.program([op])()
        return tokens.tolist(), [-math.log(total) + 0.0 for total in totals.tolist()]
