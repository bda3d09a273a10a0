"""The modules of a model that a LoRA adapter may target."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...kernels.lazy_tensor import identity

FINGERPRINT_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class TargetModule:
    number: int
    inputs: int  # for the embedding, the vocabulary's size
    outputs: int
    is_embedding: bool = False
    is_head: bool = False
    fingerprint: Tensor | None = None  # only of the embedding and the head, which PEFT may save whole


def fingerprint_of(weight: Tensor) -> Tensor:
    """A few random projections of each row: enough to tell later whether another matrix is this one."""
    directions = torch.randn(weight.shape[1], 4, generator=torch.Generator().manual_seed(0))
    return torch.cat([rows.float() @ directions for rows in weight.split(FINGERPRINT_ELEMENTS // weight.shape[1] + 1)])


def shape_of(module: Any) -> tuple[int, int]:
    """Inputs, then outputs."""
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, nn.Linear) else (rows, columns)


def _sees_every_row(name: str, module: nn.Module) -> bool:
    """An expert sees only the tokens that are routed to it, and a layer with its own forward may do anything."""
    return "experts" not in name.split(".") and type(module).forward in (nn.Linear.forward, Conv1D.forward)


def find_targets(model: Any) -> dict[str, TargetModule]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    products = {name: module for name, module in model.named_modules() if _sees_every_row(name, module)}
    uses = Counter(identity(module.weight) for module in products.values())
    plain_embedding = type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")
    targets: dict[str, TargetModule] = {}
    for name, module in model.named_modules():
        if plain_embedding if module is embedding else name in products and uses[identity(module.weight)] == 1:
            fingerprint = fingerprint_of(module.weight) if module in (embedding, head) else None
            targets[name] = TargetModule(
                len(targets), *shape_of(module), module is embedding, module is head, fingerprint
            )
    return targets
