"""A PEFT adapter, which may bring the task's head with it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..generation.backend import LoadError

TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "text-embedding",
}
LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class TaskAdapter:
    def __init__(self, location: str, revision: str | None = None) -> None:
        import peft  # It takes seconds, and most models have no adapter.

        self._location, self._revision = location, revision
        try:
            self._config: Any = peft.PeftConfig.from_pretrained(location, revision=revision)
            weights = peft.load_peft_weights(location, device="cpu", revision=revision)
        except (OSError, ValueError, SafetensorError) as error:
            raise LoadError(f"cannot read the adapter in {location}: {str(error).splitlines()[0]}") from error
        if self._config.is_prompt_learning:
            raise LoadError(f"the adapter in {location} learns a prompt; only those that can be merged are served")
        self._shapes = {name.removeprefix("base_model.model."): weight.shape for name, weight in weights.items()}
        self.replaced = set(self._shapes)
        self.task = TASKS.get(self._config.task_type or "")
        self.tokenizer_directory = location if Path(location, "tokenizer_config.json").is_file() else None

    @property
    def base(self) -> tuple[str, str | None]:
        """The base model's id and revision."""
        if not self._config.base_model_name_or_path:
            raise LoadError(f"the adapter in {self._location} names no base model")
        return self._config.base_model_name_or_path, self._config.revision

    def fit_labels(self, config: Any) -> None:
        """A base model's config.json knows nothing of the head that was trained with the adapter."""
        for name in self.replaced.intersection(LAST_LAYERS):
            if config.num_labels != self._shapes[name][0]:
                config.num_labels = self._shapes[name][0]

    def merge_into(self, model: Any) -> Any:
        import peft

        try:
            adapted: Any = peft.PeftModel.from_pretrained(model, self._location, revision=self._revision)
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise LoadError(f"the adapter in {self._location} does not fit the model: {cause}") from error
        return adapted.merge_and_unload()
