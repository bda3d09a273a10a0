"""A lazy tensor is the dequantized weight to every operation, and stays lazy through those that take whole rows."""

import contextlib
import copy

import pytest
import torch
from torch.nn import functional

from rollserve_engine.kernels.lazy_tensor import LazyTensor
from rollserve_engine.weights.widening import WidenedMatrix

STAY_LAZY = {
    "parameter": lambda a, b: torch.nn.Parameter(a, requires_grad=False),
    "same type": lambda a, b: a[...].to("cpu", torch.float32).contiguous(),
    "rows": lambda a, b: a[3:-2],
    "chunk": lambda a, b: a.chunk(3)[2],
    "split": lambda a, b: a.split([4, 6])[1],
    "transposed": lambda a, b: a.T[:, 2:5].t(),
    "joined": lambda a, b: torch.cat([a, b])[7:14],
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "one expert": lambda a, b: torch.stack([a, b]).transpose(1, 2)[1],
    "each expert": lambda a, b: list(torch.stack([a, b])[:, 2:])[1],
}
DEQUANTIZE = {
    "columns": lambda a, b: a[:, 5:9],
    "one row": lambda a, b: a[3],
    "some rows": lambda a, b: a[torch.tensor([7, -1, 0])],
    "deep copy": lambda a, b: copy.deepcopy(a).add_(1),
    "every other row": lambda a, b: a[::2],
    "other type": lambda a, b: a.double(),
    "product": lambda a, b: functional.linear(torch.ones(2, 40), a),
    "embedding": lambda a, b: functional.embedding(torch.tensor([[12, 0, 12]]), torch.cat([a, b])),
    "copy": lambda a, b: torch.empty(10, 40).copy_(b),
    "joined to a dense one": lambda a, b: torch.cat([a, torch.ones(1, 40)]),
}


def lazy(seed):
    weight = torch.randn(10, 40, generator=torch.Generator().manual_seed(seed))
    return LazyTensor.of(WidenedMatrix((10, 40), lambda start, stop: weight[start:stop]), torch.float32), weight


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", STAY_LAZY | DEQUANTIZE)
def test_an_operation_sees_the_dequantized_weight(name, mode):
    operation = (STAY_LAZY | DEQUANTIZE)[name]
    with mode():
        a, b = lazy(0)[0], lazy(1)[0]
        result = operation(a, b)
        assert isinstance(result, LazyTensor) == (name in STAY_LAZY)
        assert torch.equal(result + 0, operation(a.dequantized(), b.dequantized()))


def test_it_equals_only_the_same_values():
    assert torch.equal(lazy(0)[0], lazy(0)[0].dequantized())
    assert not torch.equal(lazy(0)[0], lazy(1)[0])


def test_it_cannot_be_changed_in_place():
    with pytest.raises(TypeError, match="in place"):
        lazy(0)[0].add_(1)


def test_widening_rounds_to_half_a_step_of_a_byte():
    widened, weight = lazy(0)
    assert (widened - weight).abs().max() <= weight.abs().max() / 250
