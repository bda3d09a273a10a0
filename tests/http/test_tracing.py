"""Traces, as a collector on loopback receives them."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from rollserve.config import server as server_config
from tests.support.scripted import CHAT_TEMPLATE, prompt
from tests.support.server import TIMEOUT, Server, body, scripted_model, wait_until

PARENT = "00f067aa0ba902b7"


class Collector(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                self.server.bodies.append(data)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.bodies, self.url = [], f"http://127.0.0.1:{self.server_port}"

    @property
    def resources(self):
        return [one for data in self.bodies for one in ExportTraceServiceRequest.FromString(data).resource_spans]

    def spans(self, trace):
        spans = (span for resource in self.resources for scope in resource.scope_spans for span in scope.spans)
        return {span.name: span for span in spans if span.trace_id.hex() == f"{trace:032x}"}

    def wait_for(self, trace, name):
        """The request's own span is the last to end."""
        wait_until(lambda: name in self.spans(trace), f"the span {name}")
        return self.spans(trace)


def traceparent(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled:02}"}


def value_of(value):
    inner = getattr(value, value.WhichOneof("value"))
    return list(map(value_of, inner.values)) if value.HasField("array_value") else inner


def attributes(holder):
    return {one.key: value_of(one.value) for one in holder.attributes}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


def traced_server(home, endpoint, **variables):
    settings = {"otlp_traces_endpoint": endpoint, "access_log": "json"}
    model = scripted_model(home / "m", {"option.chat_template": CHAT_TEMPLATE})
    return Server(home, "-m", model, settings=settings, variables=variables)


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    with traced_server(tmp_path_factory.mktemp("traced"), collector.url, OTEL_BSP_SCHEDULE_DELAY="20") as server:
        yield server.ready()


def test_a_chat_continues_its_callers_trace_with_its_phases_and_no_text(server, collector):
    text = prompt(say="plum", secret="a-secret-of-some-length")
    chat = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 8}
    server.post(chat, "/v1/chat/completions")
    reply = server.post(chat, "/v1/chat/completions", headers=traceparent(1))
    usage, spans = reply.json()["usage"], collector.wait_for(1, "chat m")

    whole, phases = spans["chat m"], [spans[name] for name in ("queue", "prefill", "decode")]
    assert (whole.parent_span_id.hex(), whole.kind) == (PARENT, Span.SPAN_KIND_SERVER)
    assert {phase.parent_span_id for phase in phases} == {whole.span_id}
    assert all(one.end_time_unix_nano == following.start_time_unix_nano for one, following in pairwise(phases))
    assert whole.start_time_unix_nano < phases[0].start_time_unix_nano
    assert phases[-1].end_time_unix_nano < whole.end_time_unix_nano
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": len(text),
        "gen_ai.usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.response.finish_reasons": ["eos_token"],
        "http.route": "/v1/chat/completions",
        "rollserve.request.id": reply.headers["x-request-id"],
    }
    assert {name: attributes(whole).get(name) for name in expected} == expected
    assert attributes(collector.resources[0].resource)["service.name"] == "rollserve"
    assert not any(word in data for data in collector.bodies for word in (b"secret", b"plum"))


def test_the_access_log_has_prompt_tokens_without_a_key(server):
    server.post(body("twelve bytes", 3), headers={"x-request-id": "counted"})
    line = json.loads(server.wait_for_log(r'\{.*"counted".*\}')[0])
    assert (line["prompt_tokens"], line["tokens"]) == (12, 3)


def test_an_error_in_a_stream_is_named_but_not_quoted(server, collector):
    reply = server.post(body(prompt(error=2), stream=True), headers=traceparent(2))
    span = collector.wait_for(2, "text_completion m")["text_completion m"]
    assert reply.status_code == attributes(span)["http.response.status_code"] == 200
    assert (attributes(span)["error.type"], span.status.message) == ("GenerationFailed", "")
    assert span.status.code == Status.STATUS_CODE_ERROR


def test_a_refused_request_has_a_span_and_no_phases(server, collector):
    server.post(body("a", temperature="a-secret"), headers=traceparent(3))
    (span,) = collector.wait_for(3, "POST /invocations").values()
    assert (attributes(span)["error.type"], span.status.code) == ("InvalidInput", Status.STATUS_CODE_UNSET)
    assert not any(b"secret" in data for data in collector.bodies)


def test_a_crash_shows_as_a_resumption(server, collector, tmp_path):
    text = prompt(hold=f"3:{tmp_path / 'go'}")
    request = server.client.build_request("POST", "/invocations", json=body(text, stream=True), headers=traceparent(4))
    lines = server.client.send(request, stream=True).iter_lines()
    next(lines)
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)
    (tmp_path / "go").touch()
    list(lines)
    found = attributes(collector.wait_for(4, "text_completion m")["text_completion m"])
    assert (found["rollserve.resumptions"], found["gen_ai.usage.output_tokens"]) == (1, 8)


def test_what_the_caller_does_not_sample_and_health_checks_are_left_out(server, collector):
    server.post(body("a"), headers=traceparent(5, sampled=False))
    server.client.get("/ping", headers=traceparent(5))
    assert server.post(body("a"), headers={"traceparent": "00-nonsense"}).status_code == 200
    server.post(body("a"), headers=traceparent(6))
    collector.wait_for(6, "text_completion m")
    assert collector.spans(5) == {}


def test_the_last_spans_are_sent_at_exit(tmp_path, collector):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "ours"}
    with traced_server(tmp_path, f"{collector.url}/v1/traces", **variables) as server:
        server.ready().post(body("a"), headers=traceparent(7))
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0
    assert "decode" in collector.spans(7)
    assert "ours" in [attributes(one.resource)["service.name"] for one in collector.resources]


def test_a_collector_that_is_down_costs_only_a_warning(tmp_path):
    with Collector() as closed:
        url = closed.url
    with traced_server(tmp_path, url, OTEL_BSP_SCHEDULE_DELAY="20", OTEL_EXPORTER_OTLP_TIMEOUT="1") as server:
        first = server.ready().generate("a")
        server.wait_for_log(r"(?i)(WARNING|ERROR).*export")
        assert server.generate("a") == first


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"SERVING_OTLP_TRACES_ENDPOINT": "grpc://localhost:4317"}, "OTLP/HTTP"),
        ({"SERVING_OTLP_TRACES_ENDPOINT": "http://localhost:4318"}, 'pip install ".[otel]"'),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://localhost:4318"}, "only to otlp_traces_endpoint"),
    ],
)
def test_tracing_that_cannot_work_says_why(tmp_path, monkeypatch, variables, said):
    monkeypatch.setattr(server_config, "OTLP_PACKAGES", ("not-installed",))
    config = server_config.examine_server_config(None, [], {"MODEL_SERVER_HOME": str(tmp_path), **variables})
    assert said in " ".join(map(str, config.resolved.findings))
