"""Finds out from a checkpoint's config by which method it was quantized, and refuses those that are not read."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

Options = Mapping[str, Any]

# Where older exports keep their settings, and the field that only such a file has.
OLDER_FILES = {"quantize_config.json": ("gptq", "bits"), "quant_config.json": ("awq", "w_bit")}
CONV1D_TYPES = frozenset({"gpt2", "openai-gpt"})
OTHER_CHECKPOINT = "name an AWQ, GPTQ, compressed-tensors, bitsandbytes, FP8, GGUF or unquantized checkpoint"
COMPRESSED_FORMATS = frozenset(
    {
        *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    }
)


class Method(Enum):
    AWQ = "AWQ"
    GPTQ = "GPTQ"
    COMPRESSED_TENSORS = "compressed-tensors"
    BITSANDBYTES = "bitsandbytes"
    FP8 = "FP8"
    MXFP4 = "MXFP4"


class QuantizationError(ValueError):
    """The weights are quantized in a way that is not read, or the files contradict their config."""

    def __init__(self, problem: str, fix: str = OTHER_CHECKPOINT) -> None:
        super().__init__(problem)
        self.fix = fix


@dataclass(frozen=True)
class Quantization:
    """What the tensors do not tell. Which modules are quantized, and with which of these sizes, they do tell."""

    method: Method
    bits: tuple[int, ...] = ()  # the default, and then those of single modules
    groups: tuple[int, ...] = ()  # likewise; a whole row always counts as a group
    block_rows: tuple[int, ...] = ()  # how many outputs may share a scale, besides one and all
    symmetric: bool | None = None  # None if the modules differ
    reordered: bool = False  # GPTQ's desc_act
    zero_points_less_one: bool = False  # as GPTQ's first format stores them
    activations: bool = False  # The scheme quantizes them too. We do not.
    conv1d: bool = False  # The layers' dense weights are [inputs, outputs].

    def __str__(self) -> str:
        bits = f", {' and '.join(map(str, sorted(self.bits)))} bits" if self.bits else ""
        return f"{self.method.value}{bits}"


def find_quantization(config: Options, directory: Path | None = None) -> Quantization | None:
    """None if the weights are dense. Without `directory`, an older export looks dense. Raises QuantizationError."""
    options = _options_in(config) or (_older_options(directory) if directory else None)
    if not options:
        return None
    method = _method_in(options)
    if method not in _PARSERS:
        raise unsupported(method)
    try:
        quantization = _PARSERS[method](options)
    except (AttributeError, LookupError, TypeError) as error:
        raise _malformed(f"{type(error).__name__}: {error}") from error
    return replace(quantization, conv1d=config.get("model_type") in CONV1D_TYPES)


def stored_quantization(config: Options) -> str | None:
    """The method as config.json spells it, whether or not it is read."""
    options = _options_in(config)
    return _method_in(options) if options else None


def quantized_reason(method: str) -> str:
    return f"its weights are stored quantized ({method}), in a form that is not served"


def unsupported(what: str) -> QuantizationError:
    return QuantizationError(quantized_reason(what))


def _malformed(cause: str) -> QuantizationError:
    return QuantizationError(f"its quantization config is malformed ({cause})", "correct it, or copy it again")


def _options_in(config: Options) -> Any:
    text = config.get("text_config")
    for part in (config, text if isinstance(text, Mapping) else {}):
        if isinstance(mlx := part.get("quantization"), Mapping) and "group_size" in mlx:
            return {"quant_method": "MLX"}
        if found := part.get("quantization_config") or part.get("compression_config"):
            return found
    return None


def _older_options(directory: Path) -> Options | None:
    for name, (method, field) in OLDER_FILES.items():
        if (directory / name).is_file():
            try:
                options = json.loads((directory / name).read_bytes())
            except (OSError, ValueError, RecursionError) as error:
                raise _malformed(f"{directory / name}: {error}") from error
            if isinstance(options, dict) and field in options:
                return {"quant_method": method} | options
    return None


def _method_in(options: Any) -> str:
    options = options if isinstance(options, Mapping) else {}
    is_bitsandbytes = options.get("load_in_4bit") or options.get("load_in_8bit")
    return str(options.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unnamed method")).lower()


def _sizes(parts: list[Options], *names: str) -> tuple[int, ...]:
    """Each that is set, once. A group of -1 is a whole row."""
    sizes = [part[name] for part in parts for name in names if part.get(name) is not None]
    for size in sizes:
        if type(size) is not int:
            raise _malformed(f"{names[0]} is {size!r}")
    return tuple(dict.fromkeys(size for size in sizes if size > 0))


def _shared(flags: Iterable[Any]) -> bool | None:
    found = set(map(bool, flags))
    return found.pop() if len(found) == 1 else None


def _with_overrides(options: Options) -> list[Options]:
    """GPTQModel calls the settings of single modules `dynamic`, and auto-round `extra_config`."""
    overrides = [*(options.get("dynamic") or {}).values(), *(options.get("extra_config") or {}).values()]
    return [options, *(part for part in overrides if part and part.get("bits", 0) < 16)]


def _gptq(options: Options) -> Quantization:
    layout = str(options.get("checkpoint_format") or options.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or options.get("is_marlin_format"):
        raise unsupported(f"GPTQ, packed for {'marlin' if options.get('is_marlin_format') else layout}")
    if options.get("pack_dtype") not in (None, "int32", "torch.int32"):
        raise unsupported(f"GPTQ, packed in {options['pack_dtype']}")
    parts = _with_overrides(options)
    for field, what in (("rotation", "a rotation"), ("adapter", "an adapter that corrects it")):
        if any(part.get(field) for part in parts):
            raise unsupported(f"GPTQ with {what}")
    bits = _sizes(parts, "bits")
    if others := set(bits) - {2, 3, 4, 8}:
        raise unsupported(f"GPTQ at {min(others)} bits")
    return Quantization(
        Method.GPTQ,
        bits or (4,),
        _sizes(parts, "group_size"),
        symmetric=_shared(part.get("sym", options.get("sym", True)) for part in parts),
        reordered=all(part.get("desc_act", part is not options) for part in parts),
        zero_points_less_one=layout == "gptq",
    )


def _awq(options: Options) -> Quantization:
    layout = str(options.get("version") or options.get("format") or options.get("checkpoint_format") or "gemm").lower()
    if layout != "gemm" or options.get("backend") == "llm-awq":
        raise unsupported(f"AWQ, packed for {'llm-awq' if layout == 'gemm' else layout}")
    parts = _with_overrides(options)
    if others := set(_sizes(parts, "bits", "w_bit")) - {4}:
        raise unsupported(f"AWQ at {min(others)} bits")
    groups = _sizes(parts, "group_size", "q_group_size")
    return Quantization(Method.AWQ, (4,), groups or (128,), symmetric=not options.get("zero_point", True))


def _auto_round(options: Options) -> Quantization:
    """It has no packing of its own, but names another tool's."""
    packing = options.get("packing_format") or options.get("backend")
    for part in _with_overrides(options):
        if not (kind := part.get("data_type", "int")).startswith("int"):
            raise unsupported(f"auto-round's {kind}")
        if part.get("rotation_config") or part.get("hadamard_config"):
            raise unsupported("auto-round with a rotation")
    if packing == "auto_round:auto_awq":
        return _awq({**options, "zero_point": not options.get("sym")})
    if packing in ("auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round"):
        return _gptq({**options, "checkpoint_format": "gptq" if packing.endswith("auto_gptq") else "gptq_v2"})
    raise unsupported(f"auto-round, packed as {packing}")


def _compressed_tensors(options: Options) -> Quantization:
    if (options.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("compressed-tensors with sparse storage")
    if (options.get("transform_config") or {}).get("config_groups"):
        raise unsupported("compressed-tensors with transforms, such as rotations")
    groups = list((options.get("config_groups") or {}).values())
    for part in (options, *groups):
        if (layout := part.get("format") or "dense") not in COMPRESSED_FORMATS:
            raise unsupported(f"compressed-tensors, packed as {layout}")
    weights = [group["weights"] for group in groups if group.get("weights")]
    blocks = [_block(part["block_structure"]) for part in weights if part.get("block_structure")]
    return Quantization(
        Method.COMPRESSED_TENSORS,
        _sizes(weights, "num_bits"),
        _sizes([*weights, *blocks], "group_size"),
        _sizes(blocks, "rows"),
        symmetric=_shared(part.get("symmetric", True) for part in weights),
        reordered=bool(weights) and all(part.get("actorder") in ("group", "dynamic", True) for part in weights),
        activations=any(group.get("input_activations") for group in groups),
    )


def _block(size: Any) -> Options:
    if isinstance(size, str):  # such as "128x128"
        size = [int(part) if part.isdecimal() else part for part in size.split("x")]
    return {"rows": size[0], "group_size": size[1]}


def _fp8(options: Options) -> Quantization:
    blocks = [_block(options["weight_block_size"])] if options.get("weight_block_size") else []
    return Quantization(Method.FP8, (8,), _sizes(blocks, "group_size"), _sizes(blocks, "rows"), True, activations=True)


_PARSERS: dict[str, Callable[[Options], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    **dict.fromkeys(("auto-round", "intel/auto-round"), _auto_round),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors", "sparseml"), _compressed_tensors),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    "bitsandbytes": lambda options: Quantization(Method.BITSANDBYTES, (8 if options.get("load_in_8bit") else 4,)),
    "mxfp4": lambda _: Quantization(Method.MXFP4, (4,)),
}
