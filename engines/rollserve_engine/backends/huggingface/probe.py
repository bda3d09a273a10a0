"""Checks a runner against the stock forward at load, because wrong text with no error is the worst fault there is."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...generation.backend import Report
from ...generation.sequence import Chunk
from ...kernels.interface import BLOCK_SIZE
from ...protocol.messages import LoadProgress
from .packed_weight import MATMULS, find_matrices
from .runner import Runner, flatten

LENGTH = 20  # a little over one block
# The chunk lengths of the two prompts in three steps: prefill beside prefill, beside a single token, and after one.
STEPS = ((11, 7), (1, 12), (8, 1))
BLOCKS_EACH = -(-LENGTH // BLOCK_SIZE)
UPCAST_AT_ONCE = 1 << 20


class Upcasting(TorchFunctionMode):
    """Float32 arithmetic over 16-bit matrices, a slice at a time, so that no weight is ever held twice."""

    def __init__(self, matrices: set[int], rounded_to: torch.dtype) -> None:
        super().__init__()
        self._matrices, self._rounded_to = matrices, rounded_to

    def _upcast(self, weight: Tensor) -> Tensor:
        return weight.to(self._rounded_to).float()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding:
            return self._upcast(function(*args, **kwargs))
        if function is functional.linear and self._is_matrix(args[1]):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
            slices = weight.split(max(1, UPCAST_AT_ONCE // weight.shape[1]))
            product = torch.cat([functional.linear(x.float(), self._upcast(part)) for part in slices], dim=-1)
            return product if bias is None else product + bias
        if (function is torch.addmm or function in MATMULS) and self._is_matrix(args[-1]):
            args = (*args[:-1], self._upcast(args[-1]))
        return function(*args, **kwargs)

    def _is_matrix(self, weight: Tensor) -> bool:
        return id(weight if weight._base is None else weight._base) in self._matrices or weight.itemsize == 2


class Probe:
    def __init__(self, model: Any, weight_dtype: torch.dtype, report: Report) -> None:
        chance = random.Random(0)
        vocabulary = model.get_input_embeddings().num_embeddings
        self._prompts = [[chance.randrange(vocabulary) for _ in range(LENGTH)] for _ in range(2)]
        found = find_matrices(model)
        matrices = {id(module.get_parameter(name)) for module, name, _ in found}
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in matrices and tensor.is_floating_point():
                tensor.data = tensor.data.float()

        def count(index: int) -> Callable[..., None]:
            def hook(*_: object) -> None:
                report(LoadProgress("running the stock forward", index, len(found), "matrices"))

            return hook

        hooks = [module.register_forward_hook(count(index)) for index, (module, _, _) in enumerate(found)]
        with Upcasting(matrices, weight_dtype):
            self._expected: Tensor = model(input_ids=torch.tensor(self._prompts), use_cache=False).logits.float()
        for hook in hooks:
            hook.remove()
        self.vocabulary_size = min(vocabulary, self._expected.shape[-1])

    def error(self, runner: Runner) -> float:
        """The runner's deviation as a share of the logits' spread; infinite if it gives NaN."""
        runner.attach(runner.kernels.cache(runner.cache_shapes, 2 * BLOCKS_EACH))
        tables = [list(range(first, 2 * BLOCKS_EACH, 2))[::-1] for first in range(2)]
        done, squared_error = [0, 0], 0.0
        for lengths in STEPS:
            chunks = [
                Chunk(index, self._prompts[index][done[index] :][:length], done[index], tables[index], length)
                for index, length in enumerate(lengths)
            ]
            logits = runner.forward(flatten(chunks, runner.kernels.device)).float().cpu()
            expected = torch.cat([self._expected[chunk.id, chunk.start :][: len(chunk.tokens)] for chunk in chunks])
            squared_error += float(_spread(logits - expected))
            done = [before + length for before, length in zip(done, lengths, strict=True)]
        error = math.sqrt(squared_error / float(_spread(self._expected)))
        return math.inf if math.isnan(error) else error


def _spread(logits: Tensor) -> Tensor:
    """Adding a constant to a row changes no probability, so each row's mean is left out."""
    return logits.var(-1).sum()
