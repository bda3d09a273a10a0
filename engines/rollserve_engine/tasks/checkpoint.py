"""A checkpoint as a task opens it: with the task's head, and with its adapter merged in."""

from typing import Any

from ..generation.backend import LoadError
from ..metadata.tasks import PEFT_TASKS, SENTENCE_MODULES, infer_task
from ..runners.open_checkpoint import open_checkpoint
from .settings import Settings

# These two heads have the same names and shapes, so transformers loads one as the other and does not warn.
LOOKALIKES = {
    "AutoModelForTokenClassification": "text-classification",
    "AutoModelForSequenceClassification": "token-classification",
}
CLASSIFIER_WEIGHTS = {"classifier.weight", "classifier.out_proj.weight", "score.weight"}


class TaskCheckpoint:
    def __init__(self, settings: Settings) -> None:
        self.files = open_checkpoint(
            settings.model_id, settings.trust_remote_code, settings.adapter_path, settings.revision
        )
        self.settings, self.config, self.adapter = settings, self.files.config, self.files.adapter

    def default_task(self) -> str | None:
        if self.adapter and (task := PEFT_TASKS.get(self.adapter.config.task_type)):
            return task
        modules = self.files.file(SENTENCE_MODULES)
        return infer_task(self.config.to_dict(), modules.parent if modules else None)

    def open_for_task(self, task: str, auto_class: Any, unused: tuple[str, ...] = ()) -> Any:
        """`unused` are the prefixes of weights that the task never reads."""
        stored_for = infer_task(self.config.to_dict())
        hint = f"; it looks like a checkpoint for {stored_for} (option.task)" if stored_for not in (None, task) else ""
        known = type(self.config) in auto_class._model_mapping or hasattr(self.config, "auto_map")
        if not known or (stored_for and LOOKALIKES.get(auto_class.__name__) == stored_for):
            raise LoadError(f"this {self.config.model_type} model cannot do {task}{hint}")
        # The base model's config.json does not know how many labels the adapter's head was trained for.
        for name, shape in self.adapter.shapes.items() if self.adapter else ():
            if name in CLASSIFIER_WEIGHTS and self.config.num_labels != shape[0]:
                self.config.num_labels = shape[0]
        model = self.files.open_model(
            auto_class,
            unused,
            f", which {task} needs{hint}",
            config=self.config,
            dtype=self.settings.dtype,
            device_map=self.settings.device_map,
            ignore_mismatched_sizes=True,  # `open_model` reports them, unless the adapter replaces them.
        )
        return self.adapter.merge(self.adapter.attach(model, unused)) if self.adapter else model
