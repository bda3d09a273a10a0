"""Which task a checkpoint is for, judged from its config.json."""

from .architectures import Config

GENERATION_TASKS = ("text-generation", "text2text-generation")
BY_SUFFIX = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "Model": "text-embedding",
}
TASKS = (*dict.fromkeys(BY_SUFFIX.values()), "zero-shot-classification", "feature-extraction")
TASK_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}


def infer_task(config: Config) -> str | None:
    names = config.get("architectures") or ()
    if not names:
        return "text2text-generation" if config.get("is_encoder_decoder") else "text-generation"
    return next((task for suffix, task in BY_SUFFIX.items() if names[0].endswith(suffix)), None)


def task_refusal(task: str | None, config: Config) -> str | None:
    """Why the built-in handler cannot serve this checkpoint in plain mode, if that is so."""
    if task is None:
        return f"no task is known for {config['architectures'][0]}; name one with option.task, or write a model.py"
    return None if task in TASKS else f"the task {task!r} is not built in; they are {', '.join(TASKS)}"
