"""A load that makes room for adapters, and checks them as it checks the runner: against the stock forward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...generation.backend import LoadError, Report
from ...kernels.interface import Kernels
from ...kernels.low_rank import Factors
from ...protocol.control import LoadProgress
from ..base import Runner
from ..loader import Build, Loader
from ..probe import Probe
from .layers import Layers
from .runner import AdaptedRunner
from .sites import Site, find_sites, shape_of

TRIAL_RANK = 2
TRIAL_STRENGTH = 0.25  # of the matrix that it adds to: too much to miss, too little to make the model chaotic
SAMPLED_ROWS = 64


def _trial_factors(site: Site, weight: Tensor) -> Factors:
    chance = torch.Generator().manual_seed(site.number)
    size = TRIAL_STRENGTH * float(weight[:SAMPLED_ROWS].float().std()) / TRIAL_RANK**0.5
    down, up = (
        torch.randn(shape, generator=chance) for shape in ((site.inputs, TRIAL_RANK), (TRIAL_RANK, site.outputs))
    )
    return Factors(down, up * size)


def _add_as_peft_does(pair: Factors, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if isinstance(module, nn.Embedding):
        return output + pair.down[arguments[0]] @ pair.up * getattr(module, "embed_scale", 1)
    return output + arguments[0].float() @ pair.down @ pair.up


class LoraLoader(Loader):
    objection: str | None = "this model needs the fallback runner, which cannot apply adapters per request"

    def _examine(self, model: Any) -> None:
        super()._examine(model)
        model = self._model
        self._sites = {} if all(self._objections.values()) else find_sites(model)
        self._trial = {
            name: _trial_factors(site, model.get_submodule(name).weight) for name, site in self._sites.items()
        }
        hooks = [
            model.get_submodule(name).register_forward_hook(partial(_add_as_peft_does, pair))
            for name, pair in self._trial.items()
        ]
        self._trial_probe = Probe(model, self.weight_dtype, self._report) if hooks else self.probe
        for hook in hooks:
            hook.remove()

    def _checked(self, build: Build, max_rows: int, *, fastest: bool) -> Runner:
        runner = super()._checked(partial(self._adapted, build), max_rows, fastest=fastest)
        assert isinstance(runner, AdaptedRunner)
        self._report(LoadProgress("checking a trial adapter"))
        self.objection = self._try_out(runner)
        return runner

    def _adapted(self, build: Build, model: Any, kernels: Kernels[Any], rows: int, report: Report) -> AdaptedRunner:
        layers, shares = Layers(model, self._sites, kernels, rows), self._shares(model)
        return AdaptedRunner(build(model, kernels, rows, report), layers, self._sites, shares)

    def _shares(self, model: Any) -> dict[str, tuple[slice, slice]]:
        """Taking each rank's share of a matrix to follow the last rank's. The trial shows whether that is so."""
        own = torch.tensor([shape_of(model.get_submodule(name)) for name in self._sites])
        whole = torch.tensor([(site.inputs, site.outputs) for site in self._sites.values()])
        firsts = torch.minimum(self._tp_group.total_before(own), whole - own)
        return {
            name: (slice(first[0], end[0]), slice(first[1], end[1]))
            for name, first, end in zip(self._sites, firsts.tolist(), (firsts + own).tolist(), strict=True)
        }

    def _try_out(self, runner: AdaptedRunner) -> str | None:
        runner.held[0] = runner.hold(0, self._trial)
        try:
            error = self._tp_group.largest(self._trial_probe.error(runner))
        except (ValueError, LoadError) as failure:
            return f"this architecture does not keep a step's rows in order: {failure}"
        finally:
            runner.held.clear()
        if error > 2 * self._tolerance(runner.kernels):
            return f"with a trial adapter the {runner.name} runner's logits differ from the stock ones by {error:.0%}"
        return None
