"""What int8 costs in perplexity, from the log-probabilities that the server gives a prompt."""

import json
import math
import statistics

from benchmarks import prompts
from benchmarks.contenders.http_server import MODEL_NAME
from benchmarks.contenders.registry import INT8, OURS
from benchmarks.harness import Harness

PERPLEXITY = "perplexity"


def measure(harness: Harness) -> None:
    passages = prompts.passages_to_score(harness.checkpoint)
    for name in (OURS, INT8):
        scores = []
        for ids in passages:
            document = {"model": MODEL_NAME, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
            reply = json.loads(harness.server(name).read("/v1/completions", document))
            # Nothing predicts the first token, and the last is the model's own.
            scores += reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)]
        harness.record(PERPLEXITY, name, 1, {PERPLEXITY: math.exp(-statistics.mean(scores)), "tokens": len(scores)})
    harness.stop(INT8)
