"""Which failures count against a model, and which against a request."""

import asyncio
import os
import signal
from types import SimpleNamespace

from rollserve.config.settings.model import ModelSettings
from rollserve.metrics import Metrics, ModelMetrics
from rollserve.replicas.worker import WorkerState
from rollserve.routing.dispatcher import Dispatcher
from rollserve_engine.protocol.generate import Advanced, Tokenize, Tokenized
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.request import GenerationRequest
from tests.support.server import handler_model, is_gone, wait_until

HANDLER = "def handle(inputs): pass"


def new_worker(workers):
    sent = []
    workers[:] = [
        SimpleNamespace(
            id=1, state=WorkerState.READY, jobs=set(), tokenizing={}, in_flight=0, send=sent.append, sent=sent
        )
    ]
    return workers[0]


def with_dispatcher(scenario):
    async def run():
        workers = []
        dispatcher = Dispatcher(ModelSettings(), workers, ModelMetrics(Metrics(), ("m", "")), lambda: None)
        scenario(dispatcher, workers, lambda text: dispatcher.submit(GenerationRequest([text], SamplingParams(1))))

    asyncio.run(run())


def test_a_request_being_tokenized_is_not_blamed_for_a_poisonous_neighbour():
    def scenario(dispatcher, workers, submit):
        worker, poison = new_worker(workers), submit("poison")
        dispatcher.dispatch()
        dispatcher.handle(worker, Tokenized(poison.id, [[1]], [None]))
        innocent = submit("innocent")
        for _ in range(3):
            dispatcher.dispatch()
            dispatcher.handle(worker, Advanced(*worker.jobs))
            dispatcher.recover(worker)
            worker = new_worker(workers)
        assert (poison.ended, innocent.ended) == (True, False)

    with_dispatcher(scenario)


def test_long_prompts_whose_clients_left_are_never_tokenized_and_hold_up_no_short_one():
    def scenario(dispatcher, workers, submit):
        worker, long = new_worker(workers), []
        for _ in range(20):
            long.append(submit("x" * 100_000))
            dispatcher.dispatch()
            dispatcher.end(long[-1])
        short = submit("x")
        dispatcher.dispatch()
        assert [message.id for message in worker.sent if isinstance(message, Tokenize)] == [
            long[0].id,
            long[1].id,
            short.id,
        ]

    with_dispatcher(scenario)


def test_failures_are_forgiven_also_when_no_worker_had_to_be_replaced(start, tmp_path):
    settings = {"minWorkers": 2, "retry_threshold": 1, "retry_reset_time": 0.01}
    handler_model(tmp_path / "models/m", HANDLER, settings)
    server = start().ready()
    for failures in (1, 2, 3):
        for least in (2, 1):
            server.client.put("/models/m", params={"min_worker": least, "max_worker": 2}).raise_for_status()
        os.kill(pid := server.workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda pid=pid: is_gone(pid))
        server.wait_for_metric("worker_restarts_total", failures)
    assert server.log.count("failure 1 (retry_threshold=1)") == 3


def test_a_lack_of_memory_at_zero_workers_fails_the_waiting_and_not_the_model(start, tmp_path):
    source = f"""
        import os

        def handle(inputs):
            if os.path.exists({str(tmp_path / "full")!r}):
                raise MemoryError
    """
    handler_model(tmp_path / "models/m", source, {"minWorkers": 0, "retry_threshold": 0})
    (tmp_path / "full").touch()
    server = start().ready()
    assert [server.post({}).status_code for _ in range(3)] == [507] * 3
    (tmp_path / "full").unlink()
    assert server.post({}).status_code == 204
