"""Labels for an image. It comes in the request: a URL or a path there is never opened."""

from functools import partial
from typing import Any

import transformers
from PIL import Image
from transformers.pipelines.image_classification import ClassificationFunction

from ...runners.vision.image_files import open_image
from ..checkpoint import TaskCheckpoint
from ..forward import ForwardTask, Row, SharedForward, Work, pipeline_for
from ..inputs import by_name, open_body, read_file, reject_unread
from .classification import read_function, read_top_k

MAX_IMAGES = 64


class ImageClassification(ForwardTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        self.name, self.tokenizer = name, None
        processor = checkpoint.files.from_pretrained("preprocessor_config.json", transformers.AutoImageProcessor)
        self.model = checkpoint.open_for_task(name, transformers.AutoModelForImageClassification)
        self._pipeline = pipeline_for(transformers.ImageClassificationPipeline, self.model, image_processor=processor)
        self.forward = SharedForward(self.model, ("logits",), per_token=False)

    def prepare(self, document: Any) -> Work:
        entries, parameters = open_body(document, self.name, MAX_IMAGES)
        function = read_function(parameters)
        postprocess = partial(
            self._pipeline.postprocess,
            function_to_apply=function and ClassificationFunction(function),
            top_k=read_top_k(document, parameters, self.model.config.num_labels) or 5,
        )
        reject_unread(parameters, self.name)
        images = (_decode(name, entry) for name, entry in by_name(entries).items())
        return Work(Row(dict(self._pipeline.preprocess(image)), postprocess) for image in images)


def _decode(name: str, entry: object) -> Image.Image:
    return open_image(name, entry if isinstance(entry, Image.Image) else read_file(name, entry, "an image"))
