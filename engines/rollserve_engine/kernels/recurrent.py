"""Gated DeltaNet in plain torch, over the states of many sequences."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .interface import L2_EPSILON, DeltaWeights, StateCache, StateShape, StateUpdates

TOKENS_AT_ONCE = 64


def delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """For a few tokens at once, as [heads, tokens, width]. It updates `state`, [heads, key width, value width].

    What each token adds to the state depends on what the earlier ones added, which is a triangular system.
    """
    total = log_decay.cumsum(1)
    decay, since_start = (total - total.mT).tril().exp().tril(), total.exp()
    system, wanted = beta * (k @ k.mT) * decay, beta * (v - since_start * (k @ state))
    added = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    out: Tensor = since_start * (q @ state) + ((q @ k.mT) * decay) @ added
    state.mul_(since_start[:, -1:]).add_((k * decay[:, -1:].mT).mT @ added)
    return out


class TorchStateCache(StateCache[Callable[[], object]]):
    def __init__(self, shapes: Sequence[StateShape], slots: int, device: torch.device) -> None:
        self._shapes, self._device = shapes, device
        # The last slot is the empty state.
        self._states = [torch.zeros(slots + 1, shape.elements, device=device) for shape in shapes]
        self._updates: Sequence[StateUpdates] = ()

    def begin_step(self, updates: Sequence[StateUpdates]) -> None:
        self._updates = updates

    def tensors(self, slot: int) -> list[Tensor]:
        return [layer[slot] for layer in self._states]

    def gated_delta(
        self, layer: int, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor, weights: DeltaWeights
    ) -> list[Callable[[], object]]:
        shape, slots = self._shapes[layer], self._states[layer]
        conv, rates, dt_bias = (vector.to(self._device, torch.float32) for vector in weights)
        sizes, group = [shape.key_heads * shape.key_width] * 2, shape.value_heads // shape.key_heads

        def advance(slot: Tensor, rows: slice) -> None:
            history = slot[: shape.history_elements].view(-1, shape.channels)
            state = slot[shape.history_elements :].view(shape.value_heads, shape.key_width, shape.value_width)
            inputs = torch.cat([history, qkv[rows].float()])
            history.copy_(inputs[len(inputs) - len(history) :])
            mixed = functional.silu((inputs.unfold(0, shape.conv_length, 1) * conv).sum(2))
            *qk, v = mixed.split([*sizes, shape.channels - sum(sizes)], dim=1)
            q, k = (part.unflatten(1, (shape.key_heads, -1)).repeat_interleave(group, 1) for part in qk)
            q, k = (part * torch.rsqrt(part.square().sum(2, keepdim=True) + L2_EPSILON) for part in (q, k))
            gates = b[rows].float().sigmoid(), -rates * functional.softplus(a[rows].float() + dt_bias)
            parts = q * shape.key_width**-0.5, k, v.unflatten(1, (shape.value_heads, -1)), *map(torch.atleast_3d, gates)
            out[rows] = delta_rule(state, *(part.transpose(0, 1) for part in parts)).transpose(0, 1).flatten(1)

        def run() -> None:
            row = 0
            for length, source, target in (update for own in self._updates for update in own):
                if source != target:
                    slots[target] = slots[source]
                for first in range(row, row + length, TOKENS_AT_ONCE):
                    advance(slots[target], slice(first, min(first + TOKENS_AT_ONCE, row + length)))
                row += length

        return [run]
