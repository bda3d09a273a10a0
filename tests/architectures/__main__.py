"""Serves a tiny checkpoint of every causal model type that transformers has, and holds it against `generate()`.

With no types named, it rewrites the table in docs/architectures.md. It exits with 1 if any type gives other tokens.
"""

import logging
import random
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.metadata.architectures import OTHER_PURPOSES, unsupported_reason
from rollserve_engine.protocol.generate import Failed
from tests.architectures import tiny
from tests.support.checkpoints import assert_greedy
from tests.support.in_process import load, run_staggered, tokens_of

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
WRONG, REFUSED, UNAVAILABLE, UNTESTED = "wrong", "refused", "unavailable", "untested"
LENGTH = 8
ENDING = {"eos_token_id": 0, "forced_eos_token_id": None}  # as a server ends a text


def first_line(error):
    return textwrap.shorten(f"{error}".strip().partition("\n")[0] or type(error).__name__, 200)


def refusal(kind, reason):
    cause = first_line(reason).removeprefix(f"the architecture {kind!r} is not supported: ")
    return REFUSED, re.sub(r" by [\d.]+% .*", "", cause)


@torch.inference_mode()
def judge(kind, directory):
    """The runner, or else what happened and why."""
    if kind in OTHER_PURPOSES:  # generate() cannot run these on text, and the type alone has them refused.
        return refusal(kind, unsupported_reason({"model_type": kind}))
    try:
        tiny.save(kind, directory)
        model = tiny.load(directory)
        model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=False)
    except ImportError as error:
        return UNAVAILABLE, f"transformers itself cannot build it here. {first_line(error).partition(' but ')[0]}"
    except Exception as error:
        print(f"{kind}: {first_line(error)}", file=sys.stderr)
        return UNTESTED, "transformers cannot build or run the shrunken config"
    try:
        backend = load(directory, prefill_tokens=16, threads=1)
    except LoadError as error:
        return refusal(kind, error)
    text = random.Random(0).choices(range(5, 300), k=60)[: backend.capacity.max_length - LENGTH]
    prompts = [text, text[:3], text[:37]]
    events = run_staggered(Engine(backend, 4), prompts, LENGTH)
    if failure := next((event for event in events if isinstance(event, Failed)), None):
        return WRONG, failure.message
    for index, prompt in enumerate(prompts):
        assert_greedy(model, prompt, tokens_of(events, index), LENGTH, **ENDING)
    return backend.runner.name, ""


def table(outcomes):
    rows = ["| Outcome | Model types |", "|---|---|"]
    for (outcome, cause), kinds in sorted(outcomes.items(), key=lambda item: (bool(item[0][1]), item[0])):
        rows.append(f"| {outcome.capitalize()}: {cause}" if cause else f"| The {outcome} runner")
        rows[-1] += f" | {', '.join(kinds)} |"
    return f"With transformers {transformers.__version__}:\n\n" + "\n".join(rows)


def main(kinds):
    warnings.simplefilter("ignore")
    logging.disable(logging.NOTSET if len(kinds) == 1 else logging.ERROR)
    transformers.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for kind in kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with tempfile.TemporaryDirectory() as directory:
            try:
                outcome, cause = judge(kind, directory)
            except Exception as error:
                outcome, cause = WRONG, f"{type(error).__name__}: {first_line(error)}"
        print(f"{kind:28}{outcome:13}{cause}", flush=True)
        outcomes[outcome, cause].append(kind)
    if not kinds:
        results = "<!-- results:start -->\n\n" + table(outcomes) + "\n\n<!-- results:end -->"
        PAGE.write_text(re.sub("(?s)<!-- results:start -->.*<!-- results:end -->", lambda _: results, PAGE.read_text()))
    return any(outcome == WRONG for outcome, _ in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
