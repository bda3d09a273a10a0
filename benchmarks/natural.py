"""Requests in natural language, for what random words cannot show. The passages are Python's own documentation."""

from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.checkpoint import Checkpoint
from rollserve.client.traffic import LoadRequest

PASSAGES = ("execmodel", "objects", "exceptions")
QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Give me some advice for my first week in a new job.",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good loaf of bread at home?",
    "Explain what inflation is to a ten-year-old.",
    "What should I see on a weekend in Rome?",
    "Why did the steam engine matter so much?",
    "Write a polite email that asks my landlord to fix the heating.",
    "What is the difference between a virus and a bacterium?",
)
PASSAGE_WORDS, EDITED_TOKENS = 130, 128
SCORED_PASSAGES, SCORED_TOKENS = ("assignment", "class", "execmodel"), 256


def _requests(checkpoint: Checkpoint, prompts: list[str], new_tokens: int) -> list[LoadRequest]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    return [LoadRequest(prompt, len(tokenizer.encode(prompt).ids), new_tokens) for prompt in prompts]


def _turn(question: str, opening: str = "") -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"


def editing(checkpoint: Checkpoint) -> list[LoadRequest]:
    """The answer is begun for the model, since a small one may otherwise talk about the passage instead."""
    passages = [topics[name].split()[12 : 12 + PASSAGE_WORDS] for name in PASSAGES]
    asked = "Correct the grammar of this text, and change nothing else:\n\n"
    prompts = [_turn(asked + " ".join(words), " ".join(words[:3])) for words in passages]
    return _requests(checkpoint, prompts, EDITED_TOKENS)


def chat(checkpoint: Checkpoint, new_tokens: int) -> list[LoadRequest]:
    return _requests(checkpoint, [_turn(question) for question in QUESTIONS], new_tokens)


def passages_to_score(checkpoint: Checkpoint) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    return [tokenizer.encode(topics[name]).ids[:SCORED_TOKENS] for name in SCORED_PASSAGES]
