"""Users' model.py files in plain and async mode, behind the real server."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest
from PIL import Image

from djl_python.np_util import from_nd_list, to_nd_list
from tests.support.server import TIMEOUT, Server, Stream, handler_model, wait_until

# Runs the Python in the header `run`, so that each case stands in its own test.
ANYTHING = """
    import asyncio, os, sys, time
    from djl_python import Input, Output
    from djl_python.encode_decode import decode, encode

    print("imported once")
    first = None

    def fail(error):
        raise error

    def wait_for(path):
        while not os.path.exists(path):
            time.sleep(0.005)

    def steps(*items, closed=None):
        try:
            for item in items:
                yield item() if callable(item) else item
        finally:
            closed and open(closed, "w").close()

    def handle(inputs: Input):
        global first
        if inputs.is_empty():
            first = dict(inputs.get_properties())
            return None
        return eval(inputs.get_property("Run"), {**globals(), "inputs": inputs})
"""
BATCHED = """
    from djl_python import Output

    def handle(inputs):
        if inputs.is_empty():
            return None
        output, batch = Output(), inputs.get_batches()
        for index, item in enumerate(batch[:1] if batch[0].get_property("lazy") else batch):
            reply = {"text": item.get_as_string(), "who": item.get_property("who"), "size": inputs.get_batch_size()}
            output.add_as_json(reply, batch_index=index)
        return output
"""
ASYNC = """
    import asyncio, time
    from djl_python import Output
    from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

    barrier = asyncio.Barrier(3)

    async def count(closed, fail):
        try:
            yield create_stream_chunk_output({"n": 0}, False)
            if closed:
                await asyncio.Event().wait()
            yield create_stream_chunk_output({"n": 1}, True, *(("no more", 503) if fail else ()))
        finally:
            closed and open(closed, "w").close()

    async def handle(inputs):
        if inputs.is_empty():
            return None
        asked = inputs.get_as_json()
        if "stream" in asked:
            return count(asked.get("closed"), asked.get("fail"))
        if "hang" in asked:
            await asyncio.Event().wait()
        time.sleep(asked.get("block", 0))
        if "meet" in asked:
            await barrier.wait()
            return create_non_stream_output({"met": asked["meet"]}, {"X-Own": "1"})
        return Output().add("ordinary")
"""
FUNCTIONS = """
    import json

    def model_fn(directory):
        return int(open(f"{directory}/factor").read())

    def input_fn(body, kind):
        return json.loads(body)["x"] if kind == "application/json" else int(body)

    def predict_fn(data, model):
        return data * model

    def output_fn(prediction, accept):
        return f"{prediction} as {accept}"
"""
DECORATED = """
    from djl_python.input_parser import init_handler, prediction_handler

    @init_handler
    def load(model_dir, **options):
        return 10

    @prediction_handler
    def predict(rows, model, **options):
        return [sum(row) * model for row in rows]
"""
BOUND = """
    from djl_python import Output
    from neighbour import WORD

    class Service:
        def answer(self, inputs):
            return None if inputs.is_empty() else Output().add(WORD)

    serve = Service().answer
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home with spaces é")
    store = home / "models"
    options = {
        "option.dtype": "fp16",
        "option.My_Key": "a b",
        "option.model_id": "org/unfetched",
        "retry_threshold": 99,
    }
    handler_model(store / "any", ANYTHING, options | {"option.rolling_batch": "auto"})
    handler_model(store / "quick", ANYTHING, {"option.predict_timeout": 2, "chunked_read_timeout": 0.5})
    handler_model(store / "queued", ANYTHING, {"job_queue_size": 1})
    handler_model(store / "batched", BATCHED, {"batch_size": 3, "max_batch_delay": 60_000})
    handler_model(store / "hasty", BATCHED, {"batch_size": 3, "max_batch_delay": 10})
    handler_model(store / "async", ASYNC, {"option.predict_timeout": 3})
    (handler_model(store / "functions", FUNCTIONS) / "factor").write_text("3")
    handler_model(store / "decorated", DECORATED)
    bound = handler_model(store / "bound", BOUND, {"option.entryPoint": "inference", "option.handler": "serve"})
    (bound / "model.py").rename(bound / "inference.py")
    (handler_model(store / "starred", "from inner import *") / "inner.py").write_text("def handle(inputs): pass")
    (bound / "neighbour.py").write_text("WORD = 'hello'")
    with Server(home) as server:
        yield server.ready()
    assert not list(store.rglob("__pycache__"))


def run(server, code, model="any", headers=None, **options):
    options = options or {"content": b"{}"}
    return server.client.post(
        f"/predictions/{model}", headers={"run": code.encode("latin-1"), **(headers or {})}, **options
    )


def value(server, expression, **options):
    reply = run(server, f"Output().add_as_json({expression})", **options)
    assert reply.status_code == 200, reply.text
    return reply.json()


def open_stream(server, code, model="any"):
    request = server.client.build_request("POST", f"/predictions/{model}", headers={"run": code})
    return server.client.send(request, stream=True)


def test_the_warm_up_call_alone_has_the_configuration(server):
    first, directory = value(server, "first"), str(server.home / "models/any")
    expected = {"dtype": "fp16", "My_Key": "a b", "model_id": "org/unfetched", "device_id": "-1", "handler": "handle"}
    assert first.items() >= (expected | {"model_dir": directory}).items()
    assert value(server, "['dtype' in inputs.get_properties(), os.getcwd()]") == [False, directory]
    assert len(re.findall(r"any worker \d+: imported once", server.log)) == 1
    assert value(server, "'torch' in sys.modules") is False


def test_headers_and_custom_attributes_are_properties_in_any_case(server):
    headers = {"X-Thing": "1", "X-Amzn-SageMaker-Custom-Attributes": "accept_eula = true; a=b", "x-request-id": "r1"}
    names = "['X-Thing', 'accept_eula', 'A', 'requestId']"
    assert value(server, f"[inputs.get_properties()[k] for k in {names}]", headers=headers) == ["1", "true", "b", "r1"]
    assert "Mixed" in value(
        server, "list(inputs.properties)", headers={"X-Amzn-SageMaker-Custom-Attributes": "Mixed=1"}
    )
    assert value(server, "inputs.is_batch()", headers={"batch_size": "5"}) is False
    assert run(server, "None", headers={"handler": "fail"}).status_code == 400


def test_bodies_and_forms_arrive_as_parts(server):
    parts = "[[k, v.decode('latin-1')] for k, v in zip(inputs.content.keys, inputs.content.values)]"
    assert value(server, parts, content=b"") == [["data", ""]]
    assert value(server, parts, content=b"\0\xff", params={"q": "1"}) == [["q", "1"], ["data", "\0\xff"]]
    assert value(server, parts, data={"a": ["1", "2"], "b": ""}) == [["a", "1"], ["a", "2"], ["b", ""]]
    assert value(server, parts, data={"a": "1"}, files={"f": b"\xff"}) == [["a", "1"], ["f", "\xff"]]
    assert value(server, parts, files={"é": (None, b"\xff\0")}) == [["é", "\xff\0"]]
    as_curl_sends = {"headers": {"content-type": "application/x-www-form-urlencoded"}, "content": b'{"a": "x=y&z"}'}
    assert value(server, "decode(inputs, inputs.get_property('Content-Type'))", **as_curl_sends) == {"a": "x=y&z"}
    assert "'missing'" in run(server, "inputs.get_as_string('missing')").json()["error"]


def test_images_arrays_and_large_binary_bodies(server):
    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    assert value(server, "inputs.get_data().size", headers={"content-type": "image/png"}, content=png.getvalue()) == [
        3,
        2,
    ]
    arrays = [numpy.arange(6, dtype="float32").reshape(2, 3), numpy.array([True])]
    reply = run(server, "Output().add_as_numpy(inputs.get_as_numpy())", content=bytes(to_nd_list(arrays)))
    assert [(a.dtype, a.tolist()) for a in from_nd_list(reply.content)] == [(a.dtype, a.tolist()) for a in arrays]
    large = bytes(range(256)) * 100_000
    assert run(server, "Output().add(inputs.get_as_bytes())", content=large).content == large


@pytest.mark.parametrize(
    ("code", "status", "content_type", "text"),
    [
        ("None", 204, None, ""),
        ("Output().add('é')", 200, None, "é"),
        ("Output().add({'a': 'é'})", 200, "application/json", '{\n  "a":"é"\n}'),
        ("Output(201).add('x', 'a').add('y', 'data').add_property('Content-Type', 'text/x')", 201, "text/x", "y"),
        ("Output().add('x').add_property('Content-Length', 99)", 200, None, "x"),
        ("Output().add('partial').error('no', 400)", 400, "application/json", '"error":"no"'),
        ("{'a': 1}", 424, "application/json", "the handler returned a dict"),
        ("Output().add_as_json(float('nan'))", 424, "application/json", "Out of range float"),
        ("Output().add_property('a', 'b\\r\\nc: d')", 424, "application/json", "no HTTP header"),
        ("Output(99)", 424, "application/json", "not an HTTP status"),
        ("fail(asyncio.CancelledError())", 424, "application/json", "CancelledError"),
        ("fail(MemoryError())", 507, "application/json", "MemoryError"),
    ],
)
def test_what_a_handler_returns(server, code, status, content_type, text):
    reply = run(server, code)
    assert (reply.status_code, reply.headers.get("content-type")) == (status, content_type)
    assert text in reply.text if status >= 400 else text == reply.text


def test_a_handler_that_prints_or_raises_lives_on(server):
    pid = value(server, "[print('to out'), print('to err', file=sys.stderr), os.getpid()][2]")
    server.wait_for_log(r"INFO +any worker \d+: to out")
    server.wait_for_log(r"WARNING +any worker \d+: to err")
    reply = run(server, "fail(ValueError('bad input'))")
    assert reply.json() == {"code": 424, "message": "invoke handler failure", "error": "bad input"}
    server.wait_for_log(r'ERROR +any worker \d+: +File ".*model.py", line \d+, in fail')
    assert value(server, "os.getpid()") == pid


@pytest.mark.parametrize(
    ("code", "model", "error", "logged"),
    [
        ("sys.exit(3)", "any", "exited with status 3", r"SystemExit: 3"),
        ("os._exit(4)", "any", "exited with status 4", r"exited with status 4"),
        ("wait_for('never')", "quick", "option.predict_timeout", r'model.py", line \d+ in wait_for'),
    ],
)
def test_a_handler_that_exits_or_hangs_is_replaced_and_not_called_again(server, tmp_path, code, model, error, logged):
    marks = tmp_path / "marks"
    reply = run(server, f"[print(1, file=open({str(marks)!a}, 'a'), flush=True), {code}]", model)
    assert (reply.status_code, error in reply.text) == (503, True)
    server.wait_for_log(logged)
    assert value(server, "1", model=model) == 1
    assert marks.read_text() == "1\n"


def test_a_stream_arrives_item_by_item(server, gate):
    reply = open_stream(server, f"Output().add_stream_content(steps(['\\xe9'], lambda: wait_for({str(gate)!a}), 2))")
    lines = reply.iter_lines()
    assert (reply.headers["content-type"], next(lines)) == ("application/jsonlines", '{"outputs": ["\\u00e9"]}')
    gate.touch()
    assert list(lines) == ['{"outputs": null}', '{"outputs": 2}']
    assert run(server, "Output().add_stream_content(['a', b'b'], None)").text == "ab"
    assert run(server, "Output().add_stream_content(range(3), lambda n: f'{n};')").text == "0;1;2;"
    assert run(server, "Output().add_stream_content([])").status_code == 200


def test_a_stream_that_fails_or_falls_silent_ends_with_a_record(server, gate):
    assert run(server, "Output().add_stream_content(steps(lambda: 1 / 0))").status_code == 424
    reply = run(server, "Output().add_stream_content(steps('half', lambda: 1 / 0), None)")
    assert reply.text == 'half\n{"error": "division by zero", "code": 424}\n'
    wait = f"lambda: wait_for({str(gate)!a})"
    last = json.loads(run(server, f"Output().add_stream_content(steps(1, {wait}))", "quick").text.splitlines()[-1])
    assert (last["code"], "chunked_read_timeout" in last["error"]) == (504, True)
    gate.touch()
    steady = run(server, "Output().add_stream_content(steps(*[lambda: time.sleep(0.05)] * 50))", "quick")
    assert steady.text == '{"outputs": null}\n' * 50


def test_a_stream_waits_for_its_client_and_is_closed_when_that_leaves(server, tmp_path):
    closed, made = tmp_path / "closed", tmp_path / "made"
    item = f"lambda: print(file=open({str(made)!a}, 'a'), flush=True) or bytes(1 << 20)"
    reply = open_stream(server, f"Output().add_stream_content(steps(*[{item}] * 5000, closed={str(closed)!a}), None)")
    sizes = []
    wait_until(lambda: sizes.append(made.stat().st_size) or (len(sizes) > 20 and sizes[-20] == sizes[-1]))
    assert sizes[-1] < 100
    reply.close()
    wait_until(closed.exists)
    assert len(run(server, "Output().add_stream_content([bytes(1 << 20)] * 30, None)").content) == 30 << 20


def test_finalize_runs_after_the_reply(server, gate):
    assert run(server, f"Output().add('sent').finalize(wait_for, {str(gate)!a})").text == "sent"
    gate.touch()
    assert value(server, "asyncio.run(asyncio.sleep(0, 'own loop'))") == "own loop"


def test_the_excess_is_refused_and_a_caller_that_left_never_runs(server, tmp_path, gate):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, server, f"wait_for({str(gate)!a})", "queued")
        server.wait_for_metric("open_requests", 1, model="queued")
        with server.connect() as connection:
            code = f"os.mkdir({str(tmp_path / 'ran')!a})"
            connection.sendall(f"POST /predictions/queued HTTP/1.1\r\nrun: {code}\r\n\r\n".encode())
            server.wait_for_metric("queue_depth", 1, model="queued")
            assert "job_queue_size" in run(server, "None", "queued").json()["message"]
        server.wait_for_metric("queue_depth", 0, model="queued")
        gate.touch()
        assert running.result().status_code == 204
    assert (run(server, "None", "queued").status_code, (tmp_path / "ran").exists()) == (204, False)


def together(server, model, headers=None):
    def call(index):
        return server.client.post(
            f"/predictions/{model}", content=f"t{index}", headers={"who": str(index), **(headers or {})}
        )

    with ThreadPoolExecutor() as pool:
        return list(pool.map(call, range(3)))


def test_a_dynamic_batch_gives_each_caller_its_own_answer(server):
    assert [r.json() for r in together(server, "batched")] == [
        {"text": f"t{i}", "who": str(i), "size": 3} for i in range(3)
    ]
    assert server.client.post("/predictions/hasty", content="alone").json()["size"] == 1
    for reply in together(server, "batched", {"lazy": "1"}):
        assert (reply.status_code, "1 part(s) for a batch of 3" in reply.text) == (500, True)


def test_async_calls_overlap_and_a_late_one_fails_alone(server):
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(server.post, {"hang": 1}, "/predictions/async")
        replies = list(pool.map(lambda n: server.post({"meet": n}, "/predictions/async"), range(3)))
        assert [(r.text, r.headers["x-own"]) for r in replies] == [(f'{{"met": {n}}}\n', "1") for n in range(3)]
        assert (hanging.result().status_code, "option.predict_timeout" in hanging.result().text) == (504, True)
    server.wait_for_log(r'async worker \d+: +File ".*model.py", line \d+, in handle')
    assert (server.post({}, "/predictions/async").text, server.metric("worker_restarts_total", model="async")) == (
        "ordinary",
        0,
    )


def test_no_worker_is_killed_for_time_that_is_not_its_calls(server):
    def behind_finalize():
        run(server, "Output().finalize(time.sleep, 1.2)", "quick")
        return run(server, "time.sleep(1.2)", "quick").status_code

    with ThreadPoolExecutor(8) as pool:
        later = pool.submit(behind_finalize)
        blocking = pool.map(lambda _: server.post({"block": 0.8}, "/predictions/async").status_code, range(7))
        assert (list(blocking), later.result()) == ([200] * 7, 204)


def test_an_async_stream(server, tmp_path):
    assert Stream(server.client, "/predictions/async", {"stream": 1}).read().records == [{"n": 0}, {"n": 1}]
    failed = Stream(server.client, "/predictions/async", {"stream": 1, "fail": 1}).read().records
    assert (failed[0], failed[1]["error"]) == ({"n": 0}, "no more")
    Stream(server.client, "/predictions/async", {"stream": 1, "closed": str(tmp_path / "closed")}).read(1).reply.close()
    wait_until((tmp_path / "closed").exists)


def test_other_styles_of_entry_point(server):
    assert server.post({"x": 2}, "/predictions/functions").text == "6 as application/json"
    reply = server.client.post(
        "/predictions/functions", content="5", headers={"accept": "text/csv", "content-type": "text/csv"}
    )
    assert (reply.text, reply.headers["content-type"]) == ("15 as text/csv", "text/csv")
    assert server.post({"inputs": [[1, 2]]}, "/predictions/decorated").json() == {"predictions": [30]}
    assert server.post({}, "/predictions/bound").text == "hello"
    assert server.post({}, "/predictions/starred").status_code == 204


def test_a_deferred_call_keeps_its_status_and_headers(server):
    token = run(server, "Output(201).add('x').add_property('a', 'b')", headers={"x-synchronous": "false"}).headers[
        "x-next-token"
    ]
    poll = {"x-starting-token": token}
    reply = wait_until(lambda: (r := server.client.post("/invocations", headers=poll)).status_code != 202 and r)
    assert (reply.status_code, reply.text, reply.headers["a"]) == (201, "x", "b")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def handle(:", r"model.py:1: "),
        ("import absent\ndef handle(inputs): pass", r"raised ModuleNotFoundError while importing model.py: .*absent"),
        ("def handle(inputs): 1 / 0", r"raised ZeroDivisionError while making the warm-up call"),
        (
            "import djl_python\ndef handle(i): return djl_python.Output().error('no GPU')",
            r"warm-up call with 424: no GPU",
        ),
        ("import time\ndef handle(inputs): time.sleep(99)", r"line 2 in handle(?s:.*)no progress for 2 s"),
    ],
    ids=range(5),
)
def test_a_load_that_fails_says_why(start, tmp_path, source, reason):
    handler_model(tmp_path / "models/m", source, {"option.model_loading_timeout": 2})
    server = start()
    assert server.process.wait(TIMEOUT) == 1
    assert re.search(reason, server.log)


def test_restarts_are_counted_for_the_model_and_then_ping_fails(start, tmp_path):
    handler_model(tmp_path / "models/m", ANYTHING, {"retry_threshold": 2})
    server = start().ready()
    assert [run(server, "os._exit(1)", "m").status_code for _ in range(3)] == [503] * 3
    assert server.client.get("/ping").status_code == 500


def test_plain_workers_scale_with_the_queue(start, tmp_path, gate):
    handler_model(tmp_path / "models/m", ANYTHING, {"minWorkers": 0, "maxWorkers": 2})
    server = start().ready()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(value, server, f"wait_for({str(gate)!a}) or os.getpid()", model="m")
        wait_until(lambda: server.workers(status="READY"))
        other = value(server, "os.getpid()", model="m")
        gate.touch()
        assert held.result() != other


RANKS = """
    import os, time, torch, torch.distributed as distributed
    from djl_python import Output

    def total(number):
        distributed.all_reduce(tensor := torch.tensor(number * (int(os.environ["RANK"]) + 1)))
        return int(tensor)

    def handle(inputs):
        if inputs.is_empty():
            assert inputs.get_property("tensor_parallel_degree") == int(os.environ["WORLD_SIZE"])
            return distributed.init_process_group("gloo")
        if inputs.get_property("hang"):
            return time.sleep(999 * int(os.environ["RANK"]))
        return Output().add_stream_content(time.sleep(0.01) or total(number) for number in inputs.get_as_json())
"""


@pytest.mark.slow
def test_a_handler_runs_on_every_rank(start, tmp_path):
    handler_model(
        tmp_path / "models/two",
        RANKS,
        {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "option.predict_timeout": 3, "queue_timeout": 99},
    )
    handler_model(tmp_path / "models/one", RANKS, {"engine": "MPI"})
    server = start().ready()
    Stream(server.client, "/predictions/two", [1] * 500).read(1).reply.close()
    for name, expected in {"two": [3, 30], "one": [1, 10]}.items():
        assert [r["outputs"] for r in Stream(server.client, f"/predictions/{name}", [1, 10]).read().records] == expected
    ranks = [psutil.Process(rank["pid"]) for rank in server.workers("two")[0]["ranks"]]
    assert {entry.laddr.ip for rank in ranks for entry in rank.net_connections("inet")} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }
    assert server.metric("worker_restarts_total") == 0
    assert server.post({}, "/predictions/two", headers={"hang": "1"}).status_code == 204
    server.wait_for_log("lost rank 1, which was silent for 3 s")
