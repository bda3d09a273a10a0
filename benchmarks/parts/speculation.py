"""Speculation on natural text. The same request goes to each server in turn, and they write the same tokens."""

from functools import partial

from benchmarks import prompts
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import rollserve
from benchmarks.contenders.registry import DEFAULTS, DRAFTED, OURS
from benchmarks.harness import Harness, running_order
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import Workload

PART, EDITING, CHAT = "speculation", "editing", "chat"
CHAT_TOKENS = 96
CHATS_PER_ROUND = 3  # The difference to be found is small.
_WARM_UP = Workload("warm-up", clients=1, requests=1, own_tokens=(160, 160), new_tokens=(16, 16))


def measure(harness: Harness) -> None:
    names = [OURS, DEFAULTS] + [DRAFTED] * _load_with_draft(harness)
    for name in names:
        harness.contender(name).answer(_WARM_UP.draw(harness.vocabulary, 0), 1)
    passages, questions = prompts.editing(harness.checkpoint), prompts.chat(harness.checkpoint, CHAT_TOKENS)
    rounds = harness.run.rounds
    for number, name in running_order(names, rounds):
        harness.time(EDITING, name, number, [passages[(number - 1) % len(passages)]])
    for number, name in running_order(names, rounds * CHATS_PER_ROUND):
        if name != DRAFTED or number <= rounds:
            harness.time(CHAT, name, number, [questions[(number - 1) % len(questions)]])
    harness.stop(DRAFTED)


def _load_with_draft(harness: Harness) -> bool:
    if harness.is_reference:
        return False
    try:
        option = f"option.speculative_draft_model={ModelFolder.fetch(harness.run.reference).folder}"
        harness.contender(DRAFTED, partial(rollserve.prepare, DRAFTED, [option]))
    except BenchmarkError as error:
        harness.record_failure(DRAFTED, PART, error)
        return False
    return True
