"""The packages with which transformers runs quantized weights itself, as it may in plain mode."""

from importlib.util import find_spec

# By `quant_method`. Any one of them will do.
RUNTIMES = {
    "gptq": ("gptqmodel", "auto_gptq"),
    "awq": ("gptqmodel", "awq"),
    "compressed-tensors": ("compressed_tensors",),
    "quanto": ("optimum",),
    **{name: (name,) for name in ("aqlm", "bitsandbytes", "hqq", "torchao", "vptq")},
}


def has_runtime(method: str | None) -> bool:
    return any(map(find_spec, RUNTIMES.get(method or "", ())))
