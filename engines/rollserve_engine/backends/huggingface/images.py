"""Loads what a model needs for images. If that fails, the model still serves text, and says why it takes none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...generation.backend import ImageEncoder, LoadError, Report
from ...metadata.vision import has_vision_tower, no_images_reason
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import Runner
from .model import ModelFiles

log = logging.getLogger(__name__)


class ImageSupport:
    """The processor is opened before the runner, whose buffers must hold an image, and the tower after it."""

    def __init__(self, files: ModelFiles, config: EngineConfig) -> None:
        self._files, self._config, self.bidirectional_tokens = files, config, 0
        self.why_not = no_images_reason(files.stated_config, config.max_images) or ""
        if not self.why_not:
            from ...runners.vision.encoder import open_family  # A text model need not import it.

            checkpoint, tokenizer = files.checkpoint, files.tokenizer
            with self._or_only_text():
                self._family = open_family(checkpoint, tokenizer, config)
                self.bidirectional_tokens = self._family.bidirectional_tokens

    @contextmanager
    def _or_only_text(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            if self._config.mm_processor_kwargs:  # Whoever set these wants images.
                raise LoadError(f"the model cannot take images: {error}") from error
            self.why_not = str(error)

    def load(self, runner: Runner, dtype: torch.dtype, report: Report) -> ImageEncoder | None:
        model_config, config = self._files.stated_config, self._config
        self.why_not = self.why_not or no_images_reason(model_config, config.max_images, runner.name) or ""
        if config.rank:  # Rank 0 runs the tower, and gives the others its features.
            return None
        if not self.why_not:
            from ...runners.vision.encoder import TowerEncoder
            from ...runners.vision.tower import VisionTower

            report(LoadProgress("loading the vision tower"))
            with self._or_only_text():
                tower = VisionTower(self._files.checkpoint, runner.kernels.device, dtype)
                return TowerEncoder(self._family, tower, config.threads)
        if config.max_images and has_vision_tower(model_config):
            log.warning("This model takes no images: %s", self.why_not)
        return None
