"""Speculation on natural text. The same request goes to each server in turn, and they write the same tokens."""

from functools import partial

from benchmarks import natural
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import rollserve
from benchmarks.contenders.roster import DEFAULTS, DRAFTED, OURS
from benchmarks.errors import BenchmarkError
from benchmarks.stage import Stage, running_order
from rollserve.client.workloads import Workload

PART, EDITING, CHAT = "speculation", "editing", "chat"
CHAT_TOKENS = 96
CHATS_A_ROUND = 3  # The difference to be found is small.
_WARM_UP = Workload("warm-up", clients=1, requests=1, own_tokens=(160, 160), new_tokens=(16, 16))


def measure(stage: Stage) -> None:
    names = [OURS, DEFAULTS] + [DRAFTED] * _load_with_draft(stage)
    for name in names:
        stage.contender(name).answer(_WARM_UP.draw(stage.vocabulary, 0), 1)
    passages, questions = natural.editing(stage.checkpoint), natural.chat(stage.checkpoint, CHAT_TOKENS)
    rounds = stage.run.rounds
    for number, name in running_order(names, rounds):
        stage.time(EDITING, name, number, [passages[(number - 1) % len(passages)]])
    for number, name in running_order(names, rounds * CHATS_A_ROUND):
        if name != DRAFTED or number <= rounds:
            stage.time(CHAT, name, number, [questions[(number - 1) % len(questions)]])
    stage.stop(DRAFTED)


def _load_with_draft(stage: Stage) -> bool:
    if stage.is_reference:
        return False
    try:
        option = f"option.speculative_draft_model={Checkpoint.fetch(stage.run.reference).folder}"
        stage.contender(DRAFTED, partial(rollserve.prepare, DRAFTED, [option]))
    except BenchmarkError as error:
        stage.give_up_on(DRAFTED, PART, error)
        return False
    return True
