"""Lazy weights under the cuts that AutoTP makes. `test_deepspeed.py` has AutoTP itself make them."""

import torch
from torch import nn

from rollserve_engine.backends.deepspeed.lazy_weights import stand_ins
from rollserve_engine.kernels.lazy_tensor import is_quantized
from tests.support.widened import widened

CUTS = {
    "rows": lambda weight: torch.cat([weight[2:4], weight[6:8]]),
    "whole_groups": lambda weight: weight[:, 32:],
    "half_a_group": lambda weight: weight[:, 48:],
    "a_quarter": lambda weight: weight[:, 40:],
    "none": lambda weight: weight,
}


def test_each_cut_of_a_stand_in_is_made_of_the_lazy_weight(caplog):
    whole = {name: widened(torch.randn(8, 96)) for name in CUTS}
    model = nn.ParameterDict({name: nn.Parameter(weight, requires_grad=False) for name, weight in whole.items()})
    with stand_ins(model):
        for name, cut in CUTS.items():
            model[name].data = cut(model[name])
    for name, cut in CUTS.items():
        assert torch.equal(model[name].dequantized(), cut(whole[name].dequantized()))
        assert is_quantized(model[name]) == (name != "a_quarter")
    assert "1 shards" in caplog.text
