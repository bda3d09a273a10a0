"""What the scripts that score passages share. Their last two arguments are a JSON file of token ids and a .npy file."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy
from numpy.typing import NDArray

Logits = NDArray[numpy.float32]


def write_logits(score: Callable[[list[int]], Logits]) -> None:
    """As [passages, positions, vocabulary]. `score` gives one passage's logits, starting from an empty cache."""
    passages, output = sys.argv[-2:]
    numpy.save(output, numpy.stack([score(ids) for ids in json.loads(Path(passages).read_text())]))
