"""The shortest time in which this machine could do a job, from its measured rates and the model's shape.

Whatever an engine might avoid is left out, so that none can beat it: reading the KV cache, everything but the products,
and the weights that could stay in the processor's caches.
"""

from collections.abc import Mapping, Sequence

from benchmarks.checkpoint import ModelShape
from benchmarks.contenders.registry import INT8
from benchmarks.records import NO_MODEL, RunRecords, Sample
from rollserve.client.workloads import BenchRequest

LIMITS = "limits"


def work(shape: ModelShape, requests: Sequence[BenchRequest], clients: int, shared_tokens: int = 0) -> dict[str, float]:
    """The fewest steps, the weights that each must read, and the fewest operations, a multiply-add being two."""

    def through_all_layers(first: int, end: int) -> int:
        """For the tokens at these positions: the products with weights, and attention over what came before."""
        attended = sum(range(first + 1, end + 1))
        return 2 * shape.layer_weights * (end - first) + 4 * shape.layers * shape.query_width * attended

    # A token that is not sampled from needs next to nothing of the last layer.
    prefill = through_all_layers(0, shared_tokens)
    prefill += sum(through_all_layers(shared_tokens, one.prompt_tokens - 1) for one in requests)
    decode = sum(through_all_layers(one.prompt_tokens - 1, one.prompt_tokens - 1 + one.new_tokens) for one in requests)
    new_tokens = sum(one.new_tokens for one in requests)
    return {
        "steps": max(-(-new_tokens // clients), *(one.new_tokens for one in requests)),
        "weights": shape.layer_weights + shape.head_weights,
        "operations": prefill * (1 - 1 / shape.layers) + decode + 2 * shape.head_weights * new_tokens,
        "new_tokens": new_tokens,
    }


def decode_step(shape: ModelShape, context_tokens: int) -> dict[str, float]:
    """As `work`, for one step of one stream."""
    products = shape.layer_weights + shape.head_weights + 2 * shape.layers * shape.query_width * context_tokens
    return {"steps": 1, "operations": 2 * products, "timed_tokens": 1}


def limits(results: RunRecords) -> dict[str, float]:
    """The machine's best measured rates. Empty if they were not measured."""
    samples = [sample.figures for sample in results.samples(NO_MODEL, LIMITS)]
    return {name: max(figures[name] for figures in samples) for name in (samples[0] if samples else ())}


def min_seconds(job: Mapping[str, float], rates: Mapping[str, float], cache_bytes: int, int8: bool = False) -> float:
    """A job on quantized weights gives its `step_bytes`, and may use int8 arithmetic."""
    step_bytes = job.get("step_bytes") or job["weights"] * (1 if int8 else 2)
    arithmetic = max(rates["float32"], rates["int16"], rates["int8"] if int8 or "step_bytes" in job else 0)
    return max(job["steps"] * (step_bytes - cache_bytes) / rates["read"], job["operations"] / arithmetic)


def max_tokens_per_second(results: RunRecords, sample: Sample) -> float | None:
    if not (rates := limits(results)):
        return None
    seconds = min_seconds(sample.figures, rates, results.machine.cache_bytes, int8=sample.contender == INT8)
    return sample.figures.get("timed_tokens", sample.figures["new_tokens"]) / seconds
