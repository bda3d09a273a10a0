"""Chooses the task for a checkpoint, and loads it."""

from collections.abc import Callable, Mapping
from typing import Any

from ...capabilities.tasks import infer_task, task_family, task_refusal
from ...generation.backend import LoadError
from .base import Task
from .classification import TextClassification, ZeroShotClassification
from .embedding import Embedding, FeatureExtraction
from .fill_mask import FillMask
from .generation import Generation
from .images import ImageClassification
from .question_answering import QuestionAnswering
from .settings import Settings
from .source import Source
from .token_classification import TokenClassification

BUILT_IN: dict[str, Callable[[str, Source], Task]] = {
    **dict.fromkeys(("text-generation", "text2text-generation", "summarization", "translation"), Generation),
    "text-classification": TextClassification,
    "zero-shot-classification": ZeroShotClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
    "fill-mask": FillMask,
    "image-classification": ImageClassification,
    "text-embedding": Embedding,
    "feature-extraction": FeatureExtraction,
}


def load(properties: Mapping[str, Any]) -> Task:
    source = Source(Settings.read(properties))
    config = source.config.to_dict()
    name = source.settings.task or source.adapter_task or infer_task(config, source.sentence_directory())
    if (reason := task_refusal(name, config)) or name is None:
        raise LoadError(reason)
    task = BUILT_IN[task_family(name)](name, source)
    dtype = str(task.model.dtype).removeprefix("torch.")
    task.description = f"{name} with {type(task.model).__name__}, {dtype} on {task.model.device}"
    return task
