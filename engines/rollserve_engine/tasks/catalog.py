"""Chooses the task for a checkpoint, and loads it."""

import gc
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..generation.backend import LoadError
from ..metadata.tasks import SPEECH, resolve_task, serves_retrieval, task_family, task_unsupported_reason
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
from .text import TextTask

log = logging.getLogger("rollserve.tasks")


def _speech_recognition(name: str, checkpoint: TaskCheckpoint) -> Task:
    from .speech.task import SpeechRecognition  # FFmpeg's libraries would cost every other task memory.

    return SpeechRecognition(name, checkpoint)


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
    SPEECH: _speech_recognition,
}


def load(properties: Mapping[str, Any], *, packed: bool = False) -> Task:
    checkpoint = TaskCheckpoint(Settings.read(properties))
    name = resolve_task(checkpoint.settings.task, checkpoint.default_task(), checkpoint.config.to_dict())
    if (reason := task_unsupported_reason(name, checkpoint.config.to_dict())) or name is None:
        raise LoadError(reason)
    task = _open(name, checkpoint)
    on_cpu = task.model.device.type == "cpu" and task.model.dtype is torch.float32
    if packed and on_cpu and serves_retrieval(name, task.model.config.to_dict()):
        for fixed_point in (True, False) if checkpoint.settings.may_round else (False,):
            if _pack(task, fixed_point):
                break
            del task  # Its weights are gone.
            gc.collect()
            task = _open(name, checkpoint)
    return task


def _open(name: str, checkpoint: TaskCheckpoint) -> Task:
    task = BUILT_IN[task_family(name)](name, checkpoint)
    dtype = str(task.model.dtype).removeprefix("torch.")
    task.description = f"{name} with {type(task.model).__name__}, {dtype} on {task.model.device}"
    return task


def _pack(task: Task, fixed_point: bool) -> bool:
    assert isinstance(task, TextTask)
    try:
        from .packed.forward import PackedForward

        probes = task.probes(pairs=isinstance(task, TextClassification))
        task.forward = forward = PackedForward(task.forward, probes, fixed_point=fixed_point)
    except Exception as error:
        log.warning("This model cannot use the %s kernels: %s", "fixed-point" if fixed_point else "float32", error)
        return False
    task.description += f", {forward.description}"
    return True
