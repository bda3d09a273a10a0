"""Recurrent state on a GPU, and the launches that advance it."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..interface import DeltaWeights, StateShape, StateUpdates
from ..recurrent import TorchStateCache
from ..reference import TorchOp
from . import delta_net
from .delta_net import UPDATE_FIELDS
from .rowwise import lanes_for, row_stride

SEQUENCES_AT_ONCE = 16
TOKENS, CHANNELS = 8, 128  # of the convolution's tile
VALUE_LANES = 32


class TritonStateCache(TorchStateCache):
    def __init__(self, shapes: Sequence[StateShape], slots: int, device: torch.device) -> None:
        super().__init__(shapes, slots, device)
        # Graphs read it at a fixed address. No two updates of a step end in the same slot.
        self._plan = torch.zeros(2 + slots * (1 + UPDATE_FIELDS), dtype=torch.int32, device=device)
        self._slots = slots

    def begin_step(self, updates: Sequence[StateUpdates]) -> None:
        bounds = accumulate((len(own) * UPDATE_FIELDS for own in updates), initial=len(updates) + 2)
        plan, row = array("i", (len(updates), *bounds)), 0
        for length, source, target in (update for own in updates for update in own):
            plan.extend((row, length, source % (self._slots + 1), target))
            row += length
        self._plan[: len(plan)].copy_(torch.frombuffer(plan, dtype=torch.int32), non_blocking=True)

    def gated_delta(
        self, layer: int, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor, weights: DeltaWeights
    ) -> list[TorchOp]:
        shape, slots, plan = self._shapes[layer], self._states[layer], self._plan
        taps, rates, dt_bias = (vector.to(self._device, torch.float32).contiguous() for vector in weights)
        sequences, past = min(self._slots, SEQUENCES_AT_ONCE), shape.conv_length - 1
        convolution = row_stride(qkv), shape.elements, shape.channels, past, 1 << past.bit_length(), TOKENS, CHANNELS
        rule = *map(row_stride, (b, a, out)), shape.elements, *shape[:4], lanes_for(shape.key_width), VALUE_LANES

        def run() -> None:
            mixed = slots.new_empty(qkv.shape)
            delta_net.convolve[sequences, -(-shape.channels // CHANNELS)](qkv, mixed, slots, taps, plan, *convolution)
            grid = sequences, shape.value_heads, -(-shape.value_width // VALUE_LANES)
            delta_net.recur[grid](mixed, b, a, out, slots, rates, dt_bias, plan, *rule)

        return [run]
