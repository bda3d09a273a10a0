"""The workloads: how many clients send how many requests, of what lengths."""

import random
from dataclasses import dataclass
from itertools import cycle, islice


@dataclass(frozen=True)
class BenchRequest:
    """A prompt, its length, and the exact length of the answer to ask for."""

    prompt: str
    prompt_tokens: int
    new_tokens: int


_COMMON_WORDS = """
    the and for are but not you all any can had her was one our out day get has him his how man new now old see two way
    who boy did its let put say she too use that with have this will your from they know want been good much some time
    very when come here just like long make many more only over such take than them well were work year back call came
    each even find give hand high keep last left life live look made most move must name need next open part play said
    same seem show side tell turn water world house place small great again still never under while might found think
"""


@dataclass(frozen=True)
class WordList:
    """Words that cost one token each, so that a text prompt can have an exact length in tokens."""

    words: tuple[str, ...]
    """Each begins with its space, so that joining words never merges tokens."""
    added_tokens: int = 0
    """How many tokens the tokenizer adds to every prompt, such as a beginning-of-text marker."""


# For a server whose tokenizer is not at hand. Most tokenizers make one token of each.
COMMON_WORDS = WordList(tuple(f" {word}" for word in _COMMON_WORDS.split()))


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    own_tokens: tuple[int, int]
    """The shortest and longest part of a prompt that no other request has."""
    new_tokens: tuple[int, int]
    shared_tokens: int = 0

    def draw(self, vocabulary: WordList, seed: int) -> list[BenchRequest]:
        """The seed picks the words and the order. Every draw has the same lengths, so rounds are equal work."""
        rng = random.Random(f"{self.name} {seed}")
        shared = rng.choices(vocabulary.words, k=max(self.shared_tokens - vocabulary.added_tokens, 0))
        # Distinct openers keep prompts from sharing more than the workload says.
        openers = list(islice(cycle(rng.sample(vocabulary.words, len(vocabulary.words))), self.requests))
        own_lengths, new_lengths = self._lengths(self.own_tokens, rng), self._lengths(self.new_tokens, rng)
        requests = []
        for opener, own_tokens, new_tokens in zip(openers, own_lengths, new_lengths, strict=True):
            prompt_tokens = self.shared_tokens + own_tokens
            rest = rng.choices(vocabulary.words, k=prompt_tokens - vocabulary.added_tokens - len(shared) - 1)
            requests.append(BenchRequest("".join([*shared, opener, *rest]), prompt_tokens, new_tokens))
        return requests

    def _lengths(self, bounds: tuple[int, int], rng: random.Random) -> list[int]:
        low, high = bounds
        lengths = [low + round((high - low) * index / max(self.requests - 1, 1)) for index in range(self.requests)]
        rng.shuffle(lengths)
        return lengths


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, requests=2, own_tokens=(32, 32), new_tokens=(128, 128)),
        Workload("mixed", clients=16, requests=32, own_tokens=(32, 160), new_tokens=(32, 128)),
        Workload("prefix", clients=16, requests=32, own_tokens=(16, 16), new_tokens=(32, 32), shared_tokens=512),
    )
}
