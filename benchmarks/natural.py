"""Requests in natural language, for what random words cannot show. The passages are Python's own documentation."""

from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.checkpoint import Checkpoint
from benchmarks.traffic import Request

PASSAGES = ("execmodel", "objects", "exceptions")
QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Give me some advice for my first week in a new job.",
    "Write a short story about a lighthouse keeper.",
)
PASSAGE_WORDS, NEW_TOKENS = 130, 128


def _requests(checkpoint: Checkpoint, prompts: list[str]) -> list[Request]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    return [Request(prompt, len(tokenizer.encode(prompt).ids), NEW_TOKENS) for prompt in prompts]


def _turn(question: str, opening: str = "") -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"


def editing(checkpoint: Checkpoint) -> list[Request]:
    """The answer is begun for the model, since a small one may otherwise talk about the passage instead."""
    passages = [topics[name].split()[12 : 12 + PASSAGE_WORDS] for name in PASSAGES]
    asked = "Correct the grammar of this text, and change nothing else:\n\n"
    return _requests(checkpoint, [_turn(asked + " ".join(words), " ".join(words[:3])) for words in passages])


def chat(checkpoint: Checkpoint) -> list[Request]:
    return _requests(checkpoint, [_turn(question) for question in QUESTIONS])
