"""The forward over packed weights, without padding where the model allows, and its check against transformers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...generation.backend import LoadError
from ...kernels.cpu.jit.target import host_target
from ...kernels.cpu.kernels import CpuKernels
from ...kernels.cpu.matmul.dot_products import integers_are_faster
from ..forward import Row, SharedForward, Tensors, check_finite
from .attention import ATTENTION_NAME, FlatAttention
from .layers import pack_layers

log = logging.getLogger("rollserve.tasks")

FLAT_TOKENS = 1024  # of a forward: enough to hide its overhead, and few enough that its activations stay in the cache
EXACT, ROUNDED = 1e-4, 1e-2  # the error allowed in float32 and in fixed point. The second keeps cosines above 0.9999.
# A window may be applied by a mask alone, which a probe that is shorter than the window would not notice.
WINDOWS = ("sliding_window", "local_attention", "attention_window", "attention_chunk_size")


class PackedForward(SharedForward):
    """It changes the model for good, so after a LoadError the model must be loaded anew."""

    def __init__(self, plain: SharedForward, probes: Sequence[Tensors], *, fixed_point: bool) -> None:
        vars(self).update(vars(plain))
        fixed_point = fixed_point and integers_are_faster(host_target())
        dtype = torch.float16 if fixed_point else torch.float32
        self._kernels = CpuKernels(dtype, torch.get_num_threads(), fixed_point=fixed_point)
        self._kernels.cache_dtype = torch.float32
        self._attention = FlatAttention(self._kernels)
        self._first_tokens: Tensor | None = None
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        padding_id = getattr(table, "padding_idx", None)
        self._position_padding: int | None = padding_id

        self._probes = [Row(inputs, dict) for inputs in probes]
        self._expected = [plain.run([row])[row] for row in self._probes]
        self._flat = False
        if reason := self._try_flat():
            log.info("This model's batches are padded, since %s", reason)
        pack_layers(self._model, self._kernels)
        self._check(ROUNDED if fixed_point else EXACT)
        self.description = f"{self._kernels.description}, {'without' if self._flat else 'with'} padding"

    def _try_flat(self) -> str | None:
        """Gives the reason if the model cannot take a flat batch, and then leaves it as it was."""
        model, base = self._model, self._model.base_model
        if not model.is_backend_compatible():
            return "its attention does not go through transformers' attention interface"
        if any(getattr(model.config.get_text_config(), name, None) for name in WINDOWS):
            return "its attention has a window"
        layers = getattr(base, "encoder", None) or getattr(base, "transformer", None)
        if layers is None and not self._per_token:
            return "its head does not read the first token of an encoder"
        usual = model.config._attn_implementation
        hook = None if self._per_token or layers is None else layers.register_forward_hook(self._keep_first_tokens)
        model.set_attn_implementation(ATTENTION_NAME)
        self._flat = True
        try:
            self._check(EXACT)
        except Exception as error:
            self._flat = False
            model.set_attn_implementation(usual)
            if hook:
                hook.remove()
            return f"a flat batch failed: {error}"
        return None

    def _check(self, tolerance: float) -> None:
        results = self.run(self._probes)
        for row, expected in zip(self._probes, self._expected, strict=True):
            for name, wanted in expected.items():
                found = results[row][name]
                # A logit near zero is no more precise than a large one.
                scale = max(float(wanted.norm()), 1.0)
                if found.shape != wanted.shape or not (found - wanted).norm() <= tolerance * scale:
                    raise LoadError(f"its {name} differ from those of transformers' own forward")

    def _keep_first_tokens(self, module: object, inputs: object, output: Any) -> None:
        """A head reads each row's first token, so from here on each text is a row of just that one."""
        output.last_hidden_state = output.last_hidden_state[0, self._first_tokens, None]

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        if not self._flat:
            yield from super()._batches(rows)
            return
        batch: list[Row] = []
        tokens = 0
        for row in rows:
            if batch and (tokens + row.tokens > FLAT_TOKENS or row.inputs.keys() != batch[0].inputs.keys()):
                yield batch
                batch, tokens = [], 0
            batch.append(row)
            tokens += row.tokens
        if batch:
            yield batch

    @contextmanager
    def _on_our_threads(self) -> Iterator[None]:
        """torch's threads would spin on the cores that ours need, and a flat batch leaves them little to do."""
        threads = torch.get_num_threads()
        self._kernels.set_threads(threads)
        torch.set_num_threads(1 if self._flat else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _forward(self, batch: list[Row]) -> list[Tensors]:
        with self._on_our_threads():
            return self._forward_flat(batch) if self._flat else super()._forward(batch)

    def _positions(self, ids: Tensor) -> Tensor:
        if self._position_padding is None:
            return torch.arange(ids.shape[1])[None]
        # RoBERTa and similar models count from just past the padding id, and skip that token even inside a text.
        counted = ids != self._position_padding
        return counted.cumsum(1) * counted + self._position_padding

    @torch.inference_mode()
    def _forward_flat(self, batch: list[Row]) -> list[Tensors]:
        lengths = [row.tokens for row in batch]
        names = batch[0].inputs.keys() - {"attention_mask"}
        inputs = {name: torch.cat([row.inputs[name] for row in batch], 1) for name in names}
        inputs["position_ids"] = torch.cat([self._positions(row.inputs["input_ids"]) for row in batch], 1)
        self._first_tokens = torch.tensor([0, *accumulate(lengths[:-1])])
        self._attention.begin(lengths)
        output = self._model(**inputs, **self._options, rollserve_attention=self._attention)
        kept = {name: output[name] for name in self._outputs}
        check_finite(kept)
        parts = {name: own.split(lengths, 1) if self._per_token else own.split(1) for name, own in kept.items()}
        return [{name: own[index] for name, own in parts.items()} for index in range(len(batch))]
