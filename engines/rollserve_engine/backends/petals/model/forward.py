"""Runs today's transformers on a part of a checkpoint, to give a `Reference`. It cannot run in Petals' environment."""

import hashlib
import json
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ....generation.backend import LoadError
from ....metadata import petals
from ....metadata.architectures import Config
from ....metadata.families import declared_unsupported_reason, describe, stated_decoder
from ....runners.base import open_device
from ....runners.checkpoint import Checkpoint
from ....runners.loader import choose_dtype
from ....runners.matrices import find_matrices, replace_dense_matrices
from ....runners.open_checkpoint import open_checkpoint
from ....runners.probe import LENGTH, Upcasting
from .reference import Reference
from .weights import in_four_bits, read_part

LOGIT_ROWS = 4


class PartialCheckpoint(Checkpoint):
    """These weights, in place of all that its files hold."""

    def __init__(self, whole: Checkpoint, weights: Mapping[str, Tensor]) -> None:
        vars(self).update(vars(whole))
        self._weights = weights

    def weights(self) -> Mapping[str, Tensor]:
        return self._weights

    def generation_config(self) -> Any:
        return transformers.GenerationConfig()


class _Done(Exception):
    """Ends a forward after the last block that is wanted."""


def _open_part(checkpoint: Checkpoint, present: Mapping[str, Tensor], blocks: range) -> Any:
    """The other blocks get weights that take no memory."""
    with torch.device("meta"):
        shapes = checkpoint.generating_class().from_config(checkpoint.config, trust_remote_code=False).state_dict()
    others = (name for name in shapes if petals.block_of(name) not in (None, *blocks))
    absent = {name: torch.zeros(()).expand(shapes[name].shape) for name in others}
    return PartialCheckpoint(checkpoint, {**present, **absent}).open_for_runner(lazily=True)


def _forward(
    model: Any, prompts: Tensor, blocks: range, dtype: torch.dtype, on_block: Callable[[int], None]
) -> tuple[list[Tensor], Tensor | None]:
    """The other blocks are skipped, so the first of these gets the embeddings, and with none the head does."""
    layers = next(module for name, module in model.named_modules() if petals.block_of(f"{name}.0.weight") == 0)
    states: list[Tensor] = []

    def after(layer: nn.Module, arguments: Any, output: Any) -> None:
        on_block(blocks[len(states) - 1])
        states.append((output[0] if isinstance(output, tuple) else output).clone())
        if len(states) > len(blocks):
            raise _Done

    layers[0].register_forward_pre_hook(lambda layer, arguments: states.append(arguments[0].clone()))
    for index, layer in enumerate(layers):
        if index in blocks:
            layer.register_forward_hook(after)
        else:
            layer.forward = lambda hidden, *arguments, **options: hidden
    with suppress(_Done), Upcasting({id(matrix.weight) for matrix in find_matrices(model)}, dtype):
        logits = model(input_ids=prompts, use_cache=False).logits
        return states, logits[0, :LOGIT_ROWS].clone()
    return states, None


def _identify(stated: Config, config: Config, embeddings: Tensor, quantized: bool) -> tuple[str, str | None]:
    """The model's signature, and why a stock server would compute something else."""
    if quantized or petals.stock_unsupported_reason(stated):
        sample = hashlib.sha256(embeddings.bfloat16().view(torch.int16).numpy().tobytes()).hexdigest()
        return petals.fused_signature(describe(config), sample), "stock Petals cannot compute this model"
    return petals.signature(stated), petals.misread_reason(stated)


def record_reference(
    path: Path,
    blocks: range = range(0),
    dtype: str = "auto",
    device: str = "cpu",
    int4_threads: int = 0,
    on_block: Callable[[int], None] = lambda block: None,
) -> Reference | None:
    """Of these blocks, or with none of the client's part. None for a model that only Petals' own blocks compute.

    With `int4_threads`, the blocks are rounded to 4 bits.
    """
    stated = {} if path.is_file() else json.loads((path / "config.json").read_bytes())
    if stated.get("model_type") in petals.STOCK_ONLY_TYPES:
        return None
    checkpoint = open_checkpoint(str(path), trust_remote_code=False)
    quantized = checkpoint.quantization is not None
    config = json.loads(json.dumps(checkpoint.config.to_dict(), default=str))
    if reason := declared_unsupported_reason(checkpoint.config) or petals.indivisible_reason(stated_decoder(config)):
        if quantized or petals.stock_unsupported_reason(stated):
            raise LoadError(f"a swarm cannot run this {checkpoint.config.model_type} checkpoint: {reason}")
        return None
    present = read_part(path, (None, *blocks))
    stored = (checkpoint if path.is_file() else PartialCheckpoint(checkpoint, present)).matrix_dtype()
    weight_dtype, model = choose_dtype(dtype, stored, open_device(device)), _open_part(checkpoint, present, blocks)
    if int4 := bool(int4_threads) and not quantized:
        replace_dense_matrices(
            model,
            lambda one, name, role, _: (
                in_four_bits(one, role, int4_threads) if petals.block_of(name) in blocks else one
            ),
        )
    table, rng = model.get_input_embeddings().weight, random.Random(0)
    prompts = torch.tensor([rng.randrange(len(table)) for _ in range(2 * LENGTH)]).view(2, LENGTH)
    identity = _identify(stated, config, table[prompts], quantized)
    answers = _forward(model, prompts, blocks, weight_dtype, on_block)
    return Reference(config, *identity, weight_dtype, quantized, int4, prompts, *answers)
