"""Users' formatters and `handle` functions around the engine."""

import os
import signal

import pytest

from tests.support.scripted import CHAT_TEMPLATE, expected_text, prompt
from tests.support.server import SCRIPTED, Server, Stream, body, handler_model, records, text_of, wait_until

FORMATTERS = """
    import json
    from djl_python.input_parser import input_formatter
    from djl_python.output_formatter import output_formatter, TextGenerationOutput
    from djl_python.request_io import TextInput

    @input_formatter
    def read(item, **kwargs):
        asked = item.get_as_json()
        request = TextInput(input_text=asked["question"], parameters={"max_new_tokens": 6, **asked.get("with", {})})
        request.label = asked.get("label")
        return request

    @output_formatter
    def write(output: TextGenerationOutput):
        label, sequence = output.input.label.upper(), output.sequences[output.best_sequence_index]
        token, first, last = sequence.get_next_token()
        record = {"label": label, "text": token.text, "first": first, "last": last, "sum": sequence.cumulative_log_prob}
        return json.dumps(record) + "\\n"
"""
CONVENTIONS = """
    import json

    with open(__file__) as handle:
        pass

    def four(request_output):
        token, index, first, last = request_output.sequences[0].get_next_token()
        return f"{index}{token.text}" + "." * last

    def legacy(token, first_token, last_token, details, generated_text, request_id):
        return json.dumps([generated_text, details["finish_reason"]]) if last_token else ""

    def vllm(response):
        if isinstance(response, str):
            return "" if "[DONE]" in response else json.loads(response.removeprefix("data: "))["choices"][0]["text"]
        return {"answer": response.choices[0].text, "tokens": response.usage.completion_tokens}
"""
PAYLOAD = """
    from djl_python.input_parser import input_formatter

    @input_formatter
    def read(payload, tokenizer=None, **kwargs):
        assert isinstance(payload, dict) and tokenizer is not None
        return {"messages": [{"role": "user", "content": payload.get("question")}]}
"""
OWN_HANDLE = """
    from djl_python.huggingface import HuggingFaceService

    class Service(HuggingFaceService):
        def parse_input(self, inputs):
            asked = inputs.get_as_json()
            if "shout" in asked and self.input_format_configs.is_rolling_batch:
                asked["parameters"]["output_formatter"] = lambda token, first, last, details, text: token.text.upper()
            return [asked["inputs"].replace("X", "x")], [1], [], [asked["parameters"]], {}, [inputs]

    service = Service()

    def handle(inputs):
        if not service.initialized:
            service.initialize(inputs.get_properties())
        if inputs.is_empty():
            return None
        output = service.inference(inputs).add_property("X-Own", "yes")
        return output if inputs.get_property("accept_eula") == "true" else output.error("accept the licence first", 403)
"""
FALLS_THROUGH = """
    from djl_python.async_utils import create_non_stream_output

    async def handle(inputs):
        if not inputs.is_empty() and "mine" in inputs.get_as_json():
            return create_non_stream_output({"mine": True})
"""
EULA = {"x-amzn-sagemaker-custom-attributes": "accept_eula=true"}
ASYNC_ENTRY = {"option.entryPoint": "djl_python.lmi_vllm.vllm_async_service", "option.rolling_batch": "disable"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    models = {
        "formatters": (FORMATTERS, {}),
        "payload": (PAYLOAD + FALLS_THROUGH, ASYNC_ENTRY | {"option.chat_template": CHAT_TEMPLATE}),
        "own": (OWN_HANDLE, {"option.rolling_batch": "auto", "option.output_formatter": "jsonlines"}),
        **{name: (CONVENTIONS, {"option.output_formatter": name}) for name in ("four", "legacy", "vllm")},
    }
    for name, (source, properties) in models.items():
        handler_model(home / "models" / name, source, SCRIPTED | properties)
    with Server(home) as server:
        yield server.ready()


def ask(server, question, label="l", **parameters):
    return Stream(server.client, "/predictions/formatters", {"question": question, "label": label, "with": parameters})


def test_both_formatters_apply_and_share_their_request(server):
    lines = ask(server, "say=ab>", "mine").read().records
    assert [(r["label"], r["text"], r["first"], r["last"]) for r in lines] == [
        ("MINE", "a", True, False),
        ("MINE", "b", False, False),
        ("MINE", "", False, True),
    ]


def test_a_formatter_that_raises_fails_its_own_request(server, gate):
    neighbour = ask(server, prompt(delay=0.01), max_new_tokens=100).read(1)
    for document, error in [({}, "KeyError: 'question'"), ({"question": "a>"}, "the output formatter raised")]:
        reply = server.post(document, "/predictions/formatters")
        assert (reply.status_code, error in reply.json()["error"]) == (424, True)
    assert "top_p" in server.post({"question": "a", "with": {"top_p": 9}}, "/predictions/formatters").json()["error"]
    assert len(neighbour.read().records) == 100


def test_a_formatted_stream_resumes_after_a_kill(server, gate):
    text, options = prompt(hold=f"3:{gate}"), {"temperature": 1.0, "seed": 4}
    stream = ask(server, text, **options).read(3)
    os.kill(server.workers("formatters")[0]["pid"], signal.SIGKILL)
    server.wait_for_metric("resumptions_total", 1, model="formatters")
    gate.touch()
    assert stream.read().records == ask(server, text, **options).read().records
    assert "".join(line["text"] for line in stream.records) == expected_text(text, 6, **options)


def test_a_strict_route_does_not_go_around_the_formatters(server):
    reply = server.post({"model": "formatters", "prompt": "say=ab>", "temperature": 0}, "/v1/completions")
    assert (reply.status_code, "KeyError: 'question'" in reply.json()["error"]["message"]) == (400, True)


def test_a_request_may_bring_a_formatter_and_a_strict_route_is_reformatted_too(server):
    assert server.post(body("say=ab>") | {"shout": 1}, "/predictions/own", headers=EULA).text == "AB"
    reply = server.post(body("say=X>"), "/generate?model_name=own", headers=EULA)
    assert reply.json()["generated_text"] == "x"


def test_formatted_texts_follow_one_another_and_an_unstreamed_failure_has_a_status(server):
    assert server.post(body(["say=ab>", "say=CD>"]), "/predictions/four").text == "0a1b2.0C1D2."
    assert server.post(body(prompt(error=2), stream=False), "/predictions/four").status_code == 424


@pytest.mark.parametrize("content_type", ["text/plain", "application/octet-stream", "application/json; charset=latin1"])
def test_the_service_finds_json_as_the_server_does(server, content_type):
    content = '{"inputs": "say=é>"}'.encode("latin-1" if "latin" in content_type else "utf-8")
    reply = server.client.post("/predictions/vllm", content=content, headers={"content-type": content_type})
    assert reply.json()["answer"] == "é"


def test_each_convention_of_output_formatter(server):
    assert server.post(body("say=ab>"), "/predictions/four").text == "0a1b2."
    assert server.post(body("say=ab>", details=True), "/predictions/legacy").json() == ["ab", "eos_token"]
    assert server.post(body("say=ab>"), "/predictions/vllm").json() == {"answer": "ab", "tokens": 3}
    assert server.post(body("say=ab>", stream=True), "/predictions/vllm").text == "a\nb\n"


def test_an_async_handle_goes_first_and_a_dict_formatter_may_give_a_chat(server):
    assert server.post({"mine": 1}, "/predictions/payload").json() == {"mine": True}
    assert (
        server.post({"question": "say=ab>"}, "/predictions/payload").json()["choices"][0]["message"]["content"] == "ab"
    )


def test_a_handle_of_the_users_own_streams_from_the_engine(server, gate):
    refused = server.post(body("a>"), "/predictions/own")
    assert (refused.status_code, refused.json()["error"]) == (403, "accept the licence first")
    reply = server.post(body("say=XY>"), "/predictions/own", headers=EULA)
    assert (text_of(records(reply)), reply.headers["x-own"]) == ("xY", "yes")

    def begin():
        document = body(prompt(delay=0.01), 5000)
        request = server.client.build_request("POST", "/predictions/own", json=document, headers=EULA)
        return server.client.send(request, stream=True)

    replies = [begin() for _ in range(3)]
    server.wait_for_metric("running_sequences", 3, model="own")
    for reply in replies:
        reply.close()
    wait_until(lambda: not server.metric("running_sequences", model="own") + server.metric("open_requests"))


def test_a_service_that_is_initialized_too_late_says_so(start, tmp_path):
    source = """
        from djl_python.huggingface import HuggingFaceService

        def handle(inputs):
            if not inputs.is_empty():
                HuggingFaceService().initialize({})
    """
    handler_model(tmp_path / "models/m", source, SCRIPTED | {"option.rolling_batch": "auto"})
    assert "must be initialized in the warm-up call" in start().ready().post({}).json()["error"]
