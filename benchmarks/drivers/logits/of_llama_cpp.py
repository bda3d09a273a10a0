"""With llama.cpp. Arguments: the GGUF file, the context's settings as JSON, then those of `files`."""

import json
import sys

import numpy

from benchmarks.drivers.llama_cpp.context import Context, Token, load_model
from benchmarks.drivers.logits.files import Logits, write_logits


def main(weights: str, tuning: str) -> None:
    model = load_model(weights)

    def score(ids: list[int]) -> Logits:
        context = Context(model, 1, len(ids), json.loads(tuning) | {"n_ubatch": len(ids)})
        logits = numpy.stack(context.decode([Token(token, position, 0, True) for position, token in enumerate(ids)]))
        context.close()
        return logits

    write_logits(score)


if __name__ == "__main__":
    main(*sys.argv[1:3])
