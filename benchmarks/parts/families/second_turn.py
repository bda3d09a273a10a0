"""How soon a conversation's second turn starts, against its first. A hybrid needs a saved state to skip the prefix."""

from benchmarks.contenders.rollserve import Rollserve
from benchmarks.harness import Harness, check_token_counts
from benchmarks.parts.families.speed import OURS
from rollserve.client.chunks import read_chunk
from rollserve.client.load_generator import TimedRequest, run_timed
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest, Workload

SECOND_TURN = "second turn"
CONVERSATION = Workload("conversation", clients=1, requests=1, own_tokens=(2000, 2000), new_tokens=(32, 32))
QUESTION = Workload("question", clients=1, requests=1, own_tokens=(32, 32), new_tokens=(1, 1))


def measure(harness: Harness) -> None:
    server = harness.server(OURS)
    for number in range(1, harness.run.rounds + 1):
        (first,), (question,) = (one.draw(harness.vocabulary, number) for one in (CONVERSATION, QUESTION))
        trace, answer = _answer(server, first)
        length = first.prompt_tokens + first.new_tokens + question.prompt_tokens
        second = BenchRequest(first.prompt + answer + question.prompt, length, question.new_tokens)
        traces = [trace, *server.answer([second], 1)]
        check_token_counts([first, second], traces)
        waits = (one.token_times[0] - one.sent_at for one in traces)
        harness.record(SECOND_TURN, OURS, number, dict(zip(("first", "second"), waits, strict=True)), traces)


def _answer(server: Rollserve, request: BenchRequest) -> tuple[Trace, str]:
    timed = TimedRequest(server.target(), request)
    run_timed(timed.run())
    trace, lines = timed.trace(), b"".join(piece for _, piece in timed.arrivals).splitlines()
    return trace, "".join(chunk.text for line in lines if (chunk := read_chunk(line, server.endpoint)))
