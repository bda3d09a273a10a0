"""A checkpoint's vision tower and projector, without its decoder."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor

from ...kernels.lazy_tensor import LazyTensor
from ...metadata.vision import is_in_vision_tower
from ..checkpoint import Checkpoint
from ..matrices import find_matrices, replace_weights
from ..probe import Upcasting
from .families import Inputs
from .pieces import InPieces

# The multiplications of one piece: about 20 ms on two cores, and a few on a GPU.
PIECE = {"cpu": 1 << 30, "cuda": 1 << 38}
OTHER_MODULES = ("language_model", "text_model", "audio_tower", "embed_audio")


def _rows(features: Tensor | Iterable[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])


class VisionTower:
    """On a CPU it computes in float32, over matrices that stay as small as the files have them."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        unused = tuple(f"model.{name}." for name in OTHER_MODULES)
        whole = checkpoint.open_lazily(
            transformers.AutoModelForImageTextToText, (*unused, "lm_head."), attn_implementation="sdpa"
        )
        # torch's own attention, which SigLIP's head has, multiplies where `Upcasting` does not see it.
        unseen = [module.out_proj for module in whole.modules() if isinstance(module, torch.nn.MultiheadAttention)]
        matrices = {one.name.removeprefix("model.") for one in find_matrices(whole) if one.module not in unseen}
        self._model, self._device, self._on_cpu = whole.model, device, device.type == "cpu"
        for name in OTHER_MODULES:
            setattr(self._model, name, None)

        def held(name: str, weight: Tensor) -> Tensor:
            """A copy, since the files may be replaced while the model runs."""
            own = torch.float32 if self._on_cpu and not (name in matrices and is_in_vision_tower(name)) else dtype
            return (weight.dequantized(own) if isinstance(weight, LazyTensor) else weight).to(device, own, copy=True)

        replace_weights(self._model, held)
        self._model.to(device)
        self._dtype = dtype
        self._matrices = {id(weight) for name, weight in self._model.named_parameters() if name in matrices}

    def _moved(self, value: Any) -> Tensor:
        tensor = torch.as_tensor(value, device=self._device)
        return tensor.to(self._dtype) if tensor.is_floating_point() and not self._on_cpu else tensor

    def features(self, tiles: Iterable[Inputs], pause: Callable[[], None]) -> Tensor:
        """A row for each of the image's tokens. With Qwen3-VL, the later layers' features follow in that row."""
        precision = Upcasting(self._matrices, torch.float32) if self._on_cpu else nullcontext()
        parts = []
        for tile in tiles:
            arguments = {name: self._moved(value) for name, value in tile.items()}
            with precision, InPieces(pause, PIECE[self._device.type]):
                output = self._model.get_image_features(**arguments, return_dict=True)
            levels = output.pooler_output, *(output.get("deepstack_features") or ())
            parts.append(torch.cat(list(map(_rows, levels)), dim=1))
        return torch.cat(parts)
