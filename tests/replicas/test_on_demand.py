"""Models that share a memory budget. Each scripted one is said to need 1000 MB."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import body, scripted_model, wait_until

ON_DEMAND = {"minWorkers": 0, "required_memory_mb": 1000, "reserved_memory_mb": 0}


@pytest.fixture
def store(start, tmp_path):
    def store(budget, **models):
        for name, settings in models.items():
            scripted_model(tmp_path / "models" / name, ON_DEMAND | {"option.salt": name} | settings)
        return start(settings={"memory_budget_mb": budget}).ready()

    return store


def ask(server, name, text="hello>", length=4):
    assert server.generate(text, length, f"/predictions/{name}") == expected_text(text, length, name)


def awake(server, names):
    return [name for name in names if server.workers(name)]


def test_the_least_recently_used_model_makes_room_and_one_that_can_never_fit_is_refused(store):
    server = store(2500, a={}, b={}, c={}, huge={"required_memory_mb": 2600})
    assert (awake(server, "abc"), server.client.get("/ping").status_code) == ([], 200)
    for name in "aba":
        ask(server, name)
    ask(server, "c")
    assert awake(server, "abc") == ["a", "c"]

    reply = server.post(body("hello>"), "/predictions/huge")
    assert reply.status_code == 507
    assert "a worker needs about 2600 MB (required_memory_mb), but 2500 MB are free" in reply.text
    assert "huge cannot be loaded, and its requests will be refused" in server.log
    assert (awake(server, "abc"), server.client.get("/ping").status_code) == (["a", "c"], 200)


def test_a_busy_model_finishes_its_stream_before_it_makes_room(store, gate):
    server, text = store(1500, a={}, b={}, hasty={"queue_timeout": 0.3}), prompt(hold=f"3:{gate}")
    stream = server.stream(text, 8, "/predictions/a").read(3)
    refusal = server.post(body("hello>"), "/predictions/hasty")
    assert "no memory, which other models hold, came free within 0.3 s (queue_timeout)" in refusal.text
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, server, "b")
        wait_until(lambda: server.workers("a", "UNLOADING"))
        assert server.describe("b")["loading"]["phase"] == "waiting for other models to free memory"
        gate.touch()
        waiting.result()
    assert stream.read().records[-1]["generated_text"] == expected_text(text, 8, "a")
    assert (awake(server, "ab"), server.metric("resumptions_total")) == (["b"], 0)


@pytest.mark.slow
def test_two_models_in_demand_take_turns(store):
    server, answered = store(1500, a={}, b={}), []

    def client(name):
        while sum(one != other for one, other in pairwise(answered)) < 3:
            ask(server, name, prompt(delay=0.01))
            answered.append(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, "aabb"))
    # Neither is starved, and a load serves many requests.
    assert min(map(answered.count, "ab")) > 20
    assert server.log.count("is ready:") <= 5


def test_a_minimum_is_never_given_up_and_gets_room_from_models_on_demand(store):
    server = store(2500, kept={"minWorkers": 1}, a={}, large={"required_memory_mb": 2000})
    assert "but 1500 MB are free" in server.post(body("hello>"), "/predictions/large").text
    ask(server, "a")
    server.client.put("/models/kept", params={"min_worker": 2}).raise_for_status()
    assert (len(server.workers("kept", "READY")), server.workers("a")) == (2, [])
    assert server.post(body("hello>"), "/predictions/a").status_code == 507
