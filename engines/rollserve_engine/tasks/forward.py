"""Runs the rows of many requests through a model together, in such a way that none is changed by its neighbours."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..schemas.request import InvalidRequest
from .base import BatchingTask
from .progress import report_progress

log = logging.getLogger("rollserve.tasks")

MAX_TOKENS = 300_000  # of one request
MAX_ROWS = 4096  # of one request
BATCH_ROWS = 64
BATCH_TOKENS = 8192

Tensors = Mapping[str, Tensor]


@dataclass(eq=False)
class Row:
    """One text, window or image. Its tensors, and those that `postprocess` gets, have a batch dimension of 1."""

    inputs: Tensors
    postprocess: Callable[[Tensors], Any]  # called at once, since the outputs of a whole request may not fit in memory

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(next(iter(self.inputs.values())).shape[1:])

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].shape[1] if "input_ids" in self.inputs else 0


class Work:
    """A request's rows, and how to make its result from theirs."""

    def __init__(
        self, rows: Iterable[Row], finish: Callable[[list[Any]], Any] = list, max_tokens: int = MAX_TOKENS
    ) -> None:
        self.rows: list[Row] = []
        self.finish = finish
        tokens = 0
        for row in rows:
            self.rows.append(row)
            tokens += row.tokens
            if tokens > max_tokens:
                raise InvalidRequest(f"the request needs more than {max_tokens} tokens; split it into several")
            if len(self.rows) > MAX_ROWS:
                raise InvalidRequest(f"the request needs more than {MAX_ROWS} passes of the model; split it")
            report_progress()


def agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two outputs differ by no more than rounding."""
    tolerance = 1e-4 if dtype is torch.float32 else 5e-2
    return bool((first - second).abs().max() <= tolerance * first.abs().max())


def check_finite(outputs: Tensors) -> None:
    if not all(tensor.isfinite().all() for tensor in outputs.values()):
        raise RuntimeError("the model produced NaN or infinite values; option.dtype=fp32 may help")


class SharedForward:
    def __init__(self, model: Any, outputs: Sequence[str], per_token: bool, batch_tokens: int = BATCH_TOKENS) -> None:
        """`outputs` name what is kept of the model's output; `per_token` says if those have an entry for each token."""
        self._model, self._outputs, self._per_token = model, outputs, per_token
        self._batch_tokens, self._batch_rows = batch_tokens, BATCH_ROWS
        self.pads = False
        self._options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0

    def probe(self, short: Tensors, long: Tensors) -> None:
        """Find out what this model can share. Some mix padding into their outputs, and some take one row at a time."""
        rows = [Row(short, dict), Row(long, dict)]
        alone = self._forward(rows[:1])[0]

        def unchanged_beside(neighbour: Row) -> bool:
            try:
                together = self._forward([rows[0], neighbour])[0]
            except (ValueError, RuntimeError, TypeError):
                return False
            return all(agree(alone[name], together[name], self._model.dtype) for name in alone)

        self.pads = unchanged_beside(rows[1])
        if not self.pads and unchanged_beside(rows[0]):
            log.info("Padding changes this model's outputs, so only inputs of equal length share a forward")
        elif not self.pads:
            self._batch_rows = 1
            log.warning("This model takes one input at a time; a pad_token_id in its config.json may change that")

    def run(self, rows: Sequence[Row]) -> dict[Row, Any]:
        results: dict[Row, Any] = {}
        for batch in self._batches(rows):
            if results:
                report_progress()
            results |= {row: row.postprocess(outputs) for row, outputs in zip(batch, self._forward(batch), strict=True)}
        return results

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """Longest first, so that rows of like length are together and little is padding."""
        batch: list[Row] = []
        for row in sorted(rows, key=lambda row: (sorted(row.inputs), row.shape), reverse=True):
            if batch and not self._fits(row, batch):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def _fits(self, row: Row, batch: list[Row]) -> bool:
        first = batch[0]
        alike = row.inputs.keys() == first.inputs.keys() and (self.pads or row.shape == first.shape)
        return alike and len(batch) < self._batch_rows and (len(batch) + 1) * first.tokens <= self._batch_tokens

    @torch.inference_mode()
    def _forward(self, batch: list[Row]) -> list[Tensors]:
        inputs = {
            name: pad_sequence(
                [row.inputs[name][0] for row in batch],
                batch_first=True,
                padding_value=self._pad_id if name == "input_ids" else 0,
            ).to(self._model.device)
            for name in batch[0].inputs
        }
        output = self._model(**inputs, **self._options)
        kept = {name: output[name].float().cpu() for name in self._outputs}
        results: list[Tensors] = []
        for index, row in enumerate(batch):
            end = row.tokens if self._per_token else None
            results.append({name: tensor[index : index + 1, :end] for name, tensor in kept.items()})
            check_finite(results[-1])
        return results


class ForwardTask(BatchingTask[Work]):
    """Parameters bear only on how rows are made and postprocessed, so requests share forwards whatever they ask."""

    forward: SharedForward

    def count_tokens(self, work: Work) -> int | None:
        return sum(row.tokens for row in work.rows) or None  # An image has none.

    def compute(self, works: list[Work]) -> list[Any]:
        results = self.forward.run([row for work in works for row in work.rows])
        return [work.finish([results[row] for row in work.rows]) for work in works]


def pipeline_for(kind: Any, model: Any, **parts: Any) -> Any:
    """A transformers pipeline, for the steps before and after the forward. It leaves the model where it is."""
    return kind(model=model, device=None if getattr(model, "hf_device_map", None) else model.device, **parts)
