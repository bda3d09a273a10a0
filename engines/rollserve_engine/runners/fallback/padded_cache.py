"""Joins rows of transformers' own caches into one, padded on the left, and measures them."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

SPARE_TOKENS = 64  # a stacked cache is copied once in this many steps

KEY_VALUE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class CacheRow(NamedTuple):
    """One sequence's part of a cache, or of one of its layers. Its tokens are the last `length`."""

    source: Any  # a cache, a layer or a tensor
    slot: int
    length: int


class PreallocatedLayer(cache_utils.DynamicLayer):
    """Appends without copying, where transformers' layer copies all that it holds for every token."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self._buffers = (keys, values)
        self.keys, self.values = keys[..., :length, :], values[..., :length, :]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if end > self._buffers[0].shape[-2]:
            more = (0, 0, 0, end + SPARE_TOKENS - self._buffers[0].shape[-2])
            self._buffers = (
                torch.nn.functional.pad(self._buffers[0], more),
                torch.nn.functional.pad(self._buffers[1], more),
            )
        keys, values = (buffer[..., :end, :] for buffer in self._buffers)
        keys[..., start:, :], values[..., start:, :] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values


def stack_tokens(rows: Sequence[CacheRow], spare: int = 0) -> Tensor:
    """From tensors of [rows, ..., tokens, width]. A sliding window's holds fewer tokens than its sequence has."""
    parts = [tensor[slot, ..., -length:, :] for tensor, slot, length in rows]
    end = max(part.shape[-2] for part in parts)
    stacked: Tensor = parts[0].new_zeros(len(parts), *parts[0].shape[:-2], end + spare, parts[0].shape[-1])
    for target, part in zip(stacked, parts, strict=True):
        target[..., end - part.shape[-2] : end, :] = part
    return stacked


def _stack_layer(rows: Sequence[CacheRow], grows: bool) -> Any:
    first, width = rows[0].source, max(row.length for row in rows)
    # By exact type: a subclass may keep something that would be left behind.
    if type(first) not in (
        *KEY_VALUE_LAYERS,
        PreallocatedLayer,
        cache_utils.LinearAttentionLayer,
        cache_utils.DummyLayer,
    ):
        raise TypeError(f"the rows of a {type(first).__name__} cannot be joined")
    layer = copy.copy(first)
    if getattr(first, "keys", None) is not None:
        spare = SPARE_TOKENS if grows and type(first) in (cache_utils.DynamicLayer, PreallocatedLayer) else 0
        keys = stack_tokens([row._replace(source=row.source.keys) for row in rows], spare)
        values = stack_tokens([row._replace(source=row.source.values) for row in rows], spare)
        if spare:
            return PreallocatedLayer(keys, values, width)
        layer.keys, layer.values = keys, values
    if isinstance(first, cache_utils.DynamicSlidingWindowLayer):
        layer.cumulative_length = width
    if isinstance(first, cache_utils.LinearAttentionLayer):
        layer.cumulative_length_linear = torch.full_like(first.cumulative_length_linear, width)
        for name in ("conv_states", "recurrent_states"):
            states = {
                key: None if state is None else torch.stack([vars(source)[name][key][slot] for source, slot, _ in rows])
                for key, state in vars(first)[name].items()
            }
            setattr(layer, name, states)
    return layer


def _stack_layers(rows: Sequence[CacheRow], grows: bool) -> Any:
    if type(rows[0].source) is not cache_utils.DynamicCache:
        raise TypeError(f"the rows of a {type(rows[0].source).__name__} cannot be joined")
    cache = copy.copy(rows[0].source)
    cache.layers = [
        _stack_layer([row._replace(source=row.source.layers[layer]) for row in rows], grows)
        for layer in range(len(cache.layers))
    ]
    return cache


def stack(rows: Sequence[CacheRow], encoded_lengths: Sequence[int]) -> Any:
    """A new cache of these rows. Raises TypeError for a kind of cache that we do not know."""
    if type(rows[0].source) is not cache_utils.EncoderDecoderCache:
        return _stack_layers(rows, grows=True)
    own = [row._replace(source=row.source.self_attention_cache) for row in rows]
    cross = [
        CacheRow(row.source.cross_attention_cache, row.slot, length)
        for row, length in zip(rows, encoded_lengths, strict=True)
    ]
    return cache_utils.EncoderDecoderCache(_stack_layers(own, grows=True), _stack_layers(cross, grows=False))


def bytes_in(cache: Any) -> int:
    """The size of the tensors in a cache of any kind."""
    seen, total, pending = set(), 0, [cache]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | torch.nn.Module):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            total += item.nbytes
        elif isinstance(item, list | tuple):
            pending += item
        else:
            pending += (item if isinstance(item, dict) else getattr(item, "__dict__", {})).values()
    return total
