"""What becomes of the settings that quantize, given the checkpoint and the device."""

from collections.abc import Iterator

from rollserve_engine.metadata.quantization.config import Method

from ..config.diagnostics import as_written
from ..config.findings import Finding, note, warning
from ..config.model import ModelConfig
from ..config.settings.model import OTHER_SCHEMES
from ..config.settings.table import bare
from .memory import MemoryEstimate
from .mode import HandlerPlan, Mode
from .placement import OTHER_MACHINE, Device, ParallelConfig
from .weights import StoredWeights

# The values that name a format at any width. All others name a width.
FORMAT_NAMES = {
    **dict.fromkeys(("awq", "awq_marlin"), (Method.AWQ,)),
    **dict.fromkeys(("gptq", "gptq_marlin"), (Method.GPTQ,)),
    "marlin": (Method.AWQ, Method.GPTQ),
    "compressed-tensors": (Method.COMPRESSED_TENSORS,),
    "bitsandbytes": (Method.BITSANDBYTES,),
}
ELSEWHERE = f"remove it, or {OTHER_MACHINE}"


def diagnose_precision(
    config: ModelConfig, plan: HandlerPlan, memory: MemoryEstimate | None, device: Device, parallel: ParallelConfig
) -> Iterator[Finding]:
    """`memory` is None while the checkpoint is not on disk."""
    settings, origin = config.settings, config.origin("model_id")
    if settings.names_petals:  # There is a finding already for each of these keys, as there is in other modes.
        return
    where = memory.why_dequantized(settings, device, parallel) if memory else None
    if memory and memory.weights.quantized and where:
        problem = f"{where} its quantized weights ({memory.weights.format}) are widened to floats, and save no memory"
        yield note(origin, problem)
    elif memory and memory.weights.widened:
        yield note(origin, memory.weights.widened)
    if plan.mode is not Mode.ROLLING:
        return
    if settings.quantize and not config.handler.mentions(bare(config.sources["quantize"].key)):
        yield from _quantize(config, memory.weights if memory else None, where)
    if settings.speculative_model_quantization:
        origin, problem = (
            config.origin("speculative_model_quantization"),
            "option.speculative_model_quantization IS NOT APPLIED",
        )
        if memory and not (settings.speculative_draft_model or memory.can_draft_for_itself(settings, device, parallel)):
            yield warning(origin, f"{problem}: the model is quantized itself", "remove it, or name a draft model")
    if settings.kv_cache_dtype == "int8":
        origin, problem = config.origin("kv_cache_dtype"), "option.kv_cache_dtype IS NOT APPLIED"
        if device.gpus:
            yield warning(origin, f"{problem} on a GPU: the cache has the weights' precision there", ELSEWHERE)
        elif settings.runner == "fallback" or (memory and not memory.has_int8_cache(settings, device)):
            yield warning(origin, f"{problem}: the fallback runner keeps the model's own cache", "remove it")


def _agrees(name: str, rounds_to: str | None, stored: StoredWeights) -> bool:
    if name in FORMAT_NAMES:
        return stored.method in FORMAT_NAMES[name]
    return rounds_to in [f"int{bits}" for bits in stored.bits]


def _quantize(config: ModelConfig, stored: StoredWeights | None, dequantized: str | None) -> Iterator[Finding]:
    settings, entry = config.settings, config.sources["quantize"]
    if stored and stored.quantized:
        if not _agrees(entry.value.lower(), settings.rounds_to, stored):
            problem = f"{as_written(entry)} IS NOT APPLIED: the weights are quantized already ({stored.format})"
            yield warning(entry.origin, f"{problem}, and stay as they are", "remove it, or name another checkpoint")
    elif dequantized:
        problem = f"option.quantize IS NOT APPLIED {dequantized}: the weights need their full memory there"
        yield warning(entry.origin, problem, "remove it")
    elif stored and settings.quantize in OTHER_SCHEMES:
        problem = f"{as_written(entry)} is served as {settings.rounds_to}: these {stored.format} weights are rounded"
        yield note(entry.origin, f"{problem} at load")
