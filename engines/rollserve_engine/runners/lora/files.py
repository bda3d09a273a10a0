"""Reads a LoRA adapter's A and B matrices. One that PEFT would compute differently, or partly ignore, is refused."""

import io
import json
import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor

from ...generation.backend import LoadError
from ...kernels.low_rank import Factors
from ...metadata import lora
from ...protocol.sampling_params import LoraRequest
from .targets import TargetModule, fingerprint_of

ROUNDING = 0.01  # how far a copy of a matrix in another precision may be from it
OTHER_BASE = "it was made for another base model"


def _open(adapter: LoraRequest) -> tuple[dict[str, Any], dict[str, Tensor]]:
    files = (Path(folder, name) for folder in adapter.folders for name in lora.WEIGHT_FILES)
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise LoadError(f"its files are not on the worker's machine, in {adapter.folders[-1]}")
    config, weights = file.with_name(lora.CONFIG_FILE).read_bytes(), file.read_bytes()
    if lora.digest_of([config, weights]) != adapter.digest:
        raise LoadError(f"the files in {file.parent} have changed since it was registered; register it again")
    try:
        if file.suffix == ".safetensors":
            tensors = safetensors.torch.load(weights)
        else:
            tensors = torch.load(io.BytesIO(weights), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LoadError(f"its {file.name} holds more than tensors, or is damaged; save it as safetensors") from None
    except Exception as error:
        raise LoadError(f"its {file.name} is damaged or incomplete: {str(error)[:200]}") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise LoadError(f"its {file.name} is not a table of tensors")
    return json.loads(config), {str(key).removeprefix(lora.WEIGHT_PREFIX): tensor for key, tensor in tensors.items()}


def _take(tensors: dict[str, Tensor], key: str, shape: tuple[int, int]) -> Tensor:
    if (tensor := tensors.pop(key, None)) is None:
        raise LoadError(f"it lacks {key}, which its target_modules call for; {OTHER_BASE}, or is incomplete")
    if tensor.shape != shape:
        raise LoadError(f"its {key} has the shape {list(tensor.shape)}, where this model and its rank need {[*shape]}")
    if not (tensor.is_floating_point() and (tensor := tensor.float()).isfinite().all()):
        raise LoadError(f"its {key} holds values that are not finite floating-point numbers")
    return tensor


def _factors(name: str, target: TargetModule, config: Any, tensors: dict[str, Tensor]) -> Factors:
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
    key = f"{name}.lora_embedding_%s" if target.is_embedding else f"{name}.lora_%s.weight"
    down, up = _take(tensors, key % "A", (rank, target.inputs)), _take(tensors, key % "B", (target.outputs, rank))
    return Factors(down.T, up.T * (alpha / (math.sqrt(rank) if config.use_rslora else rank)))


def _drop_base_weights(name: str, fingerprint: Tensor, target: TargetModule, tensors: dict[str, Tensor]) -> None:
    """PEFT saves the whole embedding and head when either is a target. They must be the base model's own."""
    shape = (target.inputs, target.outputs) if target.is_embedding else (target.outputs, target.inputs)
    for key in {f"{name}.base_layer.weight", f"{name}.weight"} & tensors.keys():
        copy = tensors.pop(key)
        if (
            copy.shape != shape
            or not ((fingerprint_of(copy) - fingerprint).norm(dim=1) <= _tolerance(fingerprint)).all()
        ):
            raise LoadError(
                f"it brings a {name} that is not the base model's, as after adding tokens; {lora.MERGE_INSTEAD}"
            )


def _tolerance(fingerprint: Tensor) -> Tensor:
    sizes: Tensor = fingerprint.norm(dim=1)
    return ROUNDING * sizes.clamp(min=float(sizes.median()))


def read_factors(adapter: LoraRequest, targets: Mapping[str, TargetModule]) -> dict[str, Factors]:
    document, tensors = _open(adapter)
    if reason := lora.lora_unsupported_reason(document):
        raise LoadError(reason)
    config = LoraConfig(**{key: document[key] for key in lora.COMPUTED if document.get(key) is not None})
    factors = {}
    for name, target in targets.items():
        if config.target_modules == "all-linear":  # Older releases of PEFT saved the word, and not what it stood for.
            is_target = any(key.startswith(f"{name}.lora_") for key in tensors)
        else:
            is_target = bool(check_target_module_exists(config, name))
        if is_target:
            factors[name] = _factors(name, target, config, tensors)
        if target.fingerprint is not None:
            _drop_base_weights(name, target.fingerprint, target, tensors)
    if tensors:
        raise LoadError(
            f"{len(tensors)} of its weights, such as {min(tensors)[:200]}, are not the factors of a layer that it "
            f"targets and that can be adapted per request; {OTHER_BASE}, or must be served as a model of its own"
        )
    if not factors:
        raise LoadError(f"its target_modules match no layer of this model; {OTHER_BASE}")
    return factors
