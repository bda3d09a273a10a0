"""Has AutoTP shard a model for the flat runner, and turns its layers into plain ones that the runner can pack."""

import contextlib
import io
import logging
import os
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed, nn

from ...generation.backend import LoadError
from ...kernels.lazy_tensor import identity
from ...metadata.ranks import autotp_max_ranks
from .lazy_weights import stand_ins


def check_can_shard(model: Any, ranks: int) -> None:
    if ranks > (most := autotp_max_ranks(model.config.to_dict()) or 1):
        raise LoadError(
            f"on the flat runner, AutoTP cannot shard this {model.config.model_type} model among {ranks} ranks; "
            f"set option.tensor_parallel_degree={most}"
        )
    if not find_spec("deepspeed"):
        raise LoadError(
            "DeepSpeed's AutoTP must shard this model, but it is not installed; "
            'in the folder of rollserve, run: pip install ".[deepspeed]"'
        )


def shard(model: Any, device: torch.device) -> dict[str, slice]:
    """As `TensorParallelGroup.shard`."""
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed

        # That operator needs a compiler, and spins for ever when another rank dies.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)
        with stand_ins(model):
            _run_autotp(model)
            return _make_layers_plain(model)


def _run_autotp(model: Any) -> None:
    import deepspeed

    head, world = model.get_output_embeddings(), distributed.group.WORLD
    # Every rank needs the whole embedding; sharding a tied head would only add a copy.
    tied = identity(head.weight) == identity(model.get_input_embeddings().weight)
    if tied:
        model.set_output_embeddings(nn.Identity())
    # DeepSpeed would cast every weight and RoPE's frequencies to one type. Packing sets the precision instead.
    model.float = lambda: model
    deepspeed.init_inference(
        model,
        dtype=torch.float32,
        keep_module_on_host=True,  # The shards stay views of the mapped file.
        # Without `mpu` it makes a group of its own, with its own timeout; with that alone it shards nothing.
        tensor_parallel={
            "tp_size": distributed.get_world_size(),
            "tp_group": world,
            "tp_grain_size": 16,  # With its default, a narrow matrix leaves some rank nothing.
            "mpu": SimpleNamespace(get_model_parallel_group=lambda: world),
        },
    )
    del model.float
    if tied:
        model.set_output_embeddings(head)


def _make_layers_plain(model: Any) -> dict[str, slice]:
    from deepspeed.module_inject import layers

    row_parallel = {}
    for name, layer in list(model.named_modules()):
        if not type(layer).__module__.startswith("deepspeed."):
            continue
        if isinstance(layer, layers.LinearAllreduce):
            row_parallel[f"{name}.weight"] = _input_columns(layer)
        elif not isinstance(layer, layers.LinearLayer) or layer.gather_output:
            raise LoadError(f"AutoTP made a layer that we cannot run: {type(layer).__name__}")
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = layer.weight, layer.bias
        linear.out_features, linear.in_features = layer.weight.shape
        model.set_submodule(name, linear)
    return row_parallel


def _input_columns(layer: Any) -> slice:
    """The head is given all of the hidden state; the other row-parallel layers only this rank's part."""
    from deepspeed.module_inject.layers import LmHeadLinearAllreduce

    if not isinstance(layer, LmHeadLinearAllreduce):
        return slice(None)
    first = sum(layer._partition_sizes[: distributed.get_rank()])
    return slice(first, first + layer.weight.shape[1])
