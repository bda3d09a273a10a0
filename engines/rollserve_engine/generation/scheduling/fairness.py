"""Which sequences give way to another client's."""

from collections import Counter
from operator import attrgetter

from ..sequence import Sequence

HEAVY_RATIO = 4  # how many times as many sequences as another a client must hold, to give way

standing = attrgetter("priority", "yields")  # lower comes first
by_rank = attrgetter("priority", "yields", "arrival")
_group = attrgetter("priority", "client")


def mark_heavy(sequences: list[Sequence]) -> bool:
    """Marks those of a client that holds far more than one of no worse priority. Returns whether there are any.

    A client's oldest sequence does not yield, so that endless newcomers cannot keep it from the cache.
    """
    held = Counter(map(_group, sequences))
    heavy, fewest = set(), len(sequences)
    for group in sorted(held, key=lambda group: (group[0], held[group])):
        if held[group] >= HEAVY_RATIO * fewest:
            heavy.add(group)
        fewest = min(fewest, held[group])
    seen = set()
    for sequence in sorted(sequences, key=attrgetter("arrival")):
        sequence.heavy = (group := _group(sequence)) in heavy
        sequence.yields = sequence.heavy and group in seen
        seen.add(group)
    return bool(heavy)
