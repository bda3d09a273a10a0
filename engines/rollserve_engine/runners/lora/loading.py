"""Loads a runner with LoRA layers, and checks them against transformers' forward under a random trial adapter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...generation.backend import LoadError
from ...kernels.low_rank import Factors
from ...modeling.packing import Packer
from ...protocol.control import LoadProgress
from ..loader import Loader
from .layers import LoraLayers, Shard
from .runner import LoraRunner
from .targets import TargetModule, find_targets, shape_of

TRIAL_RANK = 2
TRIAL_STRENGTH = 0.25  # relative to the base matrix: too much to miss, too little to make the model chaotic
SAMPLED_ROWS = 64
NEEDS_FALLBACK = "this model needs the fallback runner, which cannot apply adapters per request"


def _trial_factors(target: TargetModule, weight: Tensor) -> Factors:
    rng = torch.Generator().manual_seed(target.number)
    size = TRIAL_STRENGTH * float(weight[:SAMPLED_ROWS].float().std()) / TRIAL_RANK**0.5
    down, up = (
        torch.randn(shape, generator=rng) for shape in ((target.inputs, TRIAL_RANK), (TRIAL_RANK, target.outputs))
    )
    return Factors(down, up * size)


def _add_as_peft_does(pair: Factors, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if isinstance(module, nn.Embedding):
        return output + pair.down[arguments[0]] @ pair.up * getattr(module, "embed_scale", 1)
    return output + arguments[0].float() @ pair.down @ pair.up


class LoraLoader(Loader):
    lora_unsupported_reason: str | None = NEEDS_FALLBACK

    def _inspect(self, model: Any) -> None:
        super()._inspect(model)
        self._targets = {} if all(self._unsupported_reasons.values()) else find_targets(model)

    def _record_reference(self, model: Any) -> None:
        super()._record_reference(model)
        model = self._model
        self._trial = {
            name: _trial_factors(target, model.get_submodule(name).weight) for name, target in self._targets.items()
        }
        hooks = [
            model.get_submodule(name).register_forward_hook(partial(_add_as_peft_does, pair))
            for name, pair in self._trial.items()
        ]
        # Its prompts are random: on a token with outliers, a random adapter would swamp the model.
        self._trial_probe = self._probe(model) if hooks else self.probe
        for hook in hooks:
            hook.remove()

    def _build_and_check(self, name: str, max_rows: int, *, fastest: bool) -> LoraRunner:
        runner = super()._build_and_check(name, max_rows, fastest=fastest)
        assert isinstance(runner, LoraRunner)
        self._report(LoadProgress("checking a trial adapter"))
        self.lora_unsupported_reason = self._check_trial_adapter(runner)
        return runner

    def _build(self, name: str, packer: Packer, max_rows: int) -> LoraRunner:
        self._layers = layers = LoraLayers(self._targets, packer, max_rows)
        return LoraRunner(super()._build(name, layers, max_rows), layers, self._targets)

    def _shard(self, model: Any) -> dict[str, slice]:
        row_parallel = super()._shard(model)
        self._layers.shards |= self._find_shards(model)
        return row_parallel

    def _find_shards(self, model: Any) -> dict[str, Shard]:
        """Assumes that each rank's shard of a matrix follows the previous rank's. The trial adapter checks that."""
        own = torch.tensor([shape_of(model.get_submodule(name)) for name in self._targets])
        whole = torch.tensor([(target.inputs, target.outputs) for target in self._targets.values()])
        firsts = torch.minimum(self._tp_group.exclusive_scan(own), whole - own)
        return {
            name: Shard([slice(first[0], end[0])], [slice(first[1], end[1])])
            for name, first, end in zip(self._targets, firsts.tolist(), (firsts + own).tolist(), strict=True)
        }

    def _check_trial_adapter(self, runner: LoraRunner) -> str | None:
        runner.held[0] = runner.hold(0, self._trial)
        try:
            error = self._tp_group.all_reduce_max(self._trial_probe.error(runner).overall)
        except (ValueError, LoadError) as failure:
            return f"this architecture does not keep a step's rows in order: {failure}"
        finally:
            runner.held.clear()
        if error > 2 * self._check.tolerance(runner.kernels):
            return f"with a trial adapter the {runner.name} runner's logits differ from transformers' by {error:.0%}"
        return None
