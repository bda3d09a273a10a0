"""How many bytes each contender's weights take."""

import math

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.four_bit import INT4, ROLLSERVE, Entry
from benchmarks.workspace import Workspace
from rollserve_engine.metadata.gguf.header import read_header
from rollserve_engine.metadata.quantization.int4 import int4_scheme
from rollserve_engine.metadata.roles import Role, layer_of, role_of

_WEIGHT_FILES = ("*.safetensors", "openvino_model.bin")


def weight_bytes(entry: Entry, workspace: Workspace, checkpoint: ModelFolder) -> int:
    source = entry.source(workspace, checkpoint)
    if (entry.engine, entry.weights) == (ROLLSERVE, INT4):
        return _int4_bytes(checkpoint)
    if source.is_file():  # GGUF, which holds the tokenizer too.
        return sum(tensor.bytes for tensor in read_header(source).tensors)
    return sum(file.stat().st_size for pattern in _WEIGHT_FILES for file in source.glob(pattern))


def _int4_bytes(checkpoint: ModelFolder) -> int:
    """There is no file to measure, so this adds up the scheme that the loader gives each matrix."""
    shapes = {name: shape for name, (_, shape) in checkpoint.tensors.items()}
    roles = {name: role_of(name) for name, shape in shapes.items() if len(shape) == 2}
    if Role.HEAD not in roles.values():  # It is tied to the embedding.
        roles |= {name: Role.HEAD for name in roles if layer_of(name) is None}
    total = 0
    for name, shape in shapes.items():
        scheme = int4_scheme(roles[name], shape[1]) if name in roles else None
        total += scheme.bytes(math.prod(shape)) if scheme else 4 * math.prod(shape)  # Norms are held in float32.
    return total
