"""The workloads: how many clients send how many requests, of what lengths."""

import random
from dataclasses import dataclass

from benchmarks.traffic import Request
from benchmarks.vocabulary import Vocabulary


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    own_tokens: tuple[int, int]
    """The shortest and longest part of a prompt that no other request has."""
    new_tokens: tuple[int, int]
    shared_tokens: int = 0

    def draw(self, vocabulary: Vocabulary, seed: int) -> list[Request]:
        """The seed picks the words and the order. Every draw has the same lengths, so rounds are equal work."""
        rng = random.Random(f"{self.name} {seed}")
        shared = rng.choices(vocabulary.words, k=max(self.shared_tokens - vocabulary.added_tokens, 0))
        # Distinct openers keep prompts from sharing more than the workload says.
        openers = rng.sample(vocabulary.words, self.requests)
        own_lengths, new_lengths = self._spread(self.own_tokens, rng), self._spread(self.new_tokens, rng)
        requests = []
        for opener, own_tokens, new_tokens in zip(openers, own_lengths, new_lengths, strict=True):
            prompt_tokens = self.shared_tokens + own_tokens
            rest = rng.choices(vocabulary.words, k=prompt_tokens - vocabulary.added_tokens - len(shared) - 1)
            requests.append(Request("".join([*shared, opener, *rest]), prompt_tokens, new_tokens))
        return requests

    def _spread(self, bounds: tuple[int, int], rng: random.Random) -> list[int]:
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

FIRST_TOKEN = Workload("first token", clients=1, requests=1, own_tokens=(8, 8), new_tokens=(1, 1))

# Staggered endings walk through every batch size, since some engines compile a kernel per shape on first meeting it.
WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(32, 160), new_tokens=(4, 34))
