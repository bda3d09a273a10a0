"""Cuts a torch forward into pieces of bounded work, with a pause between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MIN_ROWS = 64  # Fewer would not use the arithmetic well.


class InPieces(TorchFunctionMode):
    def __init__(self, pause: Callable[[], None], multiplications: int) -> None:
        super().__init__()
        self._pause, self._multiplications = pause, multiplications

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._pause()
        if function is functional.linear and len(args) > 1:
            rows = self._by_rows(function, args[0].reshape(-1, args[0].shape[-1]), *args[1:], **kwargs)
            return rows.view(*args[0].shape[:-1], rows.shape[-1])
        if function is torch.conv3d:  # Qwen's takes a batch of single patches.
            return self._by_rows(function, *args, **kwargs)
        if function is functional.scaled_dot_product_attention and len(args) == 3 and not kwargs.get("is_causal"):
            return self._attend(*args, **kwargs)
        return function(*args, **kwargs)

    def _slices(self, rows: int, cost_of_one: int) -> list[slice]:
        step = max(MIN_ROWS, self._multiplications // cost_of_one)
        return [slice(first, first + step) for first in range(0, max(rows, 1), step)]

    def _by_rows(self, function: Callable[..., Tensor], x: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Tensor:
        parts = []
        for rows in self._slices(len(x), weight.numel()):
            parts.append(function(x[rows], weight, *rest, **named))
            self._pause()
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        parts = []
        for rows in self._slices(q.shape[-2], 2 * k.numel()):
            mask = attn_mask if attn_mask is None or attn_mask.shape[-2] == 1 else attn_mask[..., rows, :]
            parts.append(functional.scaled_dot_product_attention(q[..., rows, :], k, v, mask, **options))
            self._pause()
        return torch.cat(parts, dim=-2)
