"""Any checkpoint as a quantized one, so that the loader can be tested on every architecture without a format's tool."""

import torch

from rollserve_engine.kernels.lazy_tensor import LazyTensor
from rollserve_engine.runners.checkpoint import Checkpoint
from rollserve_engine.weights.widening import WidenedMatrix
from tests.support.checkpoints import transformers_model


def widened(matrix):
    source = WidenedMatrix(tuple(matrix.shape), lambda start, stop: matrix[start:stop])
    return LazyTensor.of(source, matrix.dtype)


class WidenedCheckpoint(Checkpoint):
    """Its layers' matrices are in 8-bit groups. As in most formats, the embedding and the head stay dense."""

    quantization = "widened"

    def weights(self):
        conv1d = self.config.model_type == "gpt2"
        return {
            name: weight if not is_in_a_layer(name, weight) else widened(weight.T).T if conv1d else widened(weight)
            for name, weight in super().weights().items()
        }


def is_in_a_layer(name, weight):
    return weight.dim() == 2 and name.endswith(".weight") and any(part.isdecimal() for part in name.split("."))


def read_as_quantized(monkeypatch):
    monkeypatch.setattr("rollserve_engine.runners.open_checkpoint.Checkpoint", WidenedCheckpoint)


def dequantized_model(path):
    """transformers' model over the same weights, none of them lazy."""
    dense = transformers_model(path)
    weights = {
        name: torch.empty(weight.shape).copy_(weight)
        for name, weight in WidenedCheckpoint(str(path), False).weights().items()
    }
    model = type(dense).from_pretrained(None, config=dense.config, state_dict=weights, dtype=torch.float32)
    model.name_or_path = model.config.name_or_path = str(path)
    return model.eval()
