"""Chooses the task for a checkpoint, and loads it."""

from collections.abc import Callable, Mapping
from typing import Any

from ..generation.backend import LoadError
from ..metadata.tasks import infer_task, task_family, task_unsupported_reason
from .base import Task
from .encoder.classification import TextClassification, ZeroShotClassification
from .encoder.embedding import Embedding, FeatureExtraction
from .encoder.fill_mask import FillMask
from .encoder.images import ImageClassification
from .encoder.question_answering import QuestionAnswering
from .encoder.token_classification import TokenClassification
from .generation import GenerationTask
from .settings import Settings
from .source import TaskCheckpoint

BUILT_IN: dict[str, Callable[[str, TaskCheckpoint], Task]] = {
    **dict.fromkeys(("text-generation", "text2text-generation", "summarization", "translation"), GenerationTask),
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
    source = TaskCheckpoint(Settings.read(properties))
    config = source.config.to_dict()
    name = source.settings.task or source.adapter_task or infer_task(config, source.sentence_directory())
    if (reason := task_unsupported_reason(name, config)) or name is None:
        raise LoadError(reason)
    task = BUILT_IN[task_family(name)](name, source)
    dtype = str(task.model.dtype).removeprefix("torch.")
    task.description = f"{name} with {type(task.model).__name__}, {dtype} on {task.model.device}"
    return task
