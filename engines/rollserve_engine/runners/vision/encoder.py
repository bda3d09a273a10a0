"""What a back end offers the engine for images."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ...generation.backend import ImageEncoder, LoadError, Placeholder
from ...metadata.vision import is_in_vision_tower
from ...protocol.config import EngineConfig
from ...protocol.generate import PromptImage
from ...schemas.request import InvalidRequest
from ..checkpoint import Checkpoint
from .families import FAMILIES, Inputs, VisionFamily
from .image_files import as_seen
from .tower import VisionTower

LOW_DETAIL = (512, 512)  # as OpenAI has it
REMEMBERED = 256  # images, whose placeholders a later question then need not work out again
OLDER_OPTIONS = {"min_pixels", "max_pixels"}


def open_family(checkpoint: Checkpoint, tokenizer: Any, config: EngineConfig) -> VisionFamily:
    if checkpoint.adapter and any(map(is_in_vision_tower, checkpoint.adapter.shapes)):
        raise LoadError("its adapter changes the vision tower; merge it into the checkpoint")
    options = config.mm_processor_kwargs
    processor = checkpoint.from_pretrained("the image processor", transformers.AutoImageProcessor, **options)
    if unknown := options.keys() - processor.valid_kwargs.__annotations__.keys() - OLDER_OPTIONS:
        raise LoadError(f"its image processor does not know {min(unknown)!r}, of option.mm_processor_kwargs")
    return FAMILIES[checkpoint.config.model_type](checkpoint.config, processor, tokenizer)


class TowerEncoder(ImageEncoder):
    def __init__(self, family: VisionFamily, tower: VisionTower, threads: int) -> None:
        self._family, self._tower, self.threads = family, tower, threads
        self.marker, self.token_id = family.marker, family.config.image_token_id
        self._placeholders: OrderedDict[bytes, Placeholder] = OrderedDict()
        self._lock = threading.Lock()

    def _process(self, image: PromptImage) -> Inputs:
        pixels = as_seen(image.name, image.data)
        if image.low_detail:
            pixels.thumbnail(LOW_DETAIL)
        try:
            return self._family.process(pixels, low_detail=image.low_detail)
        except ValueError as error:
            raise InvalidRequest(f"the model's image processor refuses `{image.name}`: {error}", image.name) from error

    def placeholder(self, image: PromptImage) -> Placeholder:
        digest = hashlib.blake2b(image.data, digest_size=16, person=bytes([image.low_detail])).digest()
        if (found := self._placeholders.get(digest)) is None:
            text = self._family.text(inputs := self._process(image))
            found = Placeholder(digest, text, text.count(self._family.token), self._family.columns(inputs))
        with self._lock:
            self._placeholders[digest] = found
            self._placeholders.move_to_end(digest)
            if len(self._placeholders) > REMEMBERED:
                self._placeholders.popitem(last=False)
        return found

    @torch.inference_mode()
    def encode(self, image: PromptImage, pause: Callable[[], None]) -> Tensor:
        inputs = self._process(image)
        pause()
        torch.set_num_threads(self.threads)  # It is this thread's own, and leaves the step loop's as it is.
        features = self._tower.features(self._family.tiles(inputs), pause)
        if len(features) != len(image.positions):
            raise ValueError(f"the vision tower gave {len(features)} rows for {len(image.positions)} tokens")
        return features
