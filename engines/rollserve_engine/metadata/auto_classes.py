"""The model types that the installed transformers knows, read from its source: importing it takes seconds."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .architectures import VISION_LANGUAGE_TYPES, Config
from .tasks import GENERATION_TASKS, task_family

# The tables of transformers' auto classes that can load a model for each task.
TASK_TABLES = {
    **dict.fromkeys((*GENERATION_TASKS, "summarization", "translation"), ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")),
    **dict.fromkeys(("text-classification", "zero-shot-classification"), ("SEQUENCE_CLASSIFICATION",)),
    "token-classification": ("TOKEN_CLASSIFICATION",),
    "question-answering": ("QUESTION_ANSWERING",),
    "fill-mask": ("MASKED_LM",),
    "image-classification": ("IMAGE_CLASSIFICATION",),
}


@cache
def _source(*modules: str) -> str:
    spec = find_spec("transformers")
    files = [Path(spec.origin).parent / f"models/auto/{name}.py" for name in modules] if spec and spec.origin else []
    return "".join(file.read_text("utf-8") for file in files if file.is_file())


@cache
def known_types() -> frozenset[str]:
    """Empty if they cannot be read."""
    source = _source("auto_mappings", "configuration_auto")
    return frozenset(re.findall(r'"([\w.-]+)"[,:]\s*"(?!AutoConfig)\w+Config"', source))


@cache
def types_for(table: str) -> frozenset[str]:
    """The keys of `MODEL_FOR_<table>_MAPPING_NAMES`. Empty if they cannot be read."""
    found = re.search(rf"^MODEL_FOR_{table}_MAPPING_NAMES = .*?^\)", _source("modeling_auto"), re.MULTILINE | re.DOTALL)
    # A value may be a tuple too, of classes such as DeiTForImageClassification.
    return frozenset(re.findall(r'\(\s*"(?!\w+For[A-Z])([\w.-]+)",', found[0])) if found else frozenset()


def _is_encoder(config: Config) -> bool:
    kind = config["model_type"]
    decodes = config.get("is_decoder") or config.get("causal") or kind in types_for("SEQ_TO_SEQ_CAUSAL_LM")
    return kind in types_for("MASKED_LM") and not decodes


def model_type_unsupported_reason(config: Config, task: str | None) -> str | None:
    """Why transformers has no class of its own for this checkpoint and task, if that is so."""
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return "its config.json has no model_type, so it is not a transformers checkpoint"
    if known_types() and kind not in known_types():
        return f"the installed transformers does not know the model_type {kind!r}"
    tables = TASK_TABLES.get(task_family(task or ""), ())
    if not (tables and all(map(types_for, tables))):
        return None
    generates = "CAUSAL_LM" in tables
    if generates and _is_encoder(config):
        return f"this {kind} model is an encoder, and cannot do {task}"
    if any(kind in types_for(table) for table in tables) or (generates and kind in VISION_LANGUAGE_TYPES):
        return None
    if generates and kind in types_for("IMAGE_TEXT_TO_TEXT"):
        return f"{kind} is a vision-language architecture whose text model is not served yet"
    return f"this {kind} model cannot do {task}"
