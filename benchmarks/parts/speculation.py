"""Speculation on natural text. The same request goes to each server in turn, and they write the same tokens."""

from functools import partial

from benchmarks import prompts
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import rollserve
from benchmarks.contenders.registry import DEFAULTS, DRAFTED, OURS, SELF_DRAFTED
from benchmarks.harness import Harness, running_order
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import Workload

PART, EDITING, CHAT = "speculation", "editing", "chat"
CHAT_TOKENS = 96
CHATS_PER_ROUND = 3  # The difference to be found is small.
_WARM_UP = Workload("warm-up", clients=1, requests=1, own_tokens=(160, 160), new_tokens=(16, 16))


def measure(harness: Harness) -> None:
    options = {SELF_DRAFTED: "option.speculative_model_quantization=int4"}
    if not harness.is_reference:
        options[DRAFTED] = f"option.speculative_draft_model={ModelFolder.fetch(harness.run.reference).folder}"
    drafted = [name for name, option in options.items() if _load(harness, name, option)]
    names = [OURS, DEFAULTS, *drafted]
    for name in names:
        harness.contender(name).answer(_WARM_UP.draw(harness.vocabulary, 0), 1)
    passages, questions = prompts.editing(harness.checkpoint), prompts.chat(harness.checkpoint, CHAT_TOKENS)
    rounds = harness.run.rounds
    for number, name in running_order(names, rounds):
        harness.time(EDITING, name, number, [passages[(number - 1) % len(passages)]])
    for number, name in running_order(names, rounds * CHATS_PER_ROUND):
        if name != DRAFTED or number <= rounds:
            harness.time(CHAT, name, number, [questions[(number - 1) % len(questions)]])
    harness.stop(*drafted)


def _load(harness: Harness, name: str, option: str) -> bool:
    try:
        harness.contender(name, partial(rollserve.prepare, name, [option]))
    except BenchmarkError as error:
        harness.record_failure(name, PART, error)
        return False
    return True
