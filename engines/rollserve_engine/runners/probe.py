"""Compares a runner's logits with transformers' at load, so that a wrong runner cannot give wrong text in silence."""

import logging
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..generation.backend import Report
from ..generation.sequence import Chunk
from ..kernels.interface import BLOCK_SIZE
from ..kernels.lazy_tensor import LazyTensor, is_quantized
from ..protocol.control import LoadProgress
from .base import PagedRunner, decoder_start, flatten
from .cache import CacheSize
from .matrices import find_matrices
from .packed_weight import MATMULS

log = logging.getLogger(__name__)

LENGTH = 20  # a little over one block
# Large models have their outliers on the first token and on delimiters. These come early enough for a tokenizer of
# single bytes, and both alone and joined, since some tokenizers make one token of a full stop and a newline.
TEXT = "Yes, I do. Why\nnot?\n\nIt is late.\nThe train has left, and the next one comes at noon."
# The chunk lengths of the two prompts in three steps: prefill beside prefill, beside a single token, and after one.
STEPS = ((11, 7), (1, 12), (8, 1))
ENCODED_LENGTHS = (9, 4)  # how much of each prompt goes to an encoder; the rest is the decoder's input
BLOCKS_EACH = -(-LENGTH // BLOCK_SIZE)
UPCAST_ELEMENTS = 1 << 19


class Upcasting(TorchFunctionMode):
    """Float32 arithmetic over 16-bit or quantized matrices, a slice at a time, so that no weight is ever held twice."""

    def __init__(self, matrices: set[int], rounded_to: torch.dtype) -> None:
        super().__init__()
        self._matrices, self._rounded_to = matrices, rounded_to
        self._scratch = torch.empty(0)

    def _held_as(self, weight: Tensor) -> torch.dtype:
        """Codes are not rounded again."""
        return torch.float32 if is_quantized(weight) else self._rounded_to

    def _upcast(self, weight: Tensor) -> Tensor:
        dtype = self._held_as(weight)
        return (weight.dequantized(dtype) if isinstance(weight, LazyTensor) else weight.to(dtype)).float()

    def _upcast_to_scratch(self, rows: Tensor) -> Tensor:
        """Valid until the next call: new memory is slow to touch, and leaves holes in the heap."""
        return self._scratch.resize_(rows.shape).copy_(rows.to(self._held_as(rows)))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function == Tensor.dtype.__get__ and id(args[0]) in self._matrices:  # type: ignore[attr-defined]
            return torch.float32  # T5 and Mamba round their activations to a weight's type.
        if function is functional.embedding:
            return function(*args, **kwargs).to(self._held_as(args[1])).float()
        if function is functional.linear:
            args += tuple(kwargs.pop(name) for name in ("input", "weight") if name in kwargs)
        if function is functional.linear and self._is_matrix(args[1]):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
            slices = weight.split(max(1, UPCAST_ELEMENTS // weight.shape[1]))
            product = torch.empty(*x.shape[:-1], len(weight))
            for part, out in zip(slices, product.split(len(slices[0]), dim=-1), strict=True):
                out.copy_(functional.linear(x.float(), self._upcast_to_scratch(part)))
            return product if bias is None else product + bias
        if function is torch.bmm and self._is_matrix(args[1]):
            return torch.stack([x @ self._upcast(weight) for x, weight in zip(*args, strict=True)])
        if function is torch.addmm or function in MATMULS:
            args = tuple(self._upcast(arg) if self._is_matrix(arg) else arg for arg in args)
        return function(*args, **kwargs)

    def _is_matrix(self, weight: Tensor) -> bool:
        if isinstance(weight, LazyTensor):
            return True
        return id(weight if weight._base is None else weight._base) in self._matrices or weight.itemsize == 2


class Deviation(NamedTuple):
    """Both are shares of the expected logits' spread."""

    overall: float  # tells a wrong runner from a right one
    worst: float  # at any one position of the text, which shows rounding that only a few tokens suffer from


def _beginnings(vocabulary: int, tokenizer: Any) -> list[list[int]]:
    """Of the two prompts: `TEXT`, and the token that begins any text."""
    text, first = [], []
    if tokenizer is not None:
        try:
            text = tokenizer.encode(TEXT)
        except Exception as error:  # The tokenizers library has no narrower class.
            log.info("The check at load uses random tokens, since the tokenizer cannot encode English: %s", error)
        # Some models leave padding out when they count positions.
        first = [] if tokenizer.bos_token_id in (None, tokenizer.pad_token_id) else [tokenizer.bos_token_id]
    return [[token for token in tokens if token < vocabulary][:LENGTH] for tokens in (text, first)]


class Probe:
    """Two prompts, of text and of random ids, and the logits that transformers' own forward gives them in float32."""

    def __init__(
        self, model: Any, weight_dtype: torch.dtype, report: Report, tokenizer: Any = None, *, judges: bool = True
    ) -> None:
        """One that does not judge has no logits and finds no deviation. It feeds a rank as another's probe does."""
        vocabulary = len(model.get_input_embeddings().weight)
        if model.config.is_encoder_decoder:  # Its two sides may have a vocabulary each.
            vocabulary = min(vocabulary, len(model.get_output_embeddings().weight))
        rng, beginnings = random.Random(0), _beginnings(vocabulary, tokenizer)
        self.prompts = [
            start + [rng.randrange(vocabulary) for _ in range(LENGTH)][len(start) :] for start in beginnings
        ]
        # After random ids a trained model is so unsteady that their worst position says nothing about real text.
        self._is_text = torch.arange(LENGTH) < torch.tensor([[len(start)] for start in beginnings])
        found = find_matrices(model)
        self.has_experts = any(matrix.weight.dim() == 3 for matrix in found)
        matrices = {id(matrix.weight) for matrix in found}
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in matrices and tensor.is_floating_point():
                tensor.data = tensor.data.float()
        self._judges, self.expected, self.vocabulary_size = judges, torch.empty(2, LENGTH, 0), vocabulary
        if not judges:
            return

        def count(index: int) -> Callable[..., None]:
            def hook(*_: object) -> None:
                report(LoadProgress("running transformers' forward", index, len(found), "matrices"))

            return hook

        hooks = [matrix.module.register_forward_hook(count(index)) for index, matrix in enumerate(found)]
        with Upcasting(matrices, weight_dtype):
            self.expected = self._transformers_logits(model).float()
        for hook in hooks:
            hook.remove()
        self.vocabulary_size = min(vocabulary, self.expected.shape[-1])

    def _transformers_logits(self, model: Any) -> Tensor:
        """[prompts, positions, vocabulary]. An encoder-decoder has none for the positions inside its input."""
        start = decoder_start(model)
        if start is None:
            logits: Tensor = model(input_ids=torch.tensor(self.prompts), use_cache=False).logits
            return logits
        rows = []
        for prompt, cut in zip(self.prompts, ENCODED_LENGTHS, strict=True):
            given, output = torch.tensor([prompt[:cut]]), torch.tensor([[start, *prompt[cut:]]])
            logits = model(input_ids=given, decoder_input_ids=output, use_cache=False).logits[0]
            rows.append(functional.pad(logits, (0, 0, cut - 1, 0)))
        return torch.stack(rows)

    def error(self, runner: PagedRunner) -> Deviation:
        """The runner's deviation, with the prompts fed in chunks and their blocks out of order."""
        runner.allocate(CacheSize(2 * BLOCKS_EACH, state_slots=2))
        block_tables = [list(range(first, 2 * BLOCKS_EACH, 2))[::-1] for first in range(2)]
        done, logits = [0, 0], torch.empty_like(self.expected)
        for lengths in STEPS:
            chunks = [
                Chunk(index, self.prompts[index][done[index] :][:length], done[index], block_tables[index], length)
                for index, length in enumerate(lengths)
            ]
            rows = runner.forward(flatten(chunks, runner.kernels.device))
            for chunk, own in zip(chunks, rows.split(lengths), strict=True):
                logits[chunk.id, chunk.start :][: len(own)] = own if self._judges else 0
            done = [before + length for before, length in zip(done, lengths, strict=True)]
        squares = _squared_errors(logits, self.expected) if self._judges else torch.zeros(1)
        return Deviation(math.sqrt(squares.mean()), math.sqrt(squares.where(self._is_text, 0).max()))

    def deviation(self, logits: Tensor) -> float:
        """Of logits for so many of the prompts, and of their first positions, as it has."""
        return deviation(logits, self.expected[: len(logits), : logits.shape[1]]) if self._judges else 0.0


def _squared_errors(logits: Tensor, expected: Tensor) -> Tensor:
    return ((logits - expected).var(-1) / expected.var(-1).mean()).nan_to_num(math.inf, math.inf)


def deviation(logits: Tensor, expected: Tensor) -> float:
    """As a share of the expected logits' spread; infinite for NaN. A constant added to a row does not count."""
    return math.sqrt(_squared_errors(logits, expected).mean())
