"""Which task a checkpoint is for, judged from its config.json."""

import re
from pathlib import Path

from .architectures import Config

GENERATION_TASKS = ("text-generation", "text2text-generation")  # those that rolling mode serves too
SPEECH = "automatic-speech-recognition"
BY_SUFFIX = {
    "WhisperForConditionalGeneration": SPEECH,
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "Model": "text-embedding",
}
TASKS = (
    *dict.fromkeys(BY_SUFFIX.values()),
    *("zero-shot-classification", "feature-extraction", "summarization", "translation"),
)
TASK_ALIASES = {
    **dict.fromkeys(("sentiment-analysis", "classify"), "text-classification"),
    "ner": "token-classification",
    **dict.fromkeys(("text_embedding", "embedding", "embed"), "text-embedding"),
    "transcription": SPEECH,
}
PEFT_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "text-embedding",
}
LANGUAGE_PAIR = re.compile(r"translation_(\w+?)_to_(\w+)")
SENTENCE_MODULES = "modules.json"


def infer_task(config: Config, directory: Path | None = None) -> str | None:
    """An embedding model's config.json often names the head that it was first trained with: its files say more."""
    modules = directory and directory / SENTENCE_MODULES
    if modules and modules.is_file() and b"Pooling" in modules.read_bytes():
        return "text-embedding"
    generation = _generation_task(config)
    names = config.get("architectures") or ()
    if not names:
        return generation
    task = next((task for suffix, task in BY_SUFFIX.items() if names[0].endswith(suffix)), None)
    # Some models with code of their own, such as ChatGLM, name a bare model and mean the generating one.
    generates = task == "text-embedding" and "AutoModelForCausalLM" in (config.get("auto_map") or ())
    return generation if task == "text-generation" or generates else task


def _generation_task(config: Config) -> str:
    return "text2text-generation" if config.get("is_encoder_decoder") else "text-generation"


def resolve_task(asked: str | None, inferred: str | None, config: Config) -> str | None:
    """Some of vLLM's names stand for a kind of task, among which the checkpoint chooses."""
    match asked:
        case None | "auto":
            return inferred
        case "generate":
            return _generation_task(config)
        case "pooling" | "score":  # A cross-encoder scores a pair with its head. Any other model gives vectors.
            return inferred if inferred in ("text-classification", "token-classification") else "text-embedding"
        case "reward":
            return "token-classification" if inferred == "token-classification" else "text-classification"
    return asked


def is_cross_encoder(task: str | None, config: Config) -> bool:
    """A classifier with one label scores a pair of texts."""
    return task == "text-classification" and (len(config.get("id2label") or ()) or config.get("num_labels")) == 1


def serves_retrieval(task: str | None, config: Config) -> bool:
    """Such a model runs on packed weights, and its concurrent calls share forwards with no setting."""
    return task == "text-embedding" or is_cross_encoder(task, config)


def task_family(task: str) -> str:
    """`translation_en_to_de` is a translation."""
    return "translation" if LANGUAGE_PAIR.fullmatch(task) else task


def task_unsupported_reason(task: str | None, config: Config) -> str | None:
    """Why the built-in handler cannot serve this checkpoint in plain mode, if that is so."""
    if task is None:
        return f"no task is known for {config['architectures'][0]}; name one with option.task, or write a model.py"
    if task_family(task) not in TASKS:
        return f"the task {task!r} is not built in; they are {', '.join(TASKS)}"
    if task == SPEECH and config.get("model_type", "whisper") != "whisper":
        return f"{SPEECH} is built in for Whisper, not {config['model_type']}; load this model in a model.py"
    return None
