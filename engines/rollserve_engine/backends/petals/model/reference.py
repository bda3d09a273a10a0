"""What today's transformers makes of a part of a checkpoint. It is how that reaches Petals' environment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

FILE = "reference.pt"


@dataclass
class Reference:
    config: dict[str, Any]  # with transformers' defaults filled in
    signature: str  # the public name of our servers of this model
    why_not_stock: str | None  # why a stock server would compute something else
    weight_dtype: torch.dtype
    quantized: bool  # in its files
    int4: bool  # `option.quantize=int4` was applied
    prompts: Tensor
    # [prompts, positions, width]: the input of each block of the part, and then the last one's output.
    states: list[Tensor]
    logits: Tensor | None  # only for the client's part: those of the first few states

    def save(self, folder: Path) -> None:
        torch.save(vars(self), folder / FILE)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """None for a model that only Petals' own blocks compute."""
        return cls(**torch.load(folder / FILE, weights_only=True)) if (folder / FILE).is_file() else None
