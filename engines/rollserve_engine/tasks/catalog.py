"""Chooses the task for a checkpoint, and loads it."""

from collections.abc import Callable, Mapping
from typing import Any

from ..generation.backend import LoadError
from ..metadata.tasks import resolve_task, task_family, task_unsupported_reason
from .base import Task
from .checkpoint import TaskCheckpoint
from .encoder.classification import TextClassification, ZeroShotClassification
from .encoder.embedding import Embedding, FeatureExtraction
from .encoder.fill_mask import FillMask
from .encoder.images import ImageClassification
from .encoder.question_answering import QuestionAnswering
from .encoder.token_classification import TokenClassification
from .generation.task import GenerationTask
from .settings import Settings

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
    checkpoint = TaskCheckpoint(Settings.read(properties))
    name = resolve_task(checkpoint.settings.task, checkpoint.default_task(), checkpoint.config.to_dict())
    if (reason := task_unsupported_reason(name, checkpoint.config.to_dict())) or name is None:
        raise LoadError(reason)
    task = BUILT_IN[task_family(name)](name, checkpoint)
    dtype = str(task.model.dtype).removeprefix("torch.")
    task.description = f"{name} with {type(task.model).__name__}, {dtype} on {task.model.device}"
    return task
