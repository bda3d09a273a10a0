"""Has AutoTP shard a model, and turns its layers into plain ones that our runners can pack."""

import contextlib
import io
import logging
import os
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed, nn

from ...generation.backend import LoadError
from ...kernels.lazy_tensor import identity
from ...runners.tensor_parallel import RowParallelShard, TensorParallelGroup
from .group import RankGroup
from .lazy_weights import stand_ins


class AutoTensorParallel(TensorParallelGroup):
    shards = True

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self._group = group
        self.description = f"DeepSpeed on {group.size} rank(s), "
        os.environ["DS_ACCELERATOR"] = device.type
        with contextlib.redirect_stdout(io.StringIO()):
            import deepspeed

            # That operator needs a compiler, and spins for ever when another rank dies.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.utils.logger.setLevel(logging.ERROR)
            deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)

    def all_reduce_max(self, value: float) -> float:
        return self._group.all_reduce_max(value)

    def exclusive_scan(self, counts: torch.Tensor) -> torch.Tensor:
        by_rank = counts.new_zeros(self._group.size, *counts.shape)
        by_rank[self._group.rank] = counts
        return self._group.all_reduce(by_rank)[: self._group.rank].sum(0)

    def shard(self, model: Any) -> dict[str, RowParallelShard]:
        with stand_ins(model):
            self._run_autotp(model)
            return self._make_layers_plain(model)

    def _run_autotp(self, model: Any) -> None:
        import deepspeed

        head, world = model.get_output_embeddings(), distributed.group.WORLD
        # Every rank needs the whole embedding; sharding a tied head would only add a copy.
        tied = identity(head.weight) == identity(model.get_input_embeddings().weight)
        if tied:
            model.set_output_embeddings(nn.Identity())
        # DeepSpeed would cast every weight and RoPE's frequencies to one type. Packing sets the precision instead.
        model.float = lambda: model
        with contextlib.redirect_stdout(io.StringIO()):
            deepspeed.init_inference(
                model,
                dtype=torch.float32,
                keep_module_on_host=True,  # The shards stay views of the mapped file.
                # Without `mpu` it makes a group of its own, with its own timeout; with that alone it shards nothing.
                tensor_parallel={
                    "tp_size": self._group.size,
                    "tp_group": world,
                    "tp_grain_size": 16,  # With its default, a narrow matrix leaves some rank nothing.
                    "mpu": SimpleNamespace(get_model_parallel_group=lambda: world),
                },
            )
        del model.float
        if tied:
            model.set_output_embeddings(head)

    def _make_layers_plain(self, model: Any) -> dict[str, RowParallelShard]:
        from deepspeed.module_inject import layers

        row_parallel = {}
        for name, layer in list(model.named_modules()):
            if not type(layer).__module__.startswith("deepspeed."):
                continue
            if isinstance(layer, layers.LinearAllreduce):
                row_parallel[f"{name}.weight"] = RowParallelShard(self._group.all_reduce, self._input_columns(layer))
            elif not isinstance(layer, layers.LinearLayer) or layer.gather_output:
                raise LoadError(f"AutoTP made a layer that we cannot run: {type(layer).__name__}")
            linear = nn.Linear(1, 1, device="meta")
            linear.weight, linear.bias = layer.weight, layer.bias
            linear.out_features, linear.in_features = layer.weight.shape
            model.set_submodule(name, linear)
        return row_parallel

    def _input_columns(self, layer: Any) -> slice:
        """The head is given all of the hidden state; the other row-parallel layers only this rank's part."""
        from deepspeed.module_inject.layers import LmHeadLinearAllreduce

        if not isinstance(layer, LmHeadLinearAllreduce):
            return slice(None)
        first = sum(layer._partition_sizes[: self._group.rank])
        return slice(first, first + layer.weight.shape[1])
