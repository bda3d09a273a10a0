"""Reads a task's checkpoint from a directory or the hub, with a PEFT adapter merged in if there is one."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import transformers
from huggingface_hub.errors import EntryNotFoundError

from ..generation.backend import LoadError
from ..metadata.tasks import SENTENCE_MODULES, infer_task
from ..runners.pretrained import read_pretrained, read_tokenizer
from .adapter import TaskAdapter
from .settings import Settings

# The heads of these two have the same names and shapes, so transformers loads one as the other without a word.
LOOKALIKES = {
    "AutoModelForTokenClassification": "text-classification",
    "AutoModelForSequenceClassification": "token-classification",
}


class TaskCheckpoint:
    def __init__(self, settings: Settings) -> None:
        transformers.logging.disable_progress_bar()
        self.settings = settings
        self._location, self._revision = settings.model_id, settings.revision
        self._adapter = TaskAdapter(settings.adapter_path) if settings.adapter_path else None
        if Path(self._location).is_absolute() and not Path(self._location).is_dir():
            raise LoadError(f"{self._location} is not a directory")
        if self._adapter is None and self.file("config.json") is None:
            if self.file("adapter_config.json") is None:
                raise LoadError(f"{self._location} has no config.json, so it is not a transformers checkpoint")
            self._adapter = TaskAdapter(self._location, self._revision)
            self._location, self._revision = self._adapter.base
        self.config = self._read("config.json", transformers.AutoConfig)

    @property
    def adapter_task(self) -> str | None:
        return self._adapter.task if self._adapter else None

    def file(self, name: str) -> Path | None:
        if Path(self._location).is_dir():
            return path if (path := Path(self._location, name)).is_file() else None
        try:
            return Path(hub.hf_hub_download(self._location, name, revision=self._revision))
        except EntryNotFoundError:
            return None
        except Exception as error:  # The client's HTTP library, and so its errors, differ between its releases.
            raise LoadError(f"cannot download {name} of {self._location}: {' '.join(str(error).split())}") from error

    def document(self, name: str) -> Any:
        """The JSON in a file, or None if there is no such file."""
        file = self.file(name)
        try:
            return json.loads(file.read_bytes()) if file else None
        except ValueError as error:
            raise LoadError(f"{file} is not JSON: {error}") from None

    def sentence_directory(self) -> Path | None:
        modules = self.file(SENTENCE_MODULES)
        return modules.parent if modules else None

    def _read(self, what: str, auto_class: Any, **options: Any) -> Any:
        options |= {"revision": self._revision, "trust_remote_code": self.settings.trust_remote_code}
        return read_pretrained(what, auto_class, self._location, **options)

    def tokenizer(self) -> Any:
        own = self._adapter.tokenizer_directory if self._adapter else None
        location, revision = (own, None) if own else (self._location, self._revision)
        return read_tokenizer(location, revision=revision, trust_remote_code=self.settings.trust_remote_code)

    def image_processor(self) -> Any:
        return self._read("preprocessor_config.json", transformers.AutoImageProcessor)

    def model(self, task: str, auto_class: Any, unused: tuple[str, ...] = ()) -> Any:
        """`unused` are the prefixes of weights that the task never reads, and that may therefore be absent."""
        stored_for = infer_task(self.config.to_dict())
        hint = f"; it looks like a checkpoint for {stored_for} (option.task)" if stored_for not in (None, task) else ""
        known = type(self.config) in auto_class._model_mapping or hasattr(self.config, "auto_map")
        if not known or (stored_for and LOOKALIKES.get(auto_class.__name__) == stored_for):
            raise LoadError(f"this {self.config.model_type} model cannot do {task}{hint}")
        if self._adapter:
            self._adapter.fit_labels(self.config)
        model, found = self._read(
            "the weights",
            auto_class,
            config=self.config,
            dtype=self.settings.dtype,
            device_map=self.settings.device_map,
            ignore_mismatched_sizes=True,  # They are reported below, unless the adapter replaces them.
            output_loading_info=True,
        )
        absent = {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}
        absent -= self._adapter.replaced if self._adapter else set()
        if missing := sorted(name for name in absent if not name.startswith(unused)):
            raise LoadError(
                f"the checkpoint lacks {len(missing)} weight(s) that {task} needs, such as {missing[0]}{hint}"
            )
        if self._adapter:
            model = self._adapter.merge_into(model)
        return model.eval().requires_grad_(False)
